-- Dead letters: messages that a sink rejected, and later messages of the same channel that wait
-- behind them.
--
-- A channel is held, for one sink, exactly while it has rows in dead_letters with `holds` set. The
-- commands never deliver or delete anything. They mark rows, by setting `retry_at` and `discarded`,
-- and the shard's leader acts on the marks.
--
-- park and settle_letters check the caller's term last, by updating the cursor, and undo their work
-- if the term is over. Checkpoints update the same row, on the connection that keeps every sink's
-- lease, so it must stay locked only for the moment before the commit.
--
-- Say that leader A is parking while B begins a term. If A updates the cursor first, B waits for A's
-- commit and then sees the new dead letters. If B is first, A finds another term and leaves nothing.

-- When to retry a held message whose error is transient: after 1 second, doubling up to a minute.
CREATE OR REPLACE FUNCTION @schema@.next_attempt(attempts integer) RETURNS timestamptz LANGUAGE sql STABLE AS $$
    SELECT now() + make_interval(secs => least(60, 2 ^ least(attempts - 1, 6)))
$$;

-- Makes the leaders of a sink's shards change its dead letters one at a time, once there has been a
-- reshard.
--
-- After a reshard, one channel can have dead letters in two shards. Without this lock, leader A
-- could redeliver the channel's last dead letter and see none behind it, while leader B parks a new
-- message behind that same dead letter. Neither would mark the new one as due, and it would wait
-- for ever.
CREATE OR REPLACE FUNCTION @schema@.take_turn_at_letters(p_sink text) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_xact_lock(@schema@.lock_key('letters ' || p_sink)) WHERE @schema@.era() > 0
$$;

-- Parks messages as dead letters. Returns the cursor's new `parkings`, or null if the caller is no
-- longer the leader.
--
-- The arrays have one element for each message. Its error is null if it only waits behind another,
-- and `may_mend` says that the error is transient. The messages are copied from the stream, or, for
-- a Centrifugo table, from the JSON array `copies`.
CREATE OR REPLACE FUNCTION @schema@.park(
    p_sink text, p_shard smallint, p_term bigint,
    seqs bigint[], p_holds boolean[], errors text[], may_mend boolean[], copies jsonb
) RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    counted bigint;
    copied  bigint;
    names   text[];
    -- In seconds. The pauses add up to about three.
    pause   float8 := 0.0015;
BEGIN
    PERFORM @schema@.take_turn_at_letters(p_sink);
    LOOP
        WITH originals AS (
            SELECT s.*, u.holds, u.error, u.transient
            FROM unnest(seqs, p_holds, errors, may_mend) WITH ORDINALITY AS u (seq, holds, error, transient, place),
                 LATERAL (
                     (SELECT shard, seq, id, channel, channel_offset, epoch, key, type, headers, payload,
                             payload_bytes, removed, created_at, previous, previous_bytes, size
                      FROM (-- The sealed days are searched only if the others do not have the row.
                            SELECT * FROM @schema@.stream WHERE @schema@.is_outside(created_at, @schema@.sealed_days())
                            UNION ALL SELECT * FROM @schema@.stream) AS anywhere
                      WHERE copies IS NULL AND shard = p_shard AND seq = u.seq LIMIT 1)
                     UNION ALL
                     SELECT p_shard, u.seq, id, channel, channel_offset, epoch, key, type, headers, payload::jsonb,
                            payload_bytes, removed, created_at, previous::jsonb, previous_bytes, size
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
                   CASE WHEN holds AND transient THEN @schema@.next_attempt(1) END, shard, seq, id, channel,
                   channel_offset, epoch, key, type, headers, payload, payload_bytes, removed, created_at, size,
                   previous, previous_bytes
            FROM originals
            ON CONFLICT (sink, shard, seq) DO NOTHING
        )
        SELECT count(*), array_agg(DISTINCT channel) INTO copied, names FROM originals;
        EXIT WHEN copied = cardinality(seqs);
        -- The WAL shows the relay a commit a moment before other sessions can see its rows.
        IF pause > 2 THEN
            RAISE EXCEPTION 'a message to be parked is not in the stream';
        END IF;
        PERFORM pg_sleep(pause);
        pause := 2 * pause;
    END LOOP;
    -- After a reshard, another shard's leader may just have redelivered the dead letter that these
    -- messages were to wait behind. The first of them is then due at once.
    UPDATE @schema@.dead_letters SET retry_at = now()
    WHERE @schema@.era() > 0 AND letter = ANY (ARRAY(
        SELECT first.letter FROM unnest(names) AS m (channel), LATERAL (
            SELECT letter, error FROM @schema@.dead_letters
            WHERE sink = p_sink AND channel = m.channel AND holds ORDER BY seq LIMIT 1
        ) AS first WHERE first.error IS NULL));
    UPDATE @schema@.cursors SET parkings = parkings + 1
    WHERE (sink, shard, term) = (p_sink, p_shard, p_term) RETURNING parkings INTO STRICT counted;
    RETURN counted;
EXCEPTION WHEN no_data_found THEN
    RETURN NULL;
END $$;

-- The id of the dead letter at each of `seqs`, or null where there is none.
--
-- It makes one index lookup for each. A join would be planned from statistics that a flood of dead
-- letters has not reached yet, and could read all of the shard's for every batch.
CREATE OR REPLACE FUNCTION @schema@.letters_at(p_sink text, p_shard smallint, seqs bigint[])
RETURNS bigint[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(SELECT (SELECT letter FROM @schema@.dead_letters d WHERE d.sink = p_sink AND d.shard = p_shard AND d.seq = u.seq)
                 FROM unnest(seqs) WITH ORDINALITY AS u (seq, place) ORDER BY place)
$$;

-- Records the result of redelivering dead letters. Those in `gone` were delivered or discarded, and
-- those in `failed` were rejected again; the last three arrays describe `failed`, as in park.
-- `copied` says that an exactly-once sink stored the redelivery together with its copy of the
-- cursor. Returns the cursor's `releases`, or null if the caller is no longer the leader.
CREATE OR REPLACE FUNCTION @schema@.settle_letters(
    p_sink text, p_shard smallint, p_term bigint,
    gone bigint[], copied boolean, failed bigint[], p_holds boolean[], errors text[], may_mend boolean[]
) RETURNS bigint LANGUAGE plpgsql SET enable_seqscan = off AS $$
DECLARE
    counted bigint;
    moved   text[];
    stuck   text[];
    letters bigint[];
BEGIN
    PERFORM @schema@.take_turn_at_letters(p_sink);
    letters := @schema@.letters_at(p_sink, p_shard, gone);
    WITH deleted AS (
        DELETE FROM @schema@.dead_letters WHERE letter = ANY (letters)
        RETURNING channel, holds
    )
    SELECT ARRAY(SELECT channel FROM deleted WHERE holds) INTO moved;
    letters := @schema@.letters_at(p_sink, p_shard, failed);
    WITH updated AS (
        UPDATE @schema@.dead_letters AS d
        SET (error, holds, retry_at) = (
                SELECT errors[i], p_holds[i],
                       CASE WHEN discarded THEN now()
                            WHEN p_holds[i] AND may_mend[i] THEN @schema@.next_attempt(attempts + 1) END
                FROM array_position(letters, d.letter) AS i),
            attempts = attempts + 1, attempted_at = now()
        WHERE d.letter = ANY (letters)
        RETURNING d.channel, d.holds
    )
    SELECT ARRAY(SELECT unnest(moved) UNION SELECT channel FROM updated),
           ARRAY(SELECT channel FROM updated WHERE holds)
    INTO moved, stuck;
    -- Only the first dead letter of a held channel has a retry time. One that has just become the
    -- first is due at once, unless it has just failed.
    UPDATE @schema@.dead_letters SET retry_at = NULL
    WHERE letter = ANY (ARRAY(
        SELECT later.letter FROM unnest(stuck) AS s (channel), LATERAL (
            SELECT letter, sink, shard FROM @schema@.dead_letters
            WHERE channel = s.channel AND holds AND retry_at IS NOT NULL OFFSET 0
        ) AS later WHERE later.sink = p_sink AND later.shard = p_shard
        EXCEPT SELECT unnest(letters))) AND NOT discarded;
    UPDATE @schema@.dead_letters SET retry_at = now()
    WHERE letter = ANY (ARRAY(
        SELECT first.letter FROM unnest(moved) AS m (channel), LATERAL (
            SELECT letter FROM @schema@.dead_letters
            WHERE sink = p_sink AND channel = m.channel AND holds ORDER BY seq LIMIT 1
        ) AS first
        EXCEPT SELECT unnest(letters)));
    UPDATE @schema@.cursors SET releases = releases + copied::integer
    WHERE (sink, shard, term) = (p_sink, p_shard, p_term) RETURNING releases INTO STRICT counted;
    IF copied THEN
        DELETE FROM @schema@.releases
        WHERE sink = p_sink AND shard = p_shard AND release <= counted - 1000;
        INSERT INTO @schema@.releases (sink, shard, release, seqs) VALUES (p_sink, p_shard, counted, gone);
    END IF;
    RETURN counted;
EXCEPTION WHEN no_data_found THEN
    RETURN NULL;
END $$;
