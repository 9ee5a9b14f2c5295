-- Sinks, their cursors, and what the relay asks about locks.

CREATE TABLE @schema@.sinks (
    name      text COLLATE "C" PRIMARY KEY,
    -- Made by `run --sink`, and forgotten once unused for retention.keep.
    ephemeral boolean NOT NULL,
    used_at   timestamptz NOT NULL DEFAULT now(),
    -- The Centrifugo table that it follows, or null for the stream.
    source    text,
    paused    boolean NOT NULL DEFAULT false
);

-- The relays that have joined a sink. One is live while `pid` holds the sink's member lock.
CREATE TABLE @schema@.relays (
    sink     text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    pid      integer NOT NULL,
    identity text NOT NULL,
    -- A digest of each setting that relays should agree on.
    settings jsonb NOT NULL,
    PRIMARY KEY (sink, pid)
);

-- A sink is owed every row of the shard that lies above `highest` or in `holes`.
CREATE TABLE @schema@.cursors (
    sink         text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    shard        smallint NOT NULL,
    highest      bigint NOT NULL,
    highest_id   uuid,
    holes        int8multirange NOT NULL,
    -- Raised by each new leader. A write that names an older term changes nothing.
    term         bigint NOT NULL DEFAULT 0,
    -- Raised when the cursor is moved back on purpose, which voids its copy in a broker.
    generation   bigint NOT NULL DEFAULT 0,
    -- The term since which every leader has kept a copy in the broker, or null.
    copied_since bigint,
    -- How many times letters were parked. A broker's copy that counts more is ahead of this database.
    parkings     bigint NOT NULL DEFAULT 0,
    -- How many times a once-only sink stored released letters. A copy that counts fewer has lost some.
    releases     bigint NOT NULL DEFAULT 0,
    -- Found ahead of the stream. It stays so, or the shard would resume, past new rows, as soon as
    -- the sequence caught up.
    stranded     boolean NOT NULL DEFAULT false,
    -- For a Centrifugo table: a seq up to which nothing was owed, and when its retention passed that.
    cleared      bigint NOT NULL DEFAULT 0,
    overtaken_at timestamptz,
    delivered    bigint NOT NULL DEFAULT 0,
    leader       text,
    feed         text,
    last_error   text,
    updated_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sink, shard)
) WITH (fillfactor = 30);

-- nextval keeps its lock on a sequence until the transaction ends, as INSERT does on a table. So the
-- transactions listed after a read are the only ones that can fill the holes which that read left.
CREATE FUNCTION @schema@.writers_of(target regclass)
RETURNS TABLE (transaction text, prepared boolean) LANGUAGE sql AS $$
    SELECT virtualtransaction, pid IS NULL FROM pg_locks
    WHERE locktype = 'relation' AND mode = 'RowExclusiveLock' AND relation = target
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
$$;

CREATE VIEW @schema@.advisory_locks AS
    SELECT (classid::bigint << 32) | objid::bigint AS key, pid FROM pg_locks
    WHERE locktype = 'advisory' AND objsubid = 1 AND granted
      AND database = (SELECT oid FROM pg_database WHERE datname = current_database());

-- The cursor of a new sink that skips what was published before `start`. What is still in flight
-- is owed, and can only be found as gaps; the search is spared when nothing is in flight.
CREATE FUNCTION @schema@.cursor_at(
    p_shard integer, start timestamptz, OUT highest bigint, OUT holes int8multirange
) LANGUAGE plpgsql AS $$
DECLARE
    in_flight boolean;
BEGIN
    SELECT coalesce(max(seq), 0) INTO highest FROM @schema@.stream WHERE shard = p_shard;
    in_flight := EXISTS (SELECT FROM @schema@.writers_of(@schema@.sequence_of(p_shard)));
    -- `+ 0` keeps the planner from walking the whole index to find the first match.
    SELECT least(highest, min(seq + 0) - 1) INTO highest
    FROM @schema@.stream WHERE shard = p_shard AND created_at >= start;
    SELECT coalesce(range_agg(int8range(before + 1, seq)), '{}') INTO holes
    FROM (
        SELECT seq, lag(seq, 1, 0::bigint) OVER (ORDER BY seq) AS before
        FROM (SELECT seq FROM @schema@.stream WHERE shard = p_shard AND seq <= highest AND in_flight
              UNION ALL SELECT highest + 1 WHERE in_flight) AS present
    ) AS steps WHERE seq > before + 1;
END $$;

-- Adds a sink, or notes that it is in use, and returns the source that it follows. A null `start` is
-- the earliest row, and 'infinity' the latest. For a Centrifugo table, `highests` has each shard's start.
CREATE FUNCTION @schema@.register_sink(
    p_name text, p_ephemeral boolean, start timestamptz, p_source text, highests bigint[]
) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    stored text;
BEGIN
    INSERT INTO @schema@.sinks (name, ephemeral, source) VALUES (p_name, p_ephemeral, p_source) ON CONFLICT DO NOTHING;
    IF FOUND AND p_source IS NULL THEN
        INSERT INTO @schema@.cursors (sink, shard, highest, holes)
        SELECT p_name, shard, coalesce(highest, 0), coalesce(holes, '{}')
        FROM generate_series(0, @schema@.shards_ever() - 1) AS shard
        LEFT JOIN LATERAL (SELECT * FROM @schema@.cursor_at(shard, start) WHERE start IS NOT NULL OFFSET 0) AS at ON true;
    END IF;
    UPDATE @schema@.sinks SET used_at = now() WHERE name = p_name RETURNING source INTO stored;
    INSERT INTO @schema@.cursors (sink, shard, highest, holes)
    SELECT p_name, place - 1, highest, '{}' FROM unnest(highests) WITH ORDINALITY AS u (highest, place)
    WHERE stored = p_source ON CONFLICT DO NOTHING;
    RETURN stored;
END $$;

-- Makes this session one of the sink's relays.
CREATE FUNCTION @schema@.join_sink(p_sink text, p_identity text, p_settings jsonb) RETURNS void LANGUAGE sql AS $$
    SELECT pg_advisory_lock_shared(@schema@.member_key(p_sink));
    DELETE FROM @schema@.relays WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM @schema@.relays WHERE sink = p_sink AND pid NOT IN (
            SELECT pid FROM @schema@.advisory_locks WHERE key = @schema@.member_key(p_sink))
        FOR UPDATE SKIP LOCKED));
    INSERT INTO @schema@.relays VALUES (p_sink, pg_backend_pid(), p_identity, p_settings)
    ON CONFLICT (sink, pid) DO UPDATE SET identity = p_identity, settings = p_settings;
$$;

-- The cursors that retention of the stream must wait for.
CREATE VIEW @schema@.stream_cursors AS
    SELECT sink, shard, highest, holes FROM @schema@.cursors
    WHERE sink IN (SELECT name FROM @schema@.sinks WHERE source IS NULL);

-- Called by the holder of the shard's lock. The new term exceeds both the last and `above`.
CREATE FUNCTION @schema@.begin_term(
    p_sink text, p_shard smallint, p_leader text, above bigint, copied boolean
) RETURNS SETOF @schema@.cursors LANGUAGE sql AS $$
    UPDATE @schema@.cursors c
    SET term = greatest(term, above) + 1, leader = p_leader, updated_at = now(),
        copied_since = CASE WHEN copied THEN coalesce(copied_since, greatest(term, above) + 1) END,
        stranded = stranded OR CASE WHEN (SELECT source IS NULL FROM @schema@.sinks WHERE name = p_sink) THEN
            highest > coalesce(pg_sequence_last_value(@schema@.sequence_of(shard)), 0)
            OR EXISTS (SELECT FROM @schema@.stream s
                       WHERE s.shard = c.shard AND s.seq = c.highest AND s.id <> c.highest_id) ELSE false END
    WHERE sink = p_sink AND shard = p_shard
    RETURNING *
$$;

-- The WAL feed's source. Inserts only, so that it can never make an UPDATE or DELETE fail.
CREATE FUNCTION @schema@.publish_inserts(relation regclass) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    name text := concat('pgcourier_', btrim('@schema@', '"'), CASE WHEN relation <> '@schema@.stream'::regclass
                                                                   THEN ' ' || left(to_hex(@schema@.lock_key(relation::text)), 8) END);
BEGIN
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('publication'));
    IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = name) THEN
        EXECUTE format('CREATE PUBLICATION %I WITH (publish = ''insert'', publish_via_partition_root)', name);
    END IF;
    IF NOT EXISTS (SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                   WHERE pubname = name AND prrelid = relation) THEN
        EXECUTE format('ALTER PUBLICATION %I ADD TABLE %s', name, relation);
    END IF;
    RETURN name;
END $$;

CREATE FUNCTION @schema@.ensure_publication() RETURNS text
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT @schema@.publish_inserts('@schema@.stream')
$$;
