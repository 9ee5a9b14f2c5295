-- Keyed state. Every change of a key also publishes a message, in the same transaction.
--
-- A change locks the channel's row first and the key's row second. An unsequenced put locks only
-- the key's row.

-- Locks a key's row, and returns it with its address. If the key does not exist, a placeholder row
-- is inserted, so that two transactions that both want to create it take turns. The caller must
-- fill the placeholder in or delete it.
CREATE OR REPLACE FUNCTION @schema@.lock_entry(
    p_channel text, p_key text, OUT entry @schema@.keys, OUT present boolean, OUT place tid
) LANGUAGE plpgsql AS $$
DECLARE
    locked record;
BEGIN
    INSERT INTO @schema@.keys AS k (channel, key) VALUES (p_channel, p_key)
    ON CONFLICT (channel, key) DO UPDATE SET version = k.version
    RETURNING k AS entry, k.ctid AS place INTO locked;
    entry := locked.entry;
    place := locked.place;
    present := entry.payload IS NOT NULL OR entry.payload_bytes IS NOT NULL;
END $$;

-- Deletes a key. This function and the next find the row by its address, so that under SERIALIZABLE
-- they take a predicate lock on that row alone, and not on an index page.
CREATE OR REPLACE FUNCTION @schema@.delete_entry(place tid) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    DELETE FROM @schema@.keys WHERE ctid = place;
END $$;

-- Moves a key's expiry to `ttl` from now, unless it is later already.
CREATE OR REPLACE FUNCTION @schema@.prolong_entry(place tid, ttl interval) RETURNS void
LANGUAGE plpgsql SET enable_seqscan = off AS $$
BEGIN
    UPDATE @schema@.keys SET expires_at = clock_timestamp() + ttl WHERE ctid = place AND expires_at < clock_timestamp() + ttl;
END $$;

-- Decides whether a change of `entry` goes ahead, with the id and offset in `planned`, or is
-- suppressed. `reason` is set if the caller has found that the version or the key mode suppresses
-- it. If there are several reasons, a repeated idempotency key is reported first, then `reason`,
-- and last a mismatch of the expected position.
CREATE OR REPLACE FUNCTION @schema@.judge(
    entry @schema@.keys, planned @schema@.published, p_idempotency_key text, reason text,
    expected_offset bigint, expected_epoch text, or_fail boolean, OUT result @schema@.changed
) LANGUAGE plpgsql AS $$
BEGIN
    IF reason IS NULL AND expected_offset IS NOT NULL AND (
        entry.channel_offset IS DISTINCT FROM expected_offset OR expected_epoch <> planned.epoch) THEN
        reason := 'position_mismatch';
    END IF;
    IF p_idempotency_key IS NOT NULL THEN
        planned := @schema@.claim_key(entry.channel, p_idempotency_key, planned);
    END IF;
    result := ROW(planned.id, planned.channel_offset, planned.epoch, planned.suppressed, NULL, NULL, NULL);
    IF planned.suppressed IS NULL AND reason IS NOT NULL THEN
        -- A call that published nothing must not use up its idempotency key.
        DELETE FROM @schema@.idempotency_keys
        WHERE channel = entry.channel AND idempotency_key = p_idempotency_key;
        result := ROW(NULL, NULL, NULL, reason, NULL, NULL, NULL);
        IF reason = 'position_mismatch' AND entry.channel_offset IS NOT NULL THEN
            result := ROW(NULL, NULL, planned.epoch, reason,
                          entry.payload, entry.channel_offset, entry.payload_bytes);
        END IF;
    END IF;
    IF or_fail AND result.suppressed IS NOT NULL THEN
        RAISE SQLSTATE 'CR002' USING MESSAGE = 'suppressed: ' || result.suppressed;
    END IF;
END $$;

-- What put and put_bytes do. `given` holds the key's new values.
CREATE OR REPLACE FUNCTION @schema@.put_one(
    given @schema@.keys, idempotency_key text, sequenced boolean, ttl interval, key_mode text,
    refresh_ttl boolean, expected_offset bigint, expected_epoch text, with_previous boolean,
    or_fail boolean
) RETURNS @schema@.changed LANGUAGE plpgsql AS $$
DECLARE
    payload_size integer := @schema@.checked_size(
        given.channel, given.payload, given.payload_bytes, given.key, given.type, given.headers,
        idempotency_key, sequenced);
    problem      text := CASE
        WHEN given.key IS NULL THEN 'key must not be null'
        WHEN key_mode NOT IN ('if_new', 'if_exists') THEN 'key_mode must be ''if_new'' or ''if_exists'''
        WHEN ttl <= interval '0' OR ttl > interval '100 years' THEN 'ttl must be above 0 and at most 100 years'
        WHEN refresh_ttl AND (ttl IS NULL OR key_mode IS DISTINCT FROM 'if_new')
            THEN 'refresh_ttl needs a ttl and key_mode ''if_new'''
        WHEN NOT sequenced AND given.version IS NOT NULL THEN 'version needs a sequenced put'
        WHEN NOT sequenced AND expected_offset IS NOT NULL THEN 'expected_offset needs a sequenced put'
        WHEN expected_epoch IS NOT NULL AND expected_offset IS NULL THEN 'expected_epoch needs expected_offset'
        WHEN given.version_epoch IS NOT NULL AND given.version IS NULL THEN 'version_epoch needs version'
        WHEN octet_length(given.version_epoch) > 1024 THEN 'version_epoch must be at most 1024 bytes'
    END;
    planned      @schema@.published;
    top          record;
    locked       record;
    stored       @schema@.keys;
    result       @schema@.changed;
BEGIN
    IF problem IS NOT NULL THEN
        PERFORM @schema@.refuse(problem);
    END IF;
    planned.id := gen_random_uuid();
    IF sequenced THEN
        top := @schema@.advance(given.channel, 0);
        planned := ROW(planned.id, top.top_offset + 1, top.epoch, NULL);
    END IF;
    locked := @schema@.lock_entry(given.channel, given.key);
    stored := locked.entry;
    IF locked.present AND sequenced <> (stored.channel_offset IS NOT NULL) THEN
        -- A subscriber that follows the key through history would miss an unsequenced change.
        PERFORM @schema@.refuse('sequenced must be as it was when the key was created');
    END IF;
    result := @schema@.judge(stored, planned, idempotency_key, CASE
        WHEN given.version <= stored.version
            AND coalesce(given.version_epoch, stored.version_epoch) IS NOT DISTINCT FROM stored.version_epoch
            THEN 'version'
        WHEN key_mode = 'if_new' AND locked.present THEN 'key_exists'
        WHEN key_mode = 'if_exists' AND NOT locked.present THEN 'key_not_found'
    END, expected_offset, expected_epoch, or_fail);

    IF result.suppressed IS NOT NULL THEN
        IF NOT locked.present THEN
            PERFORM @schema@.delete_entry(locked.place);
        ELSIF refresh_ttl AND result.suppressed = 'key_exists' THEN
            PERFORM @schema@.prolong_entry(locked.place, ttl);
        END IF;
        RETURN result;
    END IF;
    IF sequenced THEN
        top := @schema@.advance(given.channel, 1);
    END IF;
    INSERT INTO @schema@.keys (channel, key) VALUES (given.channel, given.key)
    ON CONFLICT (channel, key) DO UPDATE
    SET payload = given.payload, payload_bytes = given.payload_bytes, type = given.type,
        headers = given.headers, channel_offset = planned.channel_offset, score = given.score,
        version = coalesce(given.version, stored.version),
        version_epoch = coalesce(given.version_epoch, stored.version_epoch),
        expires_at = clock_timestamp() + ttl;
    PERFORM @schema@.append(
        planned, given.channel, given.payload, given.payload_bytes, payload_size, given.key, given.type, given.headers,
        CASE WHEN with_previous THEN stored.payload END, CASE WHEN with_previous THEN stored.payload_bytes END);
    RETURN result;
END $$;

-- Sets a key to a JSON value. `given` is filled in field by field, because ROW(...) would fail as
-- soon as the table gained a column.
CREATE OR REPLACE FUNCTION @schema@.put(
    channel text, key text, payload jsonb, type text DEFAULT NULL, headers jsonb DEFAULT NULL,
    idempotency_key text DEFAULT NULL, sequenced boolean DEFAULT true, ttl interval DEFAULT NULL,
    key_mode text DEFAULT NULL, refresh_ttl boolean DEFAULT false, expected_offset bigint DEFAULT NULL,
    expected_epoch text DEFAULT NULL, version bigint DEFAULT NULL, version_epoch text DEFAULT NULL,
    score bigint DEFAULT NULL, with_previous boolean DEFAULT false, or_fail boolean DEFAULT false
) RETURNS @schema@.changed
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given @schema@.keys;
BEGIN
    given.channel := channel;
    given.key := key;
    given.payload := payload;
    given.type := type;
    given.headers := headers;
    given.score := score;
    given.version := version;
    given.version_epoch := version_epoch;
    RETURN @schema@.put_one(
        given, idempotency_key COLLATE "C", sequenced, ttl, key_mode, refresh_ttl, expected_offset,
        expected_epoch, with_previous, or_fail);
END $$;

-- Sets a key to a binary value.
CREATE OR REPLACE FUNCTION @schema@.put_bytes(
    channel text, key text, payload bytea, type text DEFAULT NULL, headers jsonb DEFAULT NULL,
    idempotency_key text DEFAULT NULL, sequenced boolean DEFAULT true, ttl interval DEFAULT NULL,
    key_mode text DEFAULT NULL, refresh_ttl boolean DEFAULT false, expected_offset bigint DEFAULT NULL,
    expected_epoch text DEFAULT NULL, version bigint DEFAULT NULL, version_epoch text DEFAULT NULL,
    score bigint DEFAULT NULL, with_previous boolean DEFAULT false, or_fail boolean DEFAULT false
) RETURNS @schema@.changed
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    given @schema@.keys;
BEGIN
    given.channel := channel;
    given.key := key;
    given.payload_bytes := payload;
    given.type := type;
    given.headers := headers;
    given.score := score;
    given.version := version;
    given.version_epoch := version_epoch;
    RETURN @schema@.put_one(
        given, idempotency_key COLLATE "C", sequenced, ttl, key_mode, refresh_ttl, expected_offset,
        expected_epoch, with_previous, or_fail);
END $$;

-- Removes a key. The removal gets an offset if the key is sequenced. That is not known until the
-- key is locked, and the channel must be locked before the key, so the channel is locked in either
-- case.
CREATE OR REPLACE FUNCTION @schema@.remove(
    channel text, key text, headers jsonb DEFAULT NULL, idempotency_key text DEFAULT NULL,
    expected_offset bigint DEFAULT NULL, expected_epoch text DEFAULT NULL, or_fail boolean DEFAULT false
) RETURNS @schema@.changed
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    planned @schema@.published;
    top     record;
    locked  record;
    stored  @schema@.keys;
    result  @schema@.changed;
BEGIN
    PERFORM @schema@.checked_size(channel, NULL, '', key, NULL, headers, idempotency_key, true);
    IF key IS NULL THEN
        PERFORM @schema@.refuse('key must not be null');
    ELSIF expected_epoch IS NOT NULL AND expected_offset IS NULL THEN
        PERFORM @schema@.refuse('expected_epoch needs expected_offset');
    END IF;
    top := @schema@.advance(channel COLLATE "C", 0);
    locked := @schema@.lock_entry(channel COLLATE "C", key);
    stored := locked.entry;
    planned := ROW(gen_random_uuid(), top.top_offset + 1, top.epoch, NULL);
    IF locked.present AND stored.channel_offset IS NULL THEN
        IF expected_offset IS NOT NULL THEN
            PERFORM @schema@.refuse('expected_offset needs a sequenced key');
        END IF;
        planned := ROW(planned.id, NULL, NULL, NULL);
    END IF;
    result := @schema@.judge(
        stored, planned, idempotency_key COLLATE "C",
        CASE WHEN NOT locked.present AND expected_offset IS NULL THEN 'key_not_found' END,
        expected_offset, expected_epoch, or_fail);
    IF result.suppressed IS NULL OR NOT locked.present THEN
        PERFORM @schema@.delete_entry(locked.place);
    END IF;
    IF result.suppressed IS NULL THEN
        top := @schema@.advance(stored.channel, (planned.channel_offset IS NOT NULL)::integer);
        PERFORM @schema@.append(planned, stored.channel, NULL, NULL, 0, stored.key, stored.type,
                                coalesce(stored.headers || headers, stored.headers, headers));
    END IF;
    RETURN result;
END $$;

-- Removes the keys that the two arrays name, and publishes their removals. The caller must have
-- locked the channels of those that are sequenced.
CREATE OR REPLACE FUNCTION @schema@.remove_entries(p_channels text[], p_keys text[]) RETURNS void
LANGUAGE plpgsql SET jit = off SET enable_seqscan = off SET enable_hashjoin = off SET enable_mergejoin = off AS $$
DECLARE
    ignored bigint := @schema@.see_new_partitions()::integer;
BEGIN
    WITH gone AS (
        DELETE FROM @schema@.keys k USING unnest(p_channels, p_keys) AS u (channel, key)
        WHERE k.channel = u.channel AND k.key = u.key
        RETURNING k.channel, k.key, k.type, k.headers, k.channel_offset IS NOT NULL AS sequenced
    ), tops AS (
        UPDATE @schema@.channels c SET top_offset = top_offset + used.count, used_at = now()
        FROM (SELECT channel, count(*) FROM gone WHERE sequenced GROUP BY channel) AS used
        WHERE c.channel = used.channel
        RETURNING c.channel, c.top_offset - used.count AS base, @schema@.epoch_of(c.epoch_seed) AS epoch
    ), numbered AS (
        -- Each channel's row from `tops` sorts first in its window, and so supplies the base offset
        -- and the epoch. Joining `gone` to `tops` instead would take quadratic time.
        SELECT channel, key, type, headers,
               first_value(base) OVER run + row_number() OVER run - 1 AS channel_offset,
               first_value(epoch) OVER run AS epoch
        FROM (SELECT channel, key, type, headers, sequenced, NULL::bigint AS base, NULL AS epoch FROM gone
              UNION ALL SELECT channel, NULL, NULL, NULL, true, base, epoch FROM tops) AS both_kinds
        WINDOW run AS (PARTITION BY channel, sequenced ORDER BY key NULLS FIRST)
        ORDER BY channel, sequenced, key NULLS FIRST
    ), written AS (
        INSERT INTO @schema@.stream (
            shard, seq, id, channel, channel_offset, epoch, key, type, headers, removed, size)
        SELECT @schema@.shard_of(channel), @schema@.next_seq(channel),
               gen_random_uuid(), channel, channel_offset, epoch, key, type, headers, true,
               @schema@.size_of(channel, 0, key, type, headers)
        FROM numbered WHERE key IS NOT NULL
        RETURNING shard
    )
    SELECT count(@schema@.ring(shard)) INTO ignored FROM (SELECT DISTINCT shard FROM written) AS shards;
END $$;

-- Removes all of a channel's keys, and gives the channel a new epoch, which it returns.
CREATE OR REPLACE FUNCTION @schema@.clear(channel text) RETURNS text
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    name  text COLLATE "C" := @schema@.checked_channel(channel);
    epoch text;
BEGIN
    PERFORM @schema@.advance(name, 0);
    PERFORM @schema@.remove_entries(array_agg(k.channel), array_agg(k.key))
    FROM @schema@.keys k WHERE k.channel = name;
    UPDATE @schema@.channels c SET epoch_seed = DEFAULT WHERE c.channel = name
    RETURNING @schema@.epoch_of(c.epoch_seed) INTO epoch;
    RETURN epoch;
END $$;
