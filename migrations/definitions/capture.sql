-- Captured tables: how a change of a row becomes a message, and the trigger that captures changes.
--
-- Nothing here may fail the application's statement or take a lock. That is why these messages are
-- unsequenced, long names are shortened, and database.max_payload does not apply. The changes of
-- one row are still in order, because each takes its seq while the application holds the lock on
-- that row.
--
-- `spec` is the capture's description, as in captures.spec; see ../README.md.

-- The columns of a table's primary key in order, each with its base type and its equality operator.
CREATE OR REPLACE FUNCTION @schema@.key_columns(relation oid)
RETURNS TABLE (place bigint, name text, type text, equals text) LANGUAGE sql STABLE AS $$
    SELECT k.place, a.attname::text,
           (SELECT format_type(coalesce(nullif(typbasetype, 0), oid), -1) FROM pg_type WHERE oid = a.atttypid),
           format('OPERATOR(%s.=)', c.opcnamespace::regnamespace)
    FROM pg_index i, unnest(i.indkey::smallint[], i.indclass::oid[]) WITH ORDINALITY AS k (number, class, place),
         pg_attribute a, pg_opclass c
    WHERE i.indrelid = relation AND i.indisprimary AND (a.attrelid, a.attnum) = (relation, k.number)
      AND c.oid = k.class
    ORDER BY k.place
$$;

-- A table's name for a FROM clause, which includes its partitions but not tables that inherit from
-- it.
CREATE OR REPLACE FUNCTION @schema@.rows_of(relation oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, relnamespace::regnamespace, '.', quote_ident(relname))
    FROM pg_class WHERE oid = relation
$$;

-- Like to_jsonb, but does not fail on bad data. A json value can hold escapes that jsonb rejects,
-- such as \u0000; these are kept as literal text. If that fails too, the whole value becomes a
-- string.
CREATE OR REPLACE FUNCTION @schema@.lenient_json(value anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(value);
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    BEGIN
        RETURN regexp_replace(to_json(value)::text,
            E'(?<!\\\\)((?:\\\\\\\\)*)\\\\u(0000|d[89a-f]..)', E'\\1\\\\\\\\u\\2', 'gi')::jsonb;
    EXCEPTION WHEN data_exception OR statement_too_complex THEN
        RETURN to_jsonb(value::text);
    END;
END $$;

-- A row as JSON; never fails. The old and the new row must fit in one jsonb value together, so
-- columns that would take a row above 100 MB are left out. Their names are listed under the key "",
-- which no column can have.
CREATE OR REPLACE FUNCTION @schema@.json_of(content anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    whole jsonb;
    name  text;
    value jsonb;
BEGIN
    whole := to_jsonb(content);
    IF pg_column_size(whole) > 100000000 THEN
        RAISE program_limit_exceeded;
    END IF;
    RETURN whole;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    whole := '{}';
    FOR name IN
        SELECT attname FROM pg_attribute JOIN pg_type t ON t.typrelid = attrelid
        WHERE t.oid = pg_typeof(content) AND attnum > 0 AND NOT attisdropped ORDER BY attlen < 0, attnum
    LOOP
        BEGIN
            EXECUTE format('SELECT @schema@.lenient_json($1.%I)', name) INTO value USING content;
            IF pg_column_size(whole) + pg_column_size(value) > 100000000 THEN
                RAISE program_limit_exceeded;
            END IF;
            whole := whole || jsonb_build_object(name, value);
        EXCEPTION WHEN program_limit_exceeded THEN
            whole := whole || jsonb_build_object('', coalesce(whole -> '', '[]') || to_jsonb(name));
        END;
    END LOOP;
    RETURN whole;
END $$;

-- Reads the row that now has the primary key of `like_row`. Returns SQL null if there is no such
-- row. Returns JSON null if the table cannot be read, for example because its owner has changed or
-- a row-level security policy applies.
CREATE OR REPLACE FUNCTION @schema@.current_row(relation oid, like_row jsonb) RETURNS jsonb
LANGUAGE plpgsql SET row_security = off AS $$
DECLARE
    query  text;
    stored jsonb;
BEGIN
    SELECT 'SELECT @schema@.json_of(t.*) FROM ' || @schema@.rows_of(relation) || ' t, jsonb_to_record($1) AS k ('
        || string_agg(format('%I %s', name, type), ', ') || ') WHERE '
        || string_agg(format('t.%1$I::%3$s %2$s k.%1$I', name, equals, type), ' AND ')
    INTO query FROM @schema@.key_columns(relation);
    IF query IS NULL THEN
        RETURN 'null';
    END IF;
    EXECUTE query INTO stored USING like_row;
    RETURN stored;
EXCEPTION WHEN data_exception OR syntax_error_or_access_rule_violation THEN
    RETURN 'null';
END $$;

-- Fits a name into 1024 bytes. A longer one is cut, and gets a hash so that it stays unique.
CREATE OR REPLACE FUNCTION @schema@.shortened(name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN octet_length(name) <= 1024 THEN name
                ELSE left(name, 200) || '#' || encode(sha256(convert_to(name, 'UTF8')), 'hex') END
$$;

-- A row's primary key as text: the value of one column, or a JSON array of several. The key's
-- column names come from `spec`, and from the catalog only after a column has been renamed.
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
        SELECT jsonb_agg(content -> name ORDER BY place) INTO parts FROM @schema@.key_columns(relation);
    END IF;
    RETURN coalesce(CASE WHEN jsonb_array_length(parts) = 1 THEN parts ->> 0 ELSE parts::text END, '');
END $$;

-- The column names to leave out of `content`: those that are excluded, and any that might be an
-- excluded column under a new name.
--
-- A name that the table did not have when the capture was added is published only if its column
-- number proves it harmless: the column was added later, or is a renamed column that was not
-- excluded. A dump and restore can renumber the columns. After that, only the first of those can be
-- proved.
CREATE OR REPLACE FUNCTION @schema@.excluded(spec jsonb, relation oid, content jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first jsonb := spec -> 'columns';
    names text[] := ARRAY(SELECT jsonb_array_elements_text(spec -> 'exclude'));
    last  smallint := spec -> 'last_column';
BEGIN
    RETURN names || ARRAY(
        SELECT name FROM jsonb_object_keys(content) AS name
        WHERE names <> '{}' AND name <> '' AND NOT first ? name AND NOT EXISTS (
            SELECT FROM pg_attribute a WHERE attrelid = relation AND attname = name AND (attnum > last OR (
                attnum NOT IN (SELECT (first -> hidden)::smallint FROM unnest(names) AS hidden)
                AND last <= (SELECT relnatts FROM pg_class WHERE oid = relation) AND NOT EXISTS (
                    SELECT FROM pg_attribute WHERE attrelid = relation AND attnum < (first -> attname::text)::smallint)))));
END $$;

-- The message for one row of an outbox table.
CREATE OR REPLACE FUNCTION @schema@.describe_outbox_row(spec jsonb, content jsonb, OUT message @schema@.captured)
LANGUAGE plpgsql AS $$
DECLARE
    roles   jsonb := spec -> 'outbox';
    id      text := content ->> (roles ->> 'id');
    key     text := content ->> (roles ->> 'aggregateid');
    payload jsonb := content -> (roles ->> 'payload');
BEGIN
    message.id := gen_random_uuid();
    IF NOT content ?& array_remove(ARRAY[
        roles ->> 'id', roles ->> 'aggregatetype', roles ->> 'aggregateid', roles ->> 'type', roles ->> 'payload'
    ], NULL) THEN
        RAISE WARNING 'pgcourier: a column of outbox % is gone, so its rows are published whole', spec ->> 'name';
        message := ROW(message.id, spec ->> 'name' || ':', NULL, 'unmapped', NULL, content, NULL);
        RETURN;
    END IF;
    message := ROW(
        CASE WHEN id IS NULL THEN message.id
             WHEN id ~* '^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$' THEN id::uuid
             ELSE encode(substr(sha256(convert_to(spec ->> 'name' || ':' || id, 'UTF8')), 1, 16), 'hex')::uuid END,
        @schema@.shortened(concat(content ->> (roles ->> 'aggregatetype'), ':', key)),
        @schema@.shortened(nullif(key, '')), @schema@.shortened(nullif(content ->> (roles ->> 'type'), '')),
        jsonb_strip_nulls(jsonb_build_object('id', id)), payload, NULL);
    IF jsonb_typeof(payload) = 'string' AND spec ->> 'payload_type' = 'bytes' THEN
        message.payload := NULL;
        message.payload_bytes := (payload #>> '{}')::bytea;
    ELSIF jsonb_typeof(payload) = 'string' AND spec ->> 'payload_type' = 'text' THEN
        BEGIN
            message.payload := (payload #>> '{}')::jsonb;
        EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
            message.payload := NULL;
            message.payload_bytes := convert_to(payload #>> '{}', 'UTF8');
            message.headers := message.headers || '{"content-type": "text/plain; charset=utf-8"}';
        END;
    END IF;
END $$;

-- The messages for one change. An update of the primary key gives two: a delete and an insert.
CREATE OR REPLACE FUNCTION @schema@.describe_change(spec jsonb, relation oid, change @schema@.change)
RETURNS SETOF @schema@.captured LANGUAGE plpgsql ROWS 1 AS $$
DECLARE
    key    text;
    hidden text[] := '{}';
BEGIN
    IF spec ? 'outbox' THEN
        RETURN NEXT @schema@.describe_outbox_row(spec, change.after);
        RETURN;
    END IF;
    key := @schema@.key_of(spec, relation, coalesce(change.after, change.before));
    IF change.op = 'u' AND @schema@.key_of(spec, relation, change.before) <> key THEN
        RETURN QUERY SELECT * FROM @schema@.describe_change(spec, relation, ROW('d', change.before, NULL, change.source));
        change := ROW('c', NULL, change.after, change.source);
    END IF;
    IF spec ? 'exclude' THEN
        hidden := @schema@.excluded(spec, relation, coalesce(change.after, change.before));
        IF cardinality(hidden) > jsonb_array_length(spec -> 'exclude') THEN
            change.source := change.source || jsonb_build_object('withheld', hidden[jsonb_array_length(spec -> 'exclude') + 1:]);
        END IF;
    END IF;
    IF change.after ? '' OR change.before ? '' THEN
        change.source := change.source || jsonb_build_object('too_large', coalesce(change.after -> '', change.before -> ''));
        hidden := hidden || ''::text;
    END IF;
    RETURN NEXT ROW(
        gen_random_uuid(), @schema@.shortened(concat(spec ->> 'name', ':', key)), @schema@.shortened(nullif(key, '')),
        CASE change.op WHEN 'c' THEN 'insert' WHEN 'u' THEN 'update' WHEN 'd' THEN 'delete'
                       WHEN 't' THEN 'truncate' ELSE 'read' END,
        NULL,
        jsonb_build_object(
            'op', change.op, 'before', change.before - hidden, 'after', change.after - hidden,
            'source', change.source || jsonb_build_object(
                'schema', spec -> 'schema', 'table', spec -> 'table', 'position', nextval('@schema@.capture_position'))),
        NULL)::@schema@.captured;
END $$;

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
               id, channel, key, type, headers, payload, payload_bytes,
               @schema@.size_of(channel, coalesce(octet_length(payload::text), octet_length(payload_bytes)), key, type, headers)
        FROM unnest(changes) AS change, @schema@.describe_change(spec, relation, change)
        RETURNING shard
    )
    SELECT count(@schema@.ring(shard)) INTO rung FROM (SELECT DISTINCT shard FROM written) AS shards;
END $$;

-- The `source` of a change that this transaction makes.
CREATE OR REPLACE FUNCTION @schema@.this_transaction() RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_build_object('txid', pg_current_xact_id()::text::bigint & 4294967295, 'time', clock_timestamp())
$$;

-- The trigger on captured tables. Its argument is a copy of the capture's spec, because a
-- REPEATABLE READ writer whose snapshot is older than the capture could not see the row in
-- `captures`.
CREATE OR REPLACE FUNCTION @schema@.capture_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
@row_text_settings@ AS $$
DECLARE
    spec       jsonb := TG_ARGV[0];
    relation   oid := coalesce(pg_partition_root(TG_RELID), TG_RELID);
    change     @schema@.change := ROW(
        CASE TG_OP WHEN 'INSERT' THEN 'c' ELSE lower(left(TG_OP, 1)) END, NULL, NULL, @schema@.this_transaction());
    -- A setting that remembers what this statement has published for this table so far: nothing, only
    -- deletes (d), or also rows (r).
    setting    text := 'pgcourier.published_' || relation::text;
    earlier    text := substr(current_setting(setting, true), length(statement_timestamp()::text) + 1);
    to_recheck jsonb[] := '{}';
    published  jsonb;
    stored     jsonb;
    ignored    bigint;
BEGIN
    IF TG_OP IN ('UPDATE', 'DELETE') THEN
        change.before := @schema@.json_of(OLD);
    END IF;
    IF TG_OP IN ('UPDATE', 'INSERT') THEN
        change.after := @schema@.json_of(NEW);
    END IF;
    ignored := @schema@.append_changes(spec, relation, ARRAY[change]);

    -- AFTER triggers run when their statement is over. Say a statement sets a row to A, and a trigger
    -- or function that it calls then sets the row to B. The inner statement ends first, so B is
    -- published before A, and consumers would be left with A. So if that may have happened, read the
    -- row again and publish it as it is now.
    IF TG_OP = 'TRUNCATE' OR spec ? 'outbox' THEN
        RETURN NULL;
    ELSIF starts_with(current_setting(setting, true), statement_timestamp()::text) THEN
        IF TG_OP <> 'DELETE' AND NEW.xmax::text <> '0' THEN
            to_recheck := ARRAY[change.after];
        END IF;
        IF earlier = 'r' AND TG_OP <> 'INSERT'
            AND @schema@.key_of(spec, relation, change.before) IS DISTINCT FROM @schema@.key_of(spec, relation, change.after) THEN
            to_recheck := to_recheck || ARRAY[change.before];
        END IF;
    ELSE
        earlier := NULL;
    END IF;
    earlier := set_config(setting, statement_timestamp()::text || CASE WHEN TG_OP <> 'DELETE' OR earlier = 'r' THEN 'r' ELSE 'd' END, true);
    FOREACH published IN ARRAY to_recheck LOOP
        stored := @schema@.current_row(relation, published);
        CONTINUE WHEN stored IN ('null', change.after) OR (stored IS NULL AND published IS DISTINCT FROM change.after);
        ignored := @schema@.append_changes(spec, relation, ARRAY[ROW(
            CASE WHEN stored IS NULL THEN 'd' ELSE 'r' END, CASE WHEN stored IS NULL THEN published END,
            stored, change.source)::@schema@.change]);
    END LOOP;
    RETURN NULL;
END $$;
