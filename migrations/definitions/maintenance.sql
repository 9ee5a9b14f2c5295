-- Partitions and retention.
--
-- Each function does a bounded amount of work, and the relay calls it as a single statement. So a
-- relay that freezes cannot be left holding a lock that writers need. Writers also queue behind a
-- lock that is only requested, which is why lock_timeout is short: a step that meets a long
-- transaction fails, and the relay tries it again later.

-- The stream's daily partitions.
CREATE OR REPLACE VIEW @schema@.partitions AS
    SELECT c.oid::regclass AS partition, day::timestamp AT TIME ZONE 'UTC' AS starts,
           (day + 1)::timestamp AT TIME ZONE 'UTC' AS ends
    FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid,
         to_date(substring(c.relname FROM '^stream_(\d{8})$'), 'YYYYMMDD') AS day
    WHERE i.inhparent = '@schema@.stream'::regclass AND day IS NOT NULL;

-- Blocks writers until the end of the transaction. Its commit is made asynchronous, so that they do
-- not also wait for the disk or a standby.
CREATE OR REPLACE FUNCTION @schema@.pause_writers() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    SET LOCAL synchronous_commit = off;
    SET LOCAL lock_timeout = '20ms';
    LOCK TABLE ONLY @schema@.stream IN ACCESS EXCLUSIVE MODE;
    SET LOCAL lock_timeout = '5ms';
END $$;

-- Adds a constraint named `fence` that keeps rows from the time `fence` onward out of the DEFAULT
-- partition. With null, removes the constraint.
--
-- To create a partition, PostgreSQL scans DEFAULT for rows that belong in it, while writers are
-- paused. That takes too long once a relay outage has filled DEFAULT. PostgreSQL skips the scan if
-- a validated constraint rules such rows out, and validating a constraint does not block writers.
--
-- If the relay died now and the clock passed `fence`, every publish would violate the constraint.
-- So while it exists, stream_time() gives new rows a created_at just before `fence` at the latest.
CREATE OR REPLACE FUNCTION @schema@.fence_default(fence timestamptz) RETURNS void
LANGUAGE plpgsql SET DateStyle = 'ISO' AS $$
BEGIN
    PERFORM @schema@.pause_writers();
    UPDATE @schema@.installation SET backdated_at = now() WHERE @schema@.stream_time() < now();
    ALTER TABLE @schema@.stream_default DROP CONSTRAINT IF EXISTS fence;
    IF fence IS NOT NULL THEN
        EXECUTE format('ALTER TABLE @schema@.stream_default
                        ADD CONSTRAINT fence CHECK (created_at < %L) NOT VALID', fence);
    END IF;
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION @schema@.stream_time() RETURNS timestamptz LANGUAGE sql AS %L',
        CASE WHEN fence IS NULL THEN 'SELECT clock_timestamp()'
             ELSE format('SELECT least(clock_timestamp(), %L)', fence - interval '1 microsecond') END);
END $$;

-- Takes one step towards having partitions for today and the next three days. Returns false if
-- there was nothing to do.
CREATE OR REPLACE FUNCTION @schema@.extend_partitions() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC' SET DateStyle = 'ISO'
SET client_min_messages = warning AS $$
DECLARE
    today     timestamptz := date_trunc('day', now());
    large     boolean := pg_relation_size('@schema@.stream_default') > 4 * 1024 * 1024;
    day       timestamptz;
    validated boolean;
BEGIN
    SELECT convalidated INTO validated FROM pg_constraint
    WHERE conrelid = '@schema@.stream_default'::regclass AND conname = 'fence';
    SELECT min(d) INTO day FROM generate_series(today, today + interval '3 days', '1 day') AS d
    WHERE d NOT IN (SELECT starts FROM @schema@.partitions) AND NOT (large AND d = today)
      AND NOT EXISTS (SELECT FROM @schema@.stream_default
                      WHERE created_at >= d AND created_at < d + interval '1 day');
    IF day IS NULL AND validated IS NULL THEN
        RETURN false;
    ELSIF day IS NULL THEN
        PERFORM @schema@.fence_default(NULL);
    ELSIF large AND validated IS NULL THEN
        PERFORM @schema@.fence_default(day);
    ELSIF large AND NOT validated THEN
        ALTER TABLE @schema@.stream_default VALIDATE CONSTRAINT fence;
    ELSE
        PERFORM @schema@.pause_writers();
        EXECUTE format('CREATE TABLE @schema@.%I PARTITION OF @schema@.stream FOR VALUES FROM (%L) TO (%L)',
                       'stream_' || to_char(day, 'YYYYMMDD'), day, day + interval '1 day');
    END IF;
    RETURN true;
END $$;

-- Whether retention.max can trust created_at. If a fence was left in place past its time, rows were
-- backdated (see fence_default), and look older than they are until `max` has passed.
CREATE OR REPLACE FUNCTION @schema@.stamps_are_true(max interval) RETURNS boolean LANGUAGE sql AS $$
    SELECT @schema@.stream_time() >= now() AND coalesce(backdated_at < now() - max, true)
    FROM @schema@.installation
$$;

-- The sinks that have undelivered rows in a partition, or null if there are none.
CREATE OR REPLACE FUNCTION @schema@.sinks_owing(partition regclass) RETURNS text[]
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off AS $$
DECLARE
    behind text[];
BEGIN
    EXECUTE format(
        'SELECT array_agg(DISTINCT c.sink)
         FROM @schema@.stream_cursors c,
              unnest(c.holes + int8multirange(int8range(c.highest + 1, NULL))) AS pending,
              LATERAL (SELECT FROM %s s WHERE s.shard = c.shard AND s.seq >= lower(pending)
                       AND s.seq < coalesce(upper(pending), 9223372036854775807)
                       ORDER BY s.seq LIMIT 1) AS one', partition)
    INTO behind;
    RETURN behind;
END $$;

-- Drops one partition that is either older than `keep` and fully delivered, or older than `max`.
-- Returns its name (null if none was dropped) and, in `owing`, the sinks that had undelivered rows
-- in it.
CREATE OR REPLACE FUNCTION @schema@.drop_partition(keep interval, max interval, OUT dropped text, OUT owing text[])
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old record;
BEGIN
    FOR old IN
        SELECT partition, coalesce(ends <= now() - max, false) AND @schema@.stamps_are_true(max) AS forced
        FROM @schema@.partitions WHERE ends <= now() - keep ORDER BY ends
    LOOP
        CONTINUE WHEN NOT old.forced AND @schema@.sinks_owing(old.partition) IS NOT NULL;
        PERFORM @schema@.pause_writers();
        EXECUTE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', old.partition);
        -- Check again: a writer may have committed a row into it while we waited for the lock.
        owing := @schema@.sinks_owing(old.partition);
        IF old.forced OR owing IS NULL THEN
            dropped := old.partition::text;
            EXECUTE format('DROP TABLE %s', old.partition);
        END IF;
        RETURN;
    END LOOP;
END $$;

-- Applies the same rules to the DEFAULT partition, with DELETE. Looks at up to 5,000 rows from the
-- time `after` on. Returns the time to continue from (null at the end) and the sinks that lost
-- undelivered rows.
CREATE OR REPLACE FUNCTION @schema@.trim_default(
    keep interval, max interval, after timestamptz, OUT next timestamptz, OUT owing text[]
) LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH old AS MATERIALIZED (
        SELECT ctid, created_at, ARRAY(
            SELECT sink FROM @schema@.stream_cursors c
            WHERE c.shard = s.shard AND (s.seq > c.highest OR s.seq <@ c.holes)) AS sinks
        FROM @schema@.stream_default s
        WHERE created_at >= coalesce(after, '-infinity') AND created_at < now() - keep
        ORDER BY created_at LIMIT 5000
    ), expired AS (
        SELECT * FROM old
        WHERE sinks = '{}' OR (created_at < now() - max AND (SELECT @schema@.stamps_are_true(max)))
    ), deleted AS (
        DELETE FROM @schema@.stream_default WHERE ctid = ANY (ARRAY(SELECT ctid FROM expired))
    )
    SELECT (SELECT CASE WHEN count(*) = 5000
                         AND (max(created_at) IS DISTINCT FROM after OR EXISTS (SELECT FROM expired))
                        THEN max(created_at) END FROM old),
           (SELECT array_agg(DISTINCT sink) FROM expired, unnest(sinks) AS sink)
$$;

-- Deletes a batch of old idempotency keys, and returns whether there may be more.
CREATE OR REPLACE FUNCTION @schema@.prune_idempotency_keys(keep interval) RETURNS boolean LANGUAGE sql AS $$
    WITH deleted AS (
        DELETE FROM @schema@.idempotency_keys WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @schema@.idempotency_keys WHERE created_at < now() - keep
            ORDER BY created_at LIMIT 2000 FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT count(*) = 2000 FROM deleted
$$;

-- Deletes a batch of old dead letters that hold no channel, and returns whether there may be more.
CREATE OR REPLACE FUNCTION @schema@.prune_skipped_letters(keep interval) RETURNS boolean LANGUAGE sql AS $$
    WITH deleted AS (
        DELETE FROM @schema@.dead_letters WHERE letter = ANY (ARRAY(
            SELECT letter FROM @schema@.dead_letters
            WHERE NOT holds AND attempted_at < now() - keep AND retry_at IS NULL
            ORDER BY attempted_at LIMIT 500 FOR UPDATE SKIP LOCKED))
        RETURNING 1
    )
    SELECT count(*) = 500 FROM deleted
$$;

-- Deletes the idle channels among the 500 that follow `after`. Returns the name to continue from,
-- or null at the end. A channel is kept while it has keys or timers. It is also kept while the
-- stream has any of its offsets, because a channel that is created again counts from 1.
CREATE OR REPLACE FUNCTION @schema@.prune_channels(idle interval, after text) RETURNS text
LANGUAGE sql SET jit = off SET enable_seqscan = off AS $$
    WITH page AS MATERIALIZED (
        SELECT channel, used_at FROM @schema@.channels
        WHERE channel > coalesce(after, '') ORDER BY channel LIMIT 500
    ), unused AS MATERIALIZED (
        SELECT channel FROM page WHERE used_at < now() - idle AND NOT EXISTS (
            SELECT FROM @schema@.stream s
            WHERE s.channel = page.channel AND s.channel_offset IS NOT NULL OFFSET 0)
        AND NOT EXISTS (SELECT FROM @schema@.keys k WHERE k.channel = page.channel OFFSET 0)
        AND NOT EXISTS (SELECT FROM @schema@.scheduled t WHERE t.channel = page.channel OFFSET 0)
    ), deleted AS (
        DELETE FROM @schema@.channels WHERE channel = ANY (ARRAY(
            SELECT channel FROM @schema@.channels
            WHERE channel = ANY (ARRAY(SELECT channel FROM unused)) AND used_at < now() - idle
            FOR UPDATE SKIP LOCKED))
    )
    SELECT CASE WHEN count(*) = 500 THEN max(channel) END FROM page
$$;

-- Records which sinks have a relay now. Then deletes the sinks made by `run --sink` that have had
-- none for `keep`, and returns their names.
CREATE OR REPLACE FUNCTION @schema@.forget_unused_sinks(keep interval) RETURNS SETOF text LANGUAGE sql AS $$
    UPDATE @schema@.sinks SET used_at = now()
    WHERE @schema@.member_key(name) IN (SELECT key FROM @schema@.advisory_locks);
    DELETE FROM @schema@.sinks WHERE ephemeral AND used_at < now() - keep RETURNING name;
$$;
