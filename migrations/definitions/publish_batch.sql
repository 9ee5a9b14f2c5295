-- Publishing many messages in one call. The rules at the top of publish.sql hold here too.

-- Why a JSON value is not an object of publish's arguments, or null if it is one.
CREATE OR REPLACE FUNCTION @schema@.problem_with_item(item jsonb) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN jsonb_typeof(item) <> 'object' THEN 'not an object'
        -- Most items have nothing more to check.
        WHEN jsonb_typeof(item -> 'channel') = 'string' AND item - '{channel,payload}'::text[] = '{}' THEN NULL
        WHEN item - '{channel,payload,key,type,headers,id,idempotency_key,sequenced}'::text[] <> '{}'
            THEN 'unknown argument ' || left(jsonb_path_query_first(
                item - '{channel,payload,key,type,headers,id,idempotency_key,sequenced}'::text[],
                '$.keyvalue().key')::text, 64)
        WHEN jsonb_typeof(item -> 'channel') <> 'string' THEN 'channel must be a string'
        WHEN jsonb_typeof(item -> 'key') NOT IN ('string', 'number', 'null')
            THEN 'key must be a string'
        WHEN jsonb_typeof(item -> 'type') NOT IN ('string', 'null') THEN 'type must be a string'
        WHEN jsonb_typeof(item -> 'idempotency_key') NOT IN ('string', 'number', 'null')
            THEN 'idempotency_key must be a string'
        WHEN jsonb_typeof(item -> 'sequenced') NOT IN ('boolean', 'null')
            THEN 'sequenced must be true or false'
        WHEN item ->> 'id' !~* '^[0-9a-f]{8}(-?[0-9a-f]{4}){4}[0-9a-f]{8}$' THEN 'id must be a UUID'
    END
$$;

-- Checks a batch and converts it to rows. An error names the first bad item by its index.
CREATE OR REPLACE FUNCTION @schema@.batch_items(publications jsonb) RETURNS @schema@.batch_item[]
LANGUAGE plpgsql AS $$
DECLARE
    items   @schema@.batch_item[];
    problem text;
BEGIN
    IF jsonb_typeof(publications) IS DISTINCT FROM 'array' THEN
        PERFORM @schema@.refuse('publications must be an array');
    ELSIF jsonb_array_length(publications) > 100000 THEN
        PERFORM @schema@.refuse('publications must hold at most 100000 items');
    ELSIF NOT @schema@.is_unicode() THEN
        PERFORM @schema@.require_unicode('publications', publications::text);
    END IF;
    SELECT format('publications[%s]: %s', place - 1, @schema@.problem_with_item(item)) INTO problem
    FROM jsonb_array_elements(publications) WITH ORDINALITY AS e (item, place)
    WHERE @schema@.problem_with_item(item) IS NOT NULL LIMIT 1;
    IF problem IS NULL THEN
        items := ARRAY(
            SELECT ROW(
                place, item ->> 'channel', item -> 'payload', octet_length((item -> 'payload')::text),
                item ->> 'key', item ->> 'type', nullif(item -> 'headers', 'null'),
                coalesce((item ->> 'id')::uuid, gen_random_uuid()), item ->> 'idempotency_key',
                coalesce((item ->> 'sequenced')::boolean, true))::@schema@.batch_item
            FROM jsonb_array_elements(publications) WITH ORDINALITY AS e (item, place));
        SELECT format('publications[%s]: %s', place - 1, found_problem) INTO problem
        FROM unnest(items), LATERAL (SELECT @schema@.problem_with(
            channel, payload_size, key, type, headers, idempotency_key, sequenced)) AS checked (found_problem)
        WHERE found_problem IS NOT NULL LIMIT 1;
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM @schema@.refuse(problem);
    END IF;
    RETURN items;
END $$;

-- Publishes a JSON array of messages, and returns one result for each, in the same order.
--
-- Channels are locked in sorted order, so two batches cannot deadlock on them. Each channel's row
-- is written once, however many items it has, and once more if some were duplicates: every update of
-- a row within one transaction leaves a version behind, and makes the next update slower.
CREATE OR REPLACE FUNCTION @schema@.publish_batch(publications jsonb) RETURNS SETOF @schema@.published
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
DECLARE
    items      @schema@.batch_item[] := @schema@.batch_items(publications);
    results    @schema@.published[];
    result     @schema@.published;
    item       record;
    has_keys   boolean;
    -- The channel that the loop has come to, and how many of its sequenced items were duplicates so far.
    current    text COLLATE "C";
    duplicates bigint;
    -- The channel of each sequenced duplicate.
    unused     text[] := '{}';
BEGIN
    -- Each sequenced item gets an offset, as if none were a duplicate. A channel's row is sorted after its
    -- items in place of a join, whose plan would depend on guesses about their number.
    WITH given AS (
        SELECT place, channel, id, sequenced, idempotency_key IS NOT NULL AS has_key FROM unnest(items)
    ), locked AS (
        INSERT INTO @schema@.channels AS c (channel, top_offset)
        SELECT channel, count(*) FROM given WHERE sequenced GROUP BY channel ORDER BY channel
        ON CONFLICT (channel) DO UPDATE SET top_offset = c.top_offset + excluded.top_offset, used_at = now()
        RETURNING channel, top_offset, @schema@.epoch_on(@schema@.primary_timeline(), epoch_seed) AS epoch
    ), numbered AS (
        SELECT place, id, has_key, first_value(top_offset) OVER latest_first + 2 - row_number() OVER latest_first AS channel_offset,
               first_value(epoch) OVER latest_first AS epoch
        FROM (SELECT place, channel, id, sequenced, has_key, NULL::bigint AS top_offset, NULL AS epoch FROM given
              UNION ALL SELECT NULL, channel, NULL, true, false, top_offset, epoch FROM locked) AS mixed
        WINDOW latest_first AS (PARTITION BY channel, sequenced ORDER BY place DESC NULLS FIRST ROWS UNBOUNDED PRECEDING)
    )
    SELECT array_agg(ROW(id, channel_offset, epoch, NULL)::@schema@.published ORDER BY place), bool_or(has_key)
    INTO results, has_keys FROM numbered WHERE place IS NOT NULL;

    IF has_keys THEN
        FOR item IN
            SELECT place, channel, idempotency_key, sequenced
            FROM (SELECT place, channel, idempotency_key, sequenced,
                         bool_or(sequenced) OVER (PARTITION BY channel, idempotency_key ORDER BY place) AS is_in_sequence
                  FROM unnest(items)) AS marked
            -- Unsequenced items lock no channel, so their idempotency keys are locked in sorted order too.
            -- Otherwise two batches could deadlock on them. One that repeats the key of a sequenced item stays
            -- behind that item, because the first use of a key is the one that is published.
            ORDER BY channel, CASE WHEN NOT is_in_sequence THEN idempotency_key END, place
        LOOP
            IF item.channel IS DISTINCT FROM current THEN
                current := item.channel;
                duplicates := 0;
            END IF;
            result := results[item.place];
            result.channel_offset := result.channel_offset - duplicates;
            IF item.idempotency_key IS NOT NULL THEN
                result := @schema@.claim_key(item.channel, item.idempotency_key, result);
            END IF;
            IF item.sequenced AND result.suppressed IS NOT NULL THEN
                duplicates := duplicates + 1;
                unused := unused || item.channel;
            END IF;
            results[item.place] := result;
        END LOOP;
        PERFORM @schema@.advance(channel, -count(*)) FROM unnest(unused) AS channel GROUP BY channel;
    END IF;

    PERFORM @schema@.see_new_partitions();
    -- unnest returns the items in the array's order, so they take their seq in that order.
    WITH written AS (
        INSERT INTO @schema@.stream (
            shard, seq, id, channel, channel_offset, epoch, key, type, headers, payload, size)
        SELECT @schema@.shard_of(channel), @schema@.next_seq(channel),
               id, channel, channel_offset, epoch, key, type, headers, payload,
               @schema@.size_of(channel, payload_size, key, type, headers)
        FROM unnest(items, results) AS u (
            place, channel, payload, payload_size, key, type, headers, asked_id, idempotency_key,
            sequenced, id, channel_offset, epoch, suppressed)
        WHERE suppressed IS NULL
        RETURNING shard
    )
    SELECT count(@schema@.ring(shard)) INTO item FROM (SELECT DISTINCT shard FROM written) AS shards;

    RETURN QUERY SELECT * FROM unnest(results);
END $$;
