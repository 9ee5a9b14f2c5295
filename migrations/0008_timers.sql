-- Scheduled publications, and the expiry of keys.
--
-- A timer's row is deleted in the transaction that publishes it, so it fires once however many
-- relays run or crash, and a cancel either deletes the row or finds it gone.

CREATE TABLE @schema@.scheduled (
    id         uuid PRIMARY KEY,
    channel    text COLLATE "C" NOT NULL,
    payload    jsonb NOT NULL,
    key        text COLLATE "C",
    type       text,
    headers    jsonb,
    deliver_at timestamptz NOT NULL,
    place      bigint GENERATED ALWAYS AS IDENTITY
);
CREATE INDEX scheduled_by_time ON @schema@.scheduled (deliver_at, place);
CREATE INDEX scheduled_by_key ON @schema@.scheduled (channel, key);

CREATE FUNCTION @schema@.schedule(
    channel text, payload jsonb, deliver_at timestamptz, key text DEFAULT NULL, type text DEFAULT NULL,
    headers jsonb DEFAULT NULL, idempotency_key text DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    result @schema@.published := ROW(gen_random_uuid(), NULL, NULL, NULL);
BEGIN
    PERFORM @schema@.checked_size(channel, payload, NULL, key, type, headers, idempotency_key, true);
    IF isfinite(deliver_at) IS NOT true THEN
        PERFORM @schema@.refuse('deliver_at must be a finite time');
    END IF;
    -- The channel's row must exist, for the relay to lock it without ever waiting.
    PERFORM @schema@.advance(channel COLLATE "C", 0);
    IF idempotency_key IS NOT NULL THEN
        result := @schema@.claim_key(channel COLLATE "C", idempotency_key, result);
    END IF;
    IF result.suppressed IS NULL THEN
        INSERT INTO @schema@.scheduled (id, channel, payload, key, type, headers, deliver_at)
        VALUES (result.id, channel, payload, key, type, headers, deliver_at);
    END IF;
    RETURN result.id;
END $$;

CREATE FUNCTION @schema@.cancel(id uuid) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT @schema@.refuse('id must not be null') WHERE $1 IS NULL;
    WITH cancelled AS (DELETE FROM @schema@.scheduled s WHERE s.id = $1 RETURNING 1)
    SELECT count(*) > 0 FROM cancelled
$$;

CREATE FUNCTION @schema@.cancel(channel text, key text) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT @schema@.refuse(problem) FROM @schema@.problem_with($1, 0, coalesce($2, ''), NULL, NULL, NULL, true) AS problem
    WHERE problem IS NOT NULL;
    WITH cancelled AS (
        DELETE FROM @schema@.scheduled s
        WHERE s.channel = $1 COLLATE "C" AND s.key = $2 COLLATE "C" RETURNING 1)
    SELECT count(*) > 0 FROM cancelled
$$;

-- One bounded step of each job. Whatever is locked is left for a later step, so this never waits
-- and a slow transaction delays only its own channel. The lags are the seconds by which the oldest
-- of each kind is overdue afterwards.
CREATE FUNCTION @schema@.run_timers(
    OUT more boolean, OUT expiry_lag double precision, OUT schedule_lag double precision
) LANGUAGE plpgsql SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_sort = off SET jit = off AS $$
DECLARE
    names   text[];
    expired text[];
    timer   @schema@.scheduled;
    top     record;
    fired   integer := 0;
BEGIN
    -- These are publications, and as durable as the application's.
    SET LOCAL synchronous_commit TO DEFAULT;
    SELECT array_agg(channel), array_agg(key) INTO names, expired FROM (
        SELECT channel, key FROM @schema@.keys k
        WHERE expires_at <= now() AND (channel_offset IS NULL OR EXISTS (
            SELECT FROM @schema@.channels c WHERE c.channel = k.channel FOR UPDATE SKIP LOCKED))
        ORDER BY expires_at LIMIT 400 FOR UPDATE SKIP LOCKED
    ) AS due;
    IF names IS NOT NULL THEN
        PERFORM @schema@.remove_entries(names, expired);
    END IF;
    more := coalesce(cardinality(names), 0) = 400;
    -- Channels first: one that came free in the middle of a scan would have its later timers taken
    -- before its earlier ones.
    names := ARRAY(
        SELECT channel FROM @schema@.scheduled s
        WHERE deliver_at <= now() AND EXISTS (
            SELECT FROM @schema@.channels c WHERE c.channel = s.channel FOR UPDATE SKIP LOCKED)
        ORDER BY deliver_at, place LIMIT 100);
    FOREACH timer IN ARRAY ARRAY(
        SELECT s FROM @schema@.scheduled s WHERE deliver_at <= now() AND channel = ANY (names) AND names <> '{}'
        ORDER BY deliver_at, place LIMIT 100 FOR UPDATE SKIP LOCKED)
    LOOP
        DELETE FROM @schema@.scheduled WHERE id = timer.id;
        top := @schema@.advance(timer.channel, 1);
        PERFORM @schema@.append(
            ROW(timer.id, top.top_offset, top.epoch, NULL), timer.channel, timer.payload, NULL,
            octet_length(timer.payload::text), timer.key, timer.type, timer.headers);
        fired := fired + 1;
    END LOOP;
    more := more OR fired = 100;
    expiry_lag := greatest(0, extract(epoch FROM now() - (SELECT min(expires_at) FROM @schema@.keys)));
    schedule_lag := greatest(0, extract(epoch FROM now() - (SELECT min(deliver_at) FROM @schema@.scheduled)));
END $$;
