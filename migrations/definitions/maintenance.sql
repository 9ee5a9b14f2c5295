-- Retention: deleting what is no longer needed.
--
-- Each function does an amount of work that is bounded in rows and in bytes. partitions.sql explains
-- the locks.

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
-- Returns its name (null if there was nothing to do) and, in `owing`, the sinks that had undelivered
-- rows in it.
--
-- If writers cannot be paused, it only empties the partition. That frees the space, and a later call
-- drops it. Fails with lock_not_available if there is a partition to empty, but it is in use.
CREATE OR REPLACE FUNCTION @schema@.drop_partition(keep interval, max interval, OUT dropped text, OUT owing text[])
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    old       record;
    may_pause boolean := true;
    in_use    text[] := '{}';
BEGIN
    FOR old IN
        SELECT partition, coalesce(ends <= now() - max, false) AND @schema@.stamps_are_true(max) AS forced
        FROM @schema@.partitions WHERE ends <= now() - keep ORDER BY ends
    LOOP
        CONTINUE WHEN NOT may_pause AND pg_relation_size(old.partition) = 0;
        CONTINUE WHEN NOT old.forced AND @schema@.sinks_owing(old.partition) IS NOT NULL;
        IF may_pause THEN
            BEGIN
                PERFORM @schema@.pause_writers();
                EXECUTE format('LOCK TABLE %s IN ACCESS EXCLUSIVE MODE', old.partition);
            EXCEPTION WHEN lock_not_available THEN
                may_pause := false;
            END;
        END IF;
        IF NOT may_pause THEN
            CONTINUE WHEN pg_relation_size(old.partition) = 0;
            BEGIN
                PERFORM @schema@.lock_old_partition(old.partition);
            EXCEPTION WHEN lock_not_available THEN
                in_use := in_use || old.partition::text;
                EXIT WHEN cardinality(in_use) = 3;
                CONTINUE;
            END;
        END IF;
        -- Check again: a writer may have committed a row into it while we waited for the lock.
        owing := @schema@.sinks_owing(old.partition);
        IF old.forced OR owing IS NULL THEN
            dropped := old.partition::text;
            UPDATE @schema@.sinks SET lost_at = now() WHERE name = ANY (owing);
            EXECUTE format(CASE WHEN may_pause THEN 'DROP TABLE %s' ELSE 'TRUNCATE %s' END, old.partition);
        END IF;
        RETURN;
    END LOOP;
    IF in_use <> '{}' THEN
        RAISE lock_not_available USING MESSAGE = format('other transactions are using %s', in_use[1]);
    END IF;
END $$;

-- Applies the same rules to the DEFAULT partition, with DELETE. Looks at up to 5,000 rows from the
-- time `after` on, and deletes up to 16 MiB of them. Returns the time to continue from (null at the
-- end) and the sinks that lost undelivered rows.
CREATE OR REPLACE FUNCTION @schema@.trim_default(
    keep interval, max interval, after timestamptz, OUT next timestamptz, OUT owing text[]
) LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    WITH old AS MATERIALIZED (
        SELECT ctid, created_at, size, ARRAY(
            SELECT sink FROM @schema@.stream_cursors c
            WHERE c.shard = s.shard AND (s.seq > c.highest OR s.seq <@ c.holes)) AS sinks
        FROM @schema@.stream_default s
        WHERE created_at >= coalesce(after, '-infinity') AND created_at < now() - keep
        ORDER BY created_at LIMIT 5000
    ), expired AS (
        SELECT *, sum(size) OVER (ORDER BY created_at ROWS UNBOUNDED PRECEDING) - size < 16 << 20 AS fits FROM old
        WHERE sinks = '{}' OR (created_at < now() - max AND (SELECT @schema@.stamps_are_true(max)))
    ), deleted AS (
        DELETE FROM @schema@.stream_default WHERE ctid = ANY (ARRAY(SELECT ctid FROM expired WHERE fits))
    ), losers AS (
        UPDATE @schema@.sinks SET lost_at = now()
        WHERE name = ANY (ARRAY(SELECT DISTINCT unnest(sinks) FROM expired WHERE fits)) RETURNING name
    )
    SELECT coalesce((SELECT min(created_at) FROM expired WHERE NOT fits),
                    (SELECT CASE WHEN count(*) = 5000
                                  AND (max(created_at) IS DISTINCT FROM after OR EXISTS (SELECT FROM expired))
                                 THEN max(created_at) END FROM old)),
           (SELECT array_agg(name ORDER BY name) FROM losers)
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
    WITH old AS MATERIALIZED (
        SELECT letter, sum(size) OVER (ROWS UNBOUNDED PRECEDING) - size < 16 << 20 AS fits FROM (
            SELECT letter, size FROM @schema@.dead_letters
            WHERE NOT holds AND attempted_at < now() - keep AND retry_at IS NULL
            ORDER BY attempted_at LIMIT 500 FOR UPDATE SKIP LOCKED) AS oldest
    ), deleted AS (
        DELETE FROM @schema@.dead_letters WHERE letter = ANY (ARRAY(SELECT letter FROM old WHERE fits))
    )
    SELECT count(*) = 500 OR count(*) FILTER (WHERE NOT fits) > 0 FROM old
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
