-- Whether the background work is getting done, for `status`.
--
-- These look at outcomes, such as a partition that is missing, and not at errors. So they also find
-- work that is stuck for a reason that nobody foresaw, or that no relay is doing.

-- Partitions, retention and timers. `oldest_pending` is when the oldest undelivered message of any sink
-- was published, since retention.keep has to wait for that.
CREATE OR REPLACE FUNCTION @schema@.maintenance_status(oldest_pending timestamptz) RETURNS jsonb
LANGUAGE sql STABLE SET jit = off AS $$
    WITH settings AS (
        SELECT (SELECT retention FROM @schema@.installation) AS seconds
    ), limits AS (
        SELECT greatest(least(now() - make_interval(secs => coalesce((seconds ->> 'keep')::float8, 604800)), oldest_pending),
                        (SELECT now() - max FROM make_interval(secs => (seconds ->> 'max')::float8) AS max
                         WHERE @schema@.stamps_are_true(max))) AS messages,
               now() - make_interval(secs => coalesce((seconds ->> 'idempotency')::float8, 86400)) AS idempotency_keys
        FROM settings
    ), days AS MATERIALIZED (
        SELECT partition, starts, ends, CASE WHEN ends <= messages THEN pg_relation_size(partition) END AS expired_bytes
        FROM @schema@.partitions, limits
    ), overdue AS (
        SELECT * FROM (
            SELECT partition AS relation, messages - ends AS late FROM days, limits WHERE expired_bytes > 0
            UNION ALL
            SELECT '@schema@.stream_default', messages - (SELECT min(created_at) FROM @schema@.stream_default) FROM limits
            UNION ALL
            SELECT '@schema@.idempotency_keys', idempotency_keys - (SELECT min(created_at) FROM @schema@.idempotency_keys) FROM limits
        ) AS tables WHERE late > '0' ORDER BY late DESC LIMIT 1
    ), ahead AS (
        SELECT EXISTS (SELECT FROM days WHERE now() + interval '24 hours' <@ tstzrange(starts, ends)) AS has_tomorrow
    )
    SELECT jsonb_build_object(
        'partitions', (SELECT count(*) FROM days), 'partitions_until', (SELECT max(ends) FROM days),
        'has_tomorrow', has_tomorrow,
        'empty_partitions', (SELECT count(*) FROM days WHERE expired_bytes = 0),
        'retention_overdue_seconds', coalesce(round(extract(epoch FROM late)), 0), 'overdue_table', relation::text,
        'blockers', ARRAY(
            SELECT DISTINCT pid FROM unnest(ARRAY[relation, CASE WHEN NOT has_tomorrow THEN '@schema@.stream_default'::regclass END]) AS t,
                 LATERAL (SELECT * FROM @schema@.users_of(t) WHERE t IS NOT NULL OFFSET 0) AS u
            WHERE pid IS NOT NULL ORDER BY pid LIMIT 10),
        'expiry_lag_seconds', expiry_lag, 'schedule_lag_seconds', schedule_lag,
        'is_running', @schema@.lock_key('maintenance') IN (SELECT key FROM @schema@.advisory_locks),
        'last_error', (SELECT maintenance_error FROM @schema@.installation))
    FROM ahead, @schema@.timer_lags LEFT JOIN overdue ON true
$$;

-- Clears a sink's alarm about messages that retention.max has deleted, and returns whether it had one.
CREATE OR REPLACE FUNCTION @schema@.accept_retention_loss(sink text) RETURNS boolean LANGUAGE sql AS $$
    WITH cleared AS (UPDATE @schema@.sinks SET lost_at = NULL WHERE name = sink AND lost_at IS NOT NULL RETURNING 1)
    SELECT count(*) > 0 FROM cleared
$$;

-- Stops the warning that someone else's PostgreSQL publication includes our partitions.
CREATE OR REPLACE FUNCTION @schema@.accept_publication(name text) RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT @schema@.refuse(format('publication %L does not exist', name))
    WHERE NOT EXISTS (SELECT FROM pg_publication WHERE pubname = name);
    SELECT @schema@.configure(NULL, NULL, NULL);
    UPDATE @schema@.installation SET accepted_publications = array_remove(accepted_publications, name) || name;
$$;
