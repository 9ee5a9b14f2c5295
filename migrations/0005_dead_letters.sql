-- Messages that a sink rejected, and those waiting behind them.
--
-- A channel is held, for one sink, exactly while it has rows here with `holds` set. Commands only
-- mark rows, by `retry_at` and `discarded`; the shard's leader acts on the marks.

CREATE TABLE @schema@.dead_letters (
    letter         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    sink           text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    holds          boolean NOT NULL,
    -- Null for a message that only waits.
    error          text,
    attempts       integer NOT NULL,
    parked_at      timestamptz NOT NULL DEFAULT now(),
    attempted_at   timestamptz,
    retry_at       timestamptz,
    discarded      boolean NOT NULL DEFAULT false,
    -- The stream's row, whole, because retention may take the original.
    shard          smallint NOT NULL,
    seq            bigint NOT NULL,
    id             uuid NOT NULL,
    channel        text COLLATE "C" NOT NULL,
    channel_offset bigint,
    epoch          text,
    key            text,
    type           text,
    headers        jsonb,
    payload        jsonb,
    payload_bytes  bytea,
    removed        boolean NOT NULL,
    created_at     timestamptz NOT NULL,
    previous       jsonb,
    previous_bytes bytea,
    size           integer NOT NULL,
    UNIQUE (sink, shard, seq)
);
CREATE INDEX dead_letters_held ON @schema@.dead_letters (sink, channel, seq) WHERE holds;
CREATE INDEX dead_letters_due ON @schema@.dead_letters (sink, shard, retry_at)
    WHERE retry_at IS NOT NULL;
CREATE INDEX dead_letters_skipped ON @schema@.dead_letters (attempted_at) WHERE NOT holds;

-- Each shard's last 1,000 releases to a once-only sink, in case the broker loses its latest writes.
CREATE TABLE @schema@.releases (
    sink        text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    shard       smallint NOT NULL,
    release     bigint NOT NULL,
    seqs        bigint[] NOT NULL,
    PRIMARY KEY (sink, shard, release)
);

-- When to try a held message again whose cause may pass: after 1 s, doubling up to a minute.
CREATE FUNCTION @schema@.next_attempt(attempts integer) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT now() + make_interval(secs => least(60, 2 ^ least(attempts - 1, 6)))
$$;

-- After a reshard a channel's letters can lie in two shards. Their leaders then take turns, or one
-- could park a message behind a letter that the other has just released as the last.
CREATE FUNCTION @schema@.take_turn_at_letters(p_sink text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(@schema@.lock_key('letters ' || p_sink)) WHERE @schema@.era() > 0
$$;

-- Copies rows of the stream here, or else `copies`, a JSON array of a Centrifugo table's rows.
-- Returns the cursor's new `parkings`, or null for an old term.
CREATE FUNCTION @schema@.park(
    p_sink text, p_shard smallint, p_term bigint,
    seqs bigint[], p_holds boolean[], errors text[], may_mend boolean[], copies jsonb
) RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    counted bigint;
    copied  bigint;
    names   text[];
BEGIN
    UPDATE @schema@.cursors SET parkings = parkings + 1
    WHERE (sink, shard, term) = (p_sink, p_shard, p_term) RETURNING parkings INTO counted;
    IF NOT FOUND THEN
        RETURN NULL;
    END IF;
    PERFORM @schema@.take_turn_at_letters(p_sink);
    WITH originals AS (
        SELECT s.*, u.holds, u.error, u.mends
        FROM unnest(seqs, p_holds, errors, may_mend) WITH ORDINALITY AS u (seq, holds, error, mends, place),
             LATERAL (
                 (SELECT * FROM @schema@.stream WHERE copies IS NULL AND shard = p_shard AND seq = u.seq LIMIT 1)
                 UNION ALL
                 SELECT p_shard, u.seq, id, channel, channel_offset, epoch, key, type, headers, payload::jsonb,
                        payload_bytes, removed, created_at, previous::jsonb, previous_bytes, size, false
                 FROM jsonb_to_record(copies -> (u.place::integer - 1)) AS c (
                     id uuid, channel text, channel_offset bigint, epoch text, key text, type text, headers jsonb,
                     payload text, payload_bytes bytea, removed boolean, created_at timestamptz, previous text,
                     previous_bytes bytea, size integer)
                 WHERE copies IS NOT NULL) AS s
    ), written AS (
        INSERT INTO @schema@.dead_letters (
            sink, holds, error, attempts, attempted_at, retry_at, shard, seq, id, channel,
            channel_offset, epoch, key, type, headers, payload, payload_bytes, removed, created_at, size,
            previous, previous_bytes)
        SELECT p_sink, holds, error, (error IS NOT NULL)::integer,
               CASE WHEN error IS NOT NULL THEN now() END,
               CASE WHEN holds AND mends THEN @schema@.next_attempt(1) END, shard, seq, id, channel,
               channel_offset, epoch, key, type, headers, payload, payload_bytes, removed, created_at, size,
               previous, previous_bytes
        FROM originals
        ON CONFLICT (sink, shard, seq) DO NOTHING
    )
    SELECT count(*), array_agg(DISTINCT channel) INTO copied, names FROM originals;
    IF copied < cardinality(seqs) THEN
        RAISE EXCEPTION 'a message to be parked is not in the stream';
    END IF;
    UPDATE @schema@.dead_letters SET retry_at = now()
    WHERE @schema@.era() > 0 AND letter = ANY (ARRAY(
        SELECT first.letter FROM unnest(names) AS m (channel), LATERAL (
            SELECT letter, error FROM @schema@.dead_letters
            WHERE sink = p_sink AND channel = m.channel AND holds ORDER BY seq LIMIT 1
        ) AS first WHERE first.error IS NULL));
    RETURN counted;
END $$;

-- Records a round of releases: the letters in `gone` were delivered or discarded, and those in
-- `failed` were rejected again. Returns the cursor's `releases`, or null for an old term.
CREATE FUNCTION @schema@.settle_letters(
    p_sink text, p_shard smallint, p_term bigint,
    gone bigint[], copied boolean, failed bigint[], p_holds boolean[], errors text[], may_mend boolean[]
) RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    counted bigint;
    moved   text[];
BEGIN
    UPDATE @schema@.cursors SET releases = releases + copied::integer
    WHERE (sink, shard, term) = (p_sink, p_shard, p_term) RETURNING releases INTO counted;
    IF NOT FOUND THEN
        RETURN NULL;
    ELSIF copied THEN
        DELETE FROM @schema@.releases
        WHERE sink = p_sink AND shard = p_shard AND release <= counted - 1000;
        INSERT INTO @schema@.releases (sink, shard, release, seqs) VALUES (p_sink, p_shard, counted, gone);
    END IF;
    PERFORM @schema@.take_turn_at_letters(p_sink);
    WITH deleted AS (
        DELETE FROM @schema@.dead_letters WHERE sink = p_sink AND shard = p_shard AND seq = ANY (gone)
        RETURNING channel, holds
    ), updated AS (
        UPDATE @schema@.dead_letters AS d
        SET error = u.error, attempts = attempts + 1, attempted_at = now(), holds = u.holds,
            retry_at = CASE WHEN discarded THEN now()
                            WHEN u.holds AND u.mends THEN @schema@.next_attempt(attempts + 1) END
        FROM unnest(failed, p_holds, errors, may_mend) AS u (seq, holds, error, mends)
        WHERE d.sink = p_sink AND d.shard = p_shard AND d.seq = u.seq
        RETURNING d.channel, d.holds
    )
    SELECT ARRAY(SELECT channel FROM deleted WHERE holds UNION SELECT channel FROM updated)
    INTO moved;
    -- Only the first letter of a held channel carries a time. A new first is due at once, unless
    -- it has just failed.
    UPDATE @schema@.dead_letters SET retry_at = NULL
    WHERE sink = p_sink AND shard = p_shard AND retry_at IS NOT NULL AND holds AND NOT discarded
      AND channel = ANY (ARRAY(SELECT channel FROM @schema@.dead_letters
                               WHERE sink = p_sink AND shard = p_shard AND seq = ANY (failed) AND holds))
      AND seq <> ALL (failed);
    UPDATE @schema@.dead_letters SET retry_at = now()
    WHERE letter = ANY (ARRAY(
        SELECT first.letter FROM unnest(moved) AS m (channel), LATERAL (
            SELECT letter, shard, seq FROM @schema@.dead_letters
            WHERE sink = p_sink AND channel = m.channel AND holds ORDER BY seq LIMIT 1
        ) AS first WHERE first.shard <> p_shard OR first.seq <> ALL (failed)));
    RETURN counted;
END $$;
