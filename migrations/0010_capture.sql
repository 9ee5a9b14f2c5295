-- Captured tables: what a change of a row is published as, and the trigger that does it.
--
-- Nothing here may fail the application's statement, or lock anything. So the publications are
-- unsequenced, long names are shortened, and database.max_payload does not apply. A row's changes
-- are in order all the same, because each draws its seq under the lock on that row.

-- `spec` has the table's `schema` and `table`, its `columns` with their numbers, its `key` columns,
-- and either those to `exclude`, or `outbox` (roles and names) and `payload_type`. A trigger has its own copy,
-- since a REPEATABLE READ writer might not see this row.
CREATE TABLE @schema@.captures (
    name           text COLLATE "C" PRIMARY KEY,
    relation       regclass NOT NULL UNIQUE,
    via            text NOT NULL CHECK (via IN ('trigger', 'logical')),
    spec           jsonb NOT NULL,
    -- Changes were missed, and no backfill has finished since.
    gap            boolean NOT NULL DEFAULT false,
    -- While a backfill is unfinished: the key at which it ends, and the last that it has published.
    backfill_until text[],
    backfill_after text[],
    backfilled     bigint NOT NULL DEFAULT 0
);

-- Orders a truncation against the changes of rows, which travel on other channels.
CREATE SEQUENCE @schema@.capture_position CACHE 1;

CREATE TYPE @schema@.change AS (op text, before jsonb, after jsonb, source jsonb);

CREATE TYPE @schema@.captured AS (
    id uuid, channel text, key text, type text, headers jsonb, payload jsonb, payload_bytes bytea
);

CREATE FUNCTION @schema@.key_columns(relation oid)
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

-- A table as it is named in FROM: with its partitions, but not with tables that inherit from it.
CREATE FUNCTION @schema@.rows_of(relation oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, relnamespace::regnamespace, '.', quote_ident(relname))
    FROM pg_class WHERE oid = relation
$$;

-- to_jsonb for a value that it refuses. Escapes in json that jsonb does not take stay as text, and
-- failing that the whole value does.
CREATE FUNCTION @schema@.lenient_json(value anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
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

-- A row as JSON, which never fails. Two must fit in one jsonb, so above 100 MB the largest columns
-- are left out, and listed under the empty name, which no column can have.
CREATE FUNCTION @schema@.json_of(content anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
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

-- The row that now has the key of `like_row`, null if there is none, and JSON's null if that cannot
-- be told, as when the table has changed owner or has a policy that applies to us.
CREATE FUNCTION @schema@.current_row(relation oid, like_row jsonb) RETURNS jsonb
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

CREATE FUNCTION @schema@.shortened(name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN octet_length(name) <= 1024 THEN name
                ELSE left(name, 200) || '#' || encode(sha256(convert_to(name, 'UTF8')), 'hex') END
$$;

-- One column's value as text, or several as a JSON array. The catalog is read only after a rename.
CREATE FUNCTION @schema@.key_of(spec jsonb, relation oid, content jsonb) RETURNS text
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

-- The names in `content` that may be an excluded column's. One that the table did not have at first
-- passes only if its number shows that it was added since, or is another column renamed. A dump
-- and restore can renumber the columns, and then a number shows only the former.
CREATE FUNCTION @schema@.excluded(spec jsonb, relation oid, content jsonb) RETURNS text[]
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

CREATE FUNCTION @schema@.describe_outbox_row(spec jsonb, content jsonb, OUT message @schema@.captured)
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

-- The publications for one change: two if it changed the key.
CREATE FUNCTION @schema@.describe_change(spec jsonb, relation oid, change @schema@.change)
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

CREATE FUNCTION @schema@.append_changes(spec jsonb, relation oid, changes @schema@.change[], OUT rung bigint)
LANGUAGE plpgsql AS $$
BEGIN
    -- The nested loop yields the array's order, and seq is drawn in it.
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

CREATE FUNCTION @schema@.this_transaction() RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_build_object('txid', pg_current_xact_id()::text::bigint & 4294967295, 'time', clock_timestamp())
$$;

CREATE FUNCTION @schema@.capture_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
@row_text_settings@ AS $$
DECLARE
    spec     jsonb := TG_ARGV[0];
    relation oid := coalesce(pg_partition_root(TG_RELID), TG_RELID);
    change   @schema@.change := ROW(
        CASE TG_OP WHEN 'INSERT' THEN 'c' ELSE lower(left(TG_OP, 1)) END, NULL, NULL, @schema@.this_transaction());
    -- What this statement has published of this table: nothing, only deletes (d), or also rows (r).
    memo     text := 'pgcourier.published_' || relation::text;
    earlier  text := substr(current_setting(memo, true), length(statement_timestamp()::text) + 1);
    doubtful jsonb[] := '{}';
    said     jsonb;
    stored   jsonb;
    rung     bigint;
BEGIN
    IF TG_OP IN ('UPDATE', 'DELETE') THEN
        change.before := @schema@.json_of(OLD);
    END IF;
    IF TG_OP IN ('UPDATE', 'INSERT') THEN
        change.after := @schema@.json_of(NEW);
    END IF;
    rung := @schema@.append_changes(spec, relation, ARRAY[change]);

    -- Row triggers run when their statement is over. If a trigger or a function has changed the row
    -- again meanwhile, that was published before this, and the row as it stands must come last.
    IF TG_OP = 'TRUNCATE' OR spec ? 'outbox' THEN
        RETURN NULL;
    ELSIF starts_with(current_setting(memo, true), statement_timestamp()::text) THEN
        IF TG_OP <> 'DELETE' AND NEW.xmax::text <> '0' THEN
            doubtful := ARRAY[change.after];
        END IF;
        IF earlier = 'r' AND TG_OP <> 'INSERT'
            AND @schema@.key_of(spec, relation, change.before) IS DISTINCT FROM @schema@.key_of(spec, relation, change.after) THEN
            doubtful := doubtful || ARRAY[change.before];
        END IF;
    ELSE
        earlier := NULL;
    END IF;
    earlier := set_config(memo, statement_timestamp()::text || CASE WHEN TG_OP <> 'DELETE' OR earlier = 'r' THEN 'r' ELSE 'd' END, true);
    FOREACH said IN ARRAY doubtful LOOP
        stored := @schema@.current_row(relation, said);
        CONTINUE WHEN stored IN ('null', change.after) OR (stored IS NULL AND said IS DISTINCT FROM change.after);
        rung := @schema@.append_changes(spec, relation, ARRAY[ROW(
            CASE WHEN stored IS NULL THEN 'd' ELSE 'r' END, CASE WHEN stored IS NULL THEN said END,
            stored, change.source)::@schema@.change]);
    END LOOP;
    RETURN NULL;
END $$;
