-- Scheduled messages, and the expiry of keys.
--
-- A timer's row is deleted in the same transaction that publishes its message. So it fires exactly
-- once however many relays run or crash, and a cancel either deletes the row before it fires or
-- finds that it is gone.

-- Stores a message to be published at `deliver_at`, and returns its id.
CREATE OR REPLACE FUNCTION @schema@.schedule(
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
    -- Create the channel's row now. The relay can skip a row that is locked, but would have to wait if
    -- it inserted the row at the same time as a writer.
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

-- Cancels a scheduled message by its id, and returns whether there was one.
CREATE OR REPLACE FUNCTION @schema@.cancel(id uuid) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT @schema@.refuse('id must not be null') WHERE $1 IS NULL;
    WITH cancelled AS (DELETE FROM @schema@.scheduled s WHERE s.id = $1 RETURNING 1)
    SELECT count(*) > 0 FROM cancelled
$$;

-- Cancels the channel's scheduled messages that have this key, and returns whether there were any.
CREATE OR REPLACE FUNCTION @schema@.cancel(channel text, key text) RETURNS boolean
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT @schema@.refuse(problem) FROM @schema@.problem_with($1, 0, coalesce($2, ''), NULL, NULL, NULL, true) AS problem
    WHERE problem IS NOT NULL;
    WITH cancelled AS (
        DELETE FROM @schema@.scheduled s
        WHERE s.channel = $1 COLLATE "C" AND s.key = $2 COLLATE "C" RETURNING 1)
    SELECT count(*) > 0 FROM cancelled
$$;

-- Expires up to 400 keys and fires up to 100 timers. `more` says that a limit was reached.
--
-- Locked rows are left for a later call, so this function never waits, and a slow transaction
-- delays only its own channel. Each lag is the number of seconds by which the oldest key or timer
-- that is left is overdue.
CREATE OR REPLACE FUNCTION @schema@.run_timers(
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
    -- The relay's session commits locally, but these messages must be as durable as the application's.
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
    -- Lock the channels first, and only then choose timers. In a single scan, a channel could be
    -- locked when its first timer is reached and free at its second, which would then fire first.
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
