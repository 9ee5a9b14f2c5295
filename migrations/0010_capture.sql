-- Captured tables: what a change of a row is published as, and the trigger that does it.
--
-- Nothing here may fail the application's statement, or lock anything. So the publications are
-- unsequenced, long names are shortened, and database.max_payload does not apply. A row's changes
-- are in order all the same, because each draws its seq under the lock on that row.

-- `spec` has the table's `schema` and `table`, its `key` columns, and either `exclude` (names and
-- attribute numbers) or `outbox` (roles and names) and `payload_type`. A trigger has its own copy,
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
    SELECT k.place, a.attname::text, format_type(a.atttypid, -1),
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

-- to_jsonb, except that a json column may hold escapes that jsonb refuses. Those stay as text.
CREATE FUNCTION @schema@.json_of(value anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(value);
EXCEPTION WHEN data_exception THEN
    RETURN regexp_replace(to_json(value)::text,
        E'(?<!\\\\)((?:\\\\\\\\)*)\\\\u(0000|d[89a-f]..)', E'\\1\\\\\\\\u\\2', 'gi')::jsonb;
END $$;

-- The row that now has the key of `like_row`, or null.
CREATE FUNCTION @schema@.current_row(relation oid, like_row jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    query  text;
    stored jsonb;
BEGIN
    SELECT 'SELECT @schema@.json_of(t.*) FROM ' || @schema@.rows_of(relation) || ' t, jsonb_to_record($1) AS k ('
        || string_agg(format('%I %s', name, type), ', ') || ') WHERE '
        || string_agg(format('t.%1$I %2$s k.%1$I', name, equals), ' AND ')
    INTO query FROM @schema@.key_columns(relation);
    IF query IS NOT NULL THEN
        EXECUTE query INTO stored USING like_row;
    END IF;
    RETURN stored;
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

-- The columns to leave out of `content`, also under the names that they have been given since.
CREATE FUNCTION @schema@.excluded(spec jsonb, relation oid, content jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT CASE WHEN content ? key THEN key ELSE coalesce((
            SELECT attname::text FROM pg_attribute WHERE attrelid = relation AND attnum = value::smallint), key) END
        FROM jsonb_each_text(spec -> 'exclude'));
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
            shard, seq, id, channel, key, type, headers, payload, payload_bytes, created_at, size, async_commit)
        SELECT @schema@.shard_of(channel), nextval(@schema@.sequence_of(@schema@.shard_of(channel))),
               id, channel, key, type, headers, payload, payload_bytes, @schema@.stream_time(),
               @schema@.size_of(channel, coalesce(octet_length(payload::text), octet_length(payload_bytes)), key, type, headers),
               current_setting('synchronous_commit') = 'off'
        FROM unnest(changes) AS change, @schema@.describe_change(spec, relation, change)
        RETURNING shard
    )
    SELECT count(@schema@.ring(shard)) INTO rung FROM (SELECT DISTINCT shard FROM written) AS shards;
END $$;

CREATE FUNCTION @schema@.this_transaction() RETURNS jsonb LANGUAGE sql AS $$
    SELECT jsonb_build_object('txid', pg_current_xact_id()::text::bigint & 4294967295, 'time', clock_timestamp())
$$;

-- The settings make a row read the same whoever wrote it.
CREATE FUNCTION @schema@.capture_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET TimeZone = 'UTC'
SET DateStyle = 'ISO' SET IntervalStyle = 'postgres' SET extra_float_digits = 1 SET bytea_output = 'hex' AS $$
DECLARE
    spec     jsonb := TG_ARGV[0];
    relation oid := coalesce(pg_partition_root(TG_RELID), TG_RELID);
    change   @schema@.change := ROW(
        CASE TG_OP WHEN 'INSERT' THEN 'c' ELSE lower(left(TG_OP, 1)) END, NULL, NULL, @schema@.this_transaction());
    nesting  text := 'pgcourier.nesting_' || relation::text;
    deepest  integer := coalesce(nullif(current_setting(nesting, true), ''), '1');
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

    -- Row triggers run when their statement is over. If one of them has changed this table again,
    -- that later change was published before this one, and the row as it stands must come last.
    IF pg_trigger_depth() > deepest THEN
        PERFORM set_config(nesting, pg_trigger_depth()::text, true);
    ELSIF pg_trigger_depth() < deepest AND TG_OP <> 'TRUNCATE' AND NOT spec ? 'outbox' THEN
        FOREACH said IN ARRAY array_remove(ARRAY[change.before, change.after], NULL) LOOP
            stored := @schema@.current_row(relation, said);
            CONTINUE WHEN stored = change.after OR (stored IS NULL AND said IS DISTINCT FROM change.after);
            rung := @schema@.append_changes(spec, relation, ARRAY[ROW(
                CASE WHEN stored IS NULL THEN 'd' ELSE 'r' END, CASE WHEN stored IS NULL THEN said END,
                stored, change.source)::@schema@.change]);
        END LOOP;
    END IF;
    RETURN NULL;
END $$;
