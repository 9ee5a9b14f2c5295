-- Captured tables: how a change of a row becomes a message.
--
-- Nothing here may fail the application's statement or take a lock. That is why these messages are
-- unsequenced, long names are shortened, and database.max_payload does not apply. The changes of
-- one row are still in order, because each takes its seq while the application holds the lock on
-- that row.
--
-- These functions handle every row, but slowly. Ordinary rows take one of two faster ways that must
-- give the same messages: a trigger written for the table (capture_trigger.sql), or the relay
-- (src/capture/message.rs).

-- Fits a name into 1024 bytes. A longer one is cut, and gets a hash so that it stays unique.
CREATE OR REPLACE FUNCTION @schema@.shortened(name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN octet_length(name) <= 1024 THEN name
                ELSE left(name, 200) || '#' || encode(sha256(convert_to(name, 'UTF8')), 'hex') END
$$;

-- A row's key as text: the value of one column, a JSON array of several, or '' if the capture has no
-- key. The column names come from `spec`, and from the catalog only after a column has been renamed.
CREATE OR REPLACE FUNCTION @schema@.key_of(spec jsonb, relation oid, content jsonb) RETURNS text
LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    names jsonb := spec -> 'key';
    parts jsonb := '[]';
BEGIN
    FOR place IN 0 .. jsonb_array_length(names) - 1 LOOP
        parts := parts || jsonb_build_array(content -> (names ->> place));
    END LOOP;
    IF parts @> '[null]' THEN
        SELECT jsonb_agg(content -> name ORDER BY place) INTO parts FROM @schema@.key_columns(spec, relation);
    END IF;
    RETURN coalesce(CASE WHEN jsonb_array_length(parts) <= 1 THEN parts ->> 0 ELSE parts::text END, '');
END $$;

-- How an outbox's payload is sent, by its column's type. Null is as to_jsonb encodes it.
CREATE OR REPLACE FUNCTION @schema@.payload_type(type oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN typname = 'json' THEN 'json text' WHEN typname = 'bytea' THEN 'bytes'
                WHEN typname = 'oid' THEN 'large object' WHEN typcategory = 'S' THEN 'text' END
    FROM pg_type WHERE oid = (SELECT @schema@.base_type(type))
$$;

-- Sets the payload of an outbox's message to the text with these UTF-8 bytes.
--
-- JSON is stored twice: its exact bytes are delivered, and `payload` has it as jsonb, for queries and
-- for the first release's relay. Anything else is sent as bytes.
CREATE OR REPLACE FUNCTION @schema@.with_exact_payload(INOUT message @schema@.captured, bytes bytea, is_json boolean)
LANGUAGE plpgsql AS $$
BEGIN
    message.payload_bytes := bytes;
    message.payload := convert_from(bytes, 'UTF8')::jsonb;
    IF @schema@.printed_size(message.payload) > @schema@.max_row_size() THEN
        RAISE program_limit_exceeded;
    END IF;
EXCEPTION WHEN data_exception OR program_limit_exceeded OR feature_not_supported OR out_of_memory THEN
    message.payload := CASE WHEN is_json THEN 'null'::jsonb END;
END $$;

-- The message for one row of an outbox table. If the payload's column is `json`, `content` has its
-- text as a string.
CREATE OR REPLACE FUNCTION @schema@.describe_outbox_row(spec jsonb, content jsonb, OUT message @schema@.captured)
LANGUAGE plpgsql AS $$
DECLARE
    roles    jsonb := spec -> 'outbox';
    id       text := content ->> (roles ->> 'id');
    key      text := content ->> (roles ->> 'aggregateid');
    name     text := roles ->> 'payload';
    kind     text := CASE WHEN jsonb_typeof(content -> name) = 'string' THEN spec ->> 'payload_type' END;
    left_out text := CASE WHEN content #> '{"",too_large}' ? name THEN 'too_large'
                          WHEN content #> '{"",unreadable}' ? name THEN 'unreadable' END;
    bytes    bytea;
BEGIN
    message.id := gen_random_uuid();
    IF NOT content ?& array_remove(ARRAY[
        roles ->> 'id', roles ->> 'aggregatetype', roles ->> 'aggregateid', roles ->> 'type', CASE WHEN left_out IS NULL THEN name END
    ], NULL) THEN
        RAISE WARNING 'pgcourier: a column of outbox % is gone, so its rows are published whole', spec ->> 'name';
        message := ROW(message.id, spec ->> 'name' || ':', NULL, 'unmapped', NULL,
                       CASE WHEN (content -> '') - 'exact' = '{}' THEN content - '' ELSE content #- '{"",exact}' END, NULL);
        RETURN;
    END IF;
    message := ROW(
        CASE WHEN id IS NULL THEN message.id
             WHEN id ~* '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' THEN id::uuid
             ELSE encode(substr(sha256(convert_to(spec ->> 'name' || ':' || id, 'UTF8')), 1, 16), 'hex')::uuid END,
        @schema@.shortened(concat(content ->> (roles ->> 'aggregatetype'), ':', key)),
        @schema@.shortened(nullif(key, '')), @schema@.shortened(nullif(content ->> (roles ->> 'type'), '')),
        jsonb_strip_nulls(jsonb_build_object('id', id)), coalesce(content -> name, 'null'), NULL);
    IF spec ? 'headers' THEN
        message.headers := message.headers || (
            SELECT jsonb_strip_nulls(jsonb_object_agg(h.key, content ->> h.value)) FROM jsonb_each_text(spec -> 'headers') AS h);
    END IF;
    IF coalesce(key, '') = '' OR content -> name = 'null' THEN
        message.headers := message.headers || coalesce(@schema@.notes_header(jsonb_build_object(
            'null_key', key IS NULL OR NULL, 'empty_key', key = '' OR NULL,
            'null_payload', (content -> name = 'null' AND content #>> ARRAY['', 'exact', name] IS NULL) OR NULL)), '{}');
    END IF;
    IF kind = 'bytes' OR content #> '{"",as_hex}' ? name THEN
        message.payload := NULL;
        message.payload_bytes := (content ->> name)::bytea;
    ELSIF kind IN ('text', 'json text') THEN
        message := @schema@.with_exact_payload(message, convert_to(content ->> name, 'UTF8'), kind = 'json text');
        IF message.payload IS NULL THEN
            message.headers := message.headers || '{"content-type": "text/plain; charset=utf-8"}';
        END IF;
    ELSIF kind = 'large object' THEN
        BEGIN
            bytes := lo_get((content ->> name)::oid, 0, @schema@.max_row_size() + 1);
            left_out := CASE WHEN octet_length(bytes) > @schema@.max_row_size() THEN 'too_large' END;
        EXCEPTION WHEN undefined_object OR insufficient_privilege THEN
            left_out := 'unreadable';
        END;
        IF left_out IS NULL THEN
            message := @schema@.with_exact_payload(message, bytes, false);
        ELSE
            message.payload := 'null';
            message.headers := message.headers || jsonb_build_object('large-object', content ->> name);
        END IF;
    END IF;
    IF left_out IS NOT NULL THEN
        RAISE WARNING 'pgcourier: a payload of outbox % is left out of its message (%)', spec ->> 'name', left_out;
        message.headers := message.headers || jsonb_build_object('payload-left-out', left_out);
    END IF;
END $$;

-- The message for a change that keeps the row's key, or for one half of a change that does not.
--
-- It takes the next source.position, unless change.source has `positions`, a list of those to use.
CREATE OR REPLACE FUNCTION @schema@.change_message(spec jsonb, key text, change @schema@.change) RETURNS @schema@.captured
LANGUAGE plpgsql AS $$
DECLARE
    notes jsonb;
BEGIN
    IF change.after ? '' OR change.before ? '' THEN
        notes := @schema@.notes_header(jsonb_build_object('before', @schema@.exact_texts(change.before), 'after', @schema@.exact_texts(change.after)));
        change.source := change.source || coalesce((
            SELECT jsonb_object_agg(mark, names) FROM (
                SELECT mark, jsonb_agg(DISTINCT name) AS names
                FROM unnest(ARRAY[change.before -> '', change.after -> '', jsonb_build_object('withheld', coalesce(change.source -> 'withheld', '[]'))]) AS marks,
                     -- A row that the first release has backfilled through the WAL has a list of those too large.
                     jsonb_each(CASE WHEN jsonb_typeof(marks) = 'array' THEN jsonb_build_object('too_large', marks) ELSE marks - 'exact' END)
                         AS m (mark, names),
                     jsonb_array_elements_text(names) AS name
                WHERE mark = 'withheld' OR (spec -> 'hidden' ? name) IS NOT true GROUP BY mark) AS merged), '{}');
    END IF;
    RETURN ROW(
        gen_random_uuid(), @schema@.shortened(concat(spec ->> 'name', ':', key)), @schema@.shortened(nullif(key, '')),
        CASE change.op WHEN 'c' THEN 'insert' WHEN 'u' THEN 'update' WHEN 'd' THEN 'delete'
                       WHEN 't' THEN 'truncate' ELSE 'read' END,
        notes,
        jsonb_build_object(
            'op', change.op, 'before', change.before - '', 'after', change.after - '',
            'source', (change.source - 'positions') || jsonb_build_object(
                'schema', spec -> 'schema', 'table', spec -> 'table',
                'position', coalesce((change.source #> '{positions,0}')::bigint, nextval('@schema@.capture_position')))),
        NULL)::@schema@.captured;
END $$;

-- The messages for one change. An update of the key gives two: a delete and an insert.
--
-- If `spec` has `hidden`, those columns are all that is left out, and its `mask` is taken as it is.
CREATE OR REPLACE FUNCTION @schema@.describe_change(spec jsonb, relation oid, change @schema@.change)
RETURNS SETOF @schema@.captured LANGUAGE plpgsql ROWS 1 AS $$
DECLARE
    content  jsonb := coalesce(change.after, change.before);
    withheld text[];
    key      text;
    old_key  text;
BEGIN
    IF spec ? 'outbox' THEN
        RETURN NEXT @schema@.describe_outbox_row(spec, change.after);
        RETURN;
    END IF;
    IF spec ?| '{exclude,include,mask}' AND NOT spec ? 'hidden' THEN
        withheld := nullif(@schema@.withheld_columns(spec, relation, content), '{}');
        change.source := change.source || jsonb_strip_nulls(jsonb_build_object('withheld', withheld));
        spec := spec || jsonb_build_object('hidden', @schema@.excluded(spec, relation, content), 'mask', @schema@.masks_of(spec, relation));
    END IF;
    IF spec -> 'mask' <> '{}' THEN
        change.before := @schema@.masked(change.before, spec -> 'mask', (spec -> 'mask_key')::integer);
        change.after := @schema@.masked(change.after, spec -> 'mask', (spec -> 'mask_key')::integer);
    END IF;
    key := @schema@.key_of(spec, relation, coalesce(change.after, change.before));
    old_key := CASE change.op WHEN 'u' THEN @schema@.key_of(spec, relation, change.before) END;
    change.before := change.before - @schema@.names_in(spec -> 'hidden');
    change.after := change.after - @schema@.names_in(spec -> 'hidden');
    IF old_key <> key THEN
        RETURN NEXT @schema@.change_message(spec, old_key, ROW('d', change.before, NULL, change.source || jsonb_build_object('new_key', key)));
        change := ROW('c', NULL, change.after, (change.source #- '{positions,0}') || jsonb_build_object('old_key', old_key));
    END IF;
    RETURN NEXT @schema@.change_message(spec, key, change);
END $$;

-- A message's value for stream.size.
CREATE OR REPLACE FUNCTION @schema@.size_of_captured(m @schema@.captured) RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT @schema@.size_of(m.channel, coalesce(octet_length(m.payload::text), 0) + coalesce(octet_length(m.payload_bytes), 0),
                            m.key, m.type, m.headers)
$$;

-- Inserts the messages for `changes` into the stream, in order. The result means nothing.
CREATE OR REPLACE FUNCTION @schema@.append_changes(spec jsonb, relation oid, changes @schema@.change[], OUT rung bigint)
LANGUAGE plpgsql AS $$
BEGIN
    rung := @schema@.see_new_partitions()::integer;
    -- The nested loop returns the changes in the array's order, so they take their seq in that order.
    WITH written AS (
        INSERT INTO @schema@.stream (
            shard, seq, id, channel, key, type, headers, payload, payload_bytes, size)
        SELECT @schema@.shard_of(channel), @schema@.next_seq(channel),
               id, channel, key, type, headers, payload, payload_bytes, @schema@.size_of_captured(m)
        FROM unnest(changes) AS change, @schema@.describe_change(spec, relation, change) AS m
        RETURNING shard
    )
    SELECT count(@schema@.ring(shard)) INTO rung FROM (SELECT DISTINCT shard FROM written) AS shards;
END $$;

-- The `source` of a change that this transaction makes.
CREATE OR REPLACE FUNCTION @schema@.this_transaction() RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_build_object('txid', pg_current_xact_id()::text::bigint & 4294967295, 'time', clock_timestamp())
$$;

-- A table's row as the change that describe_change takes, with the spec to go with it.
CREATE OR REPLACE FUNCTION @schema@.read_row(INOUT spec jsonb, relation oid, source_row anyelement, OUT content jsonb)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    name text := spec #>> '{outbox,payload}';
BEGIN
    content := @schema@.noted_json_of(source_row);
    IF name IS NULL THEN
        RETURN;
    END IF;
    spec := spec || jsonb_build_object('payload_type', (
        SELECT @schema@.payload_type(atttypid) FROM pg_attribute WHERE attrelid = relation AND attname = name));
    IF spec ->> 'payload_type' = 'json text' THEN
        EXECUTE format('SELECT content FROM @schema@.with_column($1, 0, $2, ($3).%I::text)', name)
        INTO content USING content - name - '', name, source_row;
    END IF;
END $$;
