-- Sinks, their cursors, and what the relay asks about locks.

CREATE TABLE @schema@.sinks (
    name      text COLLATE "C" PRIMARY KEY,
    -- Made by `run --sink`, and forgotten once unused for retention.keep.
    ephemeral boolean NOT NULL,
    used_at   timestamptz NOT NULL DEFAULT now()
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
    leader       text,
    feed         text,
    last_error   text,
    updated_at   timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (sink, shard)
) WITH (fillfactor = 30);

-- nextval keeps its lock on the sequence until the transaction ends. So the transactions listed
-- after a read are the only ones that can fill the holes which that read left.
CREATE FUNCTION @schema@.sequence_holders(shard integer)
RETURNS TABLE (transaction text, prepared boolean) LANGUAGE sql AS $$
    SELECT virtualtransaction, pid IS NULL FROM pg_locks
    WHERE locktype = 'relation' AND mode = 'RowExclusiveLock'
      AND relation = (SELECT @schema@.sequence_of(shard))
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
    in_flight := EXISTS (SELECT FROM @schema@.sequence_holders(p_shard));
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

-- Gives a new sink its cursors. A null `start` is the earliest row, and 'infinity' the latest.
CREATE FUNCTION @schema@.register_sink(p_name text, p_ephemeral boolean, start timestamptz)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO @schema@.sinks (name, ephemeral) VALUES (p_name, p_ephemeral) ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN
        UPDATE @schema@.sinks SET used_at = now() WHERE name = p_name;
    ELSIF start IS NULL THEN
        INSERT INTO @schema@.cursors (sink, shard, highest, holes)
        SELECT p_name, shard, 0, '{}' FROM generate_series(0, @schema@.shard_count() - 1) AS shard;
    ELSE
        INSERT INTO @schema@.cursors (sink, shard, highest, holes)
        SELECT p_name, shard, highest, holes
        FROM generate_series(0, @schema@.shard_count() - 1) AS shard, @schema@.cursor_at(shard, start);
    END IF;
END $$;

-- Called by the holder of the shard's lock. The new term exceeds both the last and `above`.
CREATE FUNCTION @schema@.begin_term(
    p_sink text, p_shard smallint, p_leader text, above bigint, copied boolean
) RETURNS SETOF @schema@.cursors LANGUAGE sql AS $$
    UPDATE @schema@.cursors c
    SET term = greatest(term, above) + 1, leader = p_leader, updated_at = now(),
        copied_since = CASE WHEN copied THEN coalesce(copied_since, greatest(term, above) + 1) END,
        stranded = stranded
            OR highest > coalesce(pg_sequence_last_value(@schema@.sequence_of(shard)), 0)
            OR EXISTS (SELECT FROM @schema@.stream s
                       WHERE s.shard = c.shard AND s.seq = c.highest AND s.id <> c.highest_id)
    WHERE sink = p_sink AND shard = p_shard
    RETURNING *
$$;

-- The WAL feed's source. Inserts only, so that it can never make an UPDATE or DELETE fail.
CREATE FUNCTION @schema@.ensure_publication() RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name text := 'pgcourier_' || btrim('@schema@', '"');
BEGIN
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('publication'));
    IF NOT EXISTS (SELECT FROM pg_publication WHERE pubname = name) THEN
        EXECUTE format('CREATE PUBLICATION %I FOR TABLE @schema@.stream
                        WITH (publish = ''insert'', publish_via_partition_root)', name);
    END IF;
    RETURN name;
END $$;
