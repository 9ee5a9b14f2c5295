-- Capture by trigger.
--
-- A captured table's trigger calls a function that is written for that table, with its columns, key
-- and name as constants. It checks that the table is still as it was, and handles ordinary rows only.
-- It passes everything else to publish_row, which is right for any row but slower:
--
--     capture_change_<hash> --- the table has changed, or the row is unusual ---> publish_row
--     capture_change ------------------------------------------------------------> publish_row
--
-- After an ALTER TABLE the relay writes the function again, within seconds. capture_change serves
-- TRUNCATE, and the first release's triggers until the relay has replaced them.
--
-- Every trigger's argument is a copy of the capture's spec, because a REPEATABLE READ writer whose
-- snapshot is older than the capture could not see the row in `captures`.

-- The name of a capture's trigger. Triggers fire in the order of their names, so the "!" makes this
-- one fire before any other can change the row again.
CREATE OR REPLACE FUNCTION @schema@.capture_trigger(suffix text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT '!pgcourier ' || btrim('@schema@', '"') || suffix
$$;

-- The name of the function that is written for a capture.
CREATE OR REPLACE FUNCTION @schema@.trigger_function(capture text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT '@schema@.capture_change_' || to_hex(hashtextextended(capture COLLATE "C", 0))
$$;

-- The time at which the client's statement began, as text that no setting affects.
CREATE OR REPLACE FUNCTION @schema@.this_statement() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT encode(timestamptz_send(statement_timestamp()), 'hex')
$$;

-- The `source` of a change that this transaction makes to a captured table.
CREATE OR REPLACE FUNCTION @schema@.trigger_source(spec jsonb, relation oid) RETURNS jsonb LANGUAGE sql AS $$
    SELECT @schema@.this_transaction()
        || CASE WHEN spec ? 'outbox' THEN '{}' ELSE jsonb_build_object('types', @schema@.record_current_types(spec, relation)) END
$$;

-- Publishes a row again if this statement may have changed it once more. `superseded` says that the
-- new row has been updated, deleted or locked since.
--
-- AFTER triggers run when their statement is over. Say a statement sets a row to A, and a trigger or
-- function that it calls then sets the row to B. The inner statement ends first, so B is published
-- before A, and consumers would be left with A. That can have happened only if something was published
-- before A, which a setting remembers for each table: the statement's time, and then `d` if only
-- deletes were published, or else `r`.
CREATE OR REPLACE FUNCTION @schema@.recheck_row(spec jsonb, relation oid, before jsonb, after jsonb, superseded boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    setting    text := 'pgcourier.published_' || relation::text;
    statement  text := @schema@.this_statement();
    earlier    text := CASE current_setting(setting, true) WHEN statement || 'r' THEN 'r' WHEN statement || 'd' THEN 'd' END;
    to_recheck jsonb[] := '{}';
    published  jsonb;
    stored     jsonb;
    hidden     text[];
BEGIN
    IF earlier IS NOT NULL AND superseded THEN
        to_recheck := ARRAY[after];
    END IF;
    IF earlier = 'r' AND before IS NOT NULL
        AND @schema@.key_of(spec, relation, before) IS DISTINCT FROM @schema@.key_of(spec, relation, after) THEN
        to_recheck := to_recheck || ARRAY[before];
    END IF;
    earlier := set_config(setting, statement || CASE WHEN after IS NOT NULL OR earlier = 'r' THEN 'r' ELSE 'd' END, true);
    FOREACH published IN ARRAY to_recheck LOOP
        stored := @schema@.current_row(spec, relation, published);
        CONTINUE WHEN stored IN ('null', after) OR (stored IS NULL AND published IS DISTINCT FROM after);
        hidden := @schema@.excluded(spec, relation, stored) || ''::text;
        CONTINUE WHEN stored - hidden = after - hidden;
        PERFORM @schema@.append_changes(spec, relation, ARRAY[ROW(
            CASE WHEN stored IS NULL THEN 'd' ELSE 'r' END, CASE WHEN stored IS NULL THEN published END,
            stored, @schema@.trigger_source(spec, relation))::@schema@.change]);
    END LOOP;
END $$;

-- Publishes the change of any row of `changed`, which is a captured table or one of its partitions.
CREATE OR REPLACE FUNCTION @schema@.publish_row(
    spec jsonb, changed oid, operation text, old_row anyelement, new_row anyelement, superseded boolean
) RETURNS void LANGUAGE plpgsql
@row_text_settings@ AS $$
DECLARE
    relation oid := coalesce(pg_partition_root(changed), changed);
    change   @schema@.change := ROW(
        CASE operation WHEN 'INSERT' THEN 'c' ELSE lower(left(operation, 1)) END, NULL, NULL, @schema@.trigger_source(spec, relation));
BEGIN
    IF operation IN ('UPDATE', 'DELETE') THEN
        change.before := @schema@.noted_json_of(old_row);
    END IF;
    IF operation IN ('UPDATE', 'INSERT') THEN
        SELECT r.spec, r.content INTO spec, change.after FROM @schema@.read_row(spec, relation, new_row) AS r;
    END IF;
    PERFORM @schema@.append_changes(spec, relation, ARRAY[change]);
    IF operation <> 'TRUNCATE' AND NOT spec ? 'outbox' AND spec -> 'key' <> '[]' THEN
        PERFORM @schema@.recheck_row(spec, relation, change.before, change.after, superseded);
    END IF;
END $$;

CREATE OR REPLACE FUNCTION @schema@.capture_change() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF TG_OP IN ('INSERT', 'UPDATE') THEN
        PERFORM @schema@.publish_row(TG_ARGV[0]::jsonb, TG_RELID, TG_OP, OLD, NEW, NEW.xmax::text <> '0');
    ELSE
        PERFORM @schema@.publish_row(TG_ARGV[0]::jsonb, TG_RELID, TG_OP, OLD, NEW, false);
    END IF;
    RETURN NULL;
END $$;

-- Whether a table's columns and our schema are as they were when its trigger function was written.
--
-- It is declared IMMUTABLE so that the planner calls it once, and no row pays for it. That is safe
-- because a plan with a regclass constant is made again whenever that table is altered.
--
-- A REPEATABLE READ transaction may see the catalog as it was before an ALTER TABLE. The rows that it
-- sees then have an xmax.
CREATE OR REPLACE FUNCTION @schema@.is_unaltered(relation regclass, digest bigint, version integer) RETURNS boolean
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN (digest, version) = (@schema@.columns_digest(relation), (@schema@.schema_version()).version)
        AND (current_setting('transaction_isolation') = 'read committed' OR NOT EXISTS (
            SELECT FROM pg_class WHERE oid = relation AND xmax::text <> '0'
            UNION ALL SELECT FROM pg_attribute WHERE attrelid = relation AND xmax::text <> '0'));
END $$;

-- The SQL for the JSON of the row `source`, with its masks applied and without the columns in `hidden`.
CREATE OR REPLACE FUNCTION @schema@.row_expression(c @schema@.captures, source text, hidden text[]) RETURNS text
LANGUAGE sql STABLE AS $$
    WITH columns AS (
        SELECT name, special, ordinality, c.spec -> 'mask' ->> name AS mask,
               format(CASE WHEN special THEN '@schema@.exact_json(%s)' ELSE '%s' END, expression) AS expression
        FROM @schema@.column_expressions(c.relation, source) WITH ORDINALITY)
    SELECT CASE WHEN NOT EXISTS (SELECT FROM columns WHERE special OR mask IS NOT NULL OR name = ANY (hidden)) THEN source ELSE (
        -- A function takes at most 100 arguments.
        SELECT coalesce(string_agg(part, ' || '), 'jsonb_build_object()') FROM (
            SELECT 'jsonb_build_object(' || string_agg(format(
                       CASE WHEN mask IS NULL THEN '%L, %s' ELSE '%L, @schema@.masked_value(to_jsonb(%s), %L, %L)' END,
                       name, expression, mask, c.spec ->> 'mask_key'), ', ') || ')'
            FROM columns WHERE name <> ALL (hidden) GROUP BY (ordinality - 1) / 50) AS parts (part)) END
$$;

-- The statement that sets `notes`, or null if no column outside `private` can need any.
CREATE OR REPLACE FUNCTION @schema@.notes_statement(relation oid, private text[]) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format($s$
            IF coalesce(%s) IS NOT NULL THEN
                notes := @schema@.notes_header(jsonb_build_object(%s));
                IF @schema@.printed_size(notes) > @schema@.max_exact_size() THEN
                    RAISE program_limit_exceeded;
                END IF;
            END IF;$s$, string_agg(expressions, ', '), string_agg(format($s$%L, nullif(jsonb_strip_nulls(%s), '{}')$s$, side, texts), ', '))
    FROM (SELECT side, string_agg(expression, ', ') AS expressions, string_agg(format('jsonb_build_object(%L, %s)', name, expression), ' || ') AS texts
          FROM (VALUES ('before', 'OLD'), ('after', 'NEW')) AS s (side, source), @schema@.exact_expressions(relation, source)
          WHERE name <> ALL (private) GROUP BY side) AS sides
    HAVING count(*) > 0
$$;

-- The statements that publish an ordinary row of a table and return, or else do nothing. Null if
-- there are none, because a key column is gone or masked.
--
-- The INSERT is outside the block that catches errors. Inside it, each row would use up a
-- subtransaction id, and more than 64 of those in a transaction slow down the whole server.
CREATE OR REPLACE FUNCTION @schema@.table_statements(c @schema@.captures) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    present jsonb := @schema@.column_numbers(c.relation);
    masked  text[] := ARRAY(SELECT jsonb_object_keys(@schema@.masks_of(c.spec, c.relation)));
    hidden  text[] := @schema@.excluded(c.spec, c.relation, present);
    keys    text[] := @schema@.names_in(c.spec -> 'key');
    source  text := format(
        $s$jsonb_build_object('time', clock_timestamp(), 'txid', pg_current_xact_id()::text::bigint & 4294967295,
                    'table', %L, 'types', %s, 'schema', %L, 'position', nextval('@schema@.capture_position')%s)$s$,
        c.spec ->> 'table', @schema@.types_id(@schema@.current_column_types(c.spec, c.relation)), c.spec ->> 'schema',
        ', ''withheld'', ' || quote_literal(nullif(@schema@.withheld_columns(c.spec, c.relation, present), '{}')) || '::text[]');
    key_of  text[];
BEGIN
    IF NOT present ?& keys THEN
        keys := nullif(ARRAY(SELECT name FROM @schema@.key_columns(c.spec, c.relation)), '{}');
    END IF;
    IF keys IS NULL OR keys && (hidden || masked) THEN
        RETURN NULL;
    END IF;
    key_of := ARRAY(
        SELECT CASE cardinality(keys)
                   WHEN 0 THEN $s$''$s$
                   WHEN 1 THEN format('body #>> %L', ARRAY[side, keys[1]])
                   ELSE (SELECT 'jsonb_build_array(' || string_agg(format('body #> %L', ARRAY[side, name]), ', ' ORDER BY place) || ')::text'
                         FROM unnest(keys) WITH ORDINALITY AS k (name, place)) END
        FROM unnest('{before,after}'::text[]) AS side);
    RETURN format($s$
        BEGIN
            IF TG_OP = 'INSERT' THEN
                body := jsonb_build_object('op', 'c', 'after', %2$s, 'before', NULL, 'source', %3$s);
                row_key := %5$s;
            ELSIF TG_OP = 'UPDATE' THEN
                body := jsonb_build_object('op', 'u', 'after', %2$s, 'before', %1$s, 'source', %3$s);
                row_key := CASE WHEN %4$s = %5$s THEN %5$s END;
            ELSE
                body := jsonb_build_object('op', 'd', 'after', NULL, 'before', %1$s, 'source', %3$s);
                row_key := %4$s;
            END IF;%8$s
            bytes := @schema@.printed_size(body);
        EXCEPTION WHEN OTHERS THEN
            NULL;
        END;
        IF bytes <= @schema@.max_row_size() AND octet_length(row_key) <= 1024 - octet_length(%6$L) AND @schema@.see_new_partitions()%9$s THEN
            INSERT INTO @schema@.stream (shard, seq, id, channel, key, type, headers, payload, size)
            VALUES (@schema@.shard_of(%6$L || row_key), @schema@.next_seq(%6$L || row_key), gen_random_uuid(), %6$L || row_key,
                    nullif(row_key, ''), lower(TG_OP COLLATE "C"), notes, body,
                    bytes + coalesce(octet_length(notes::text), 0) + 2 * octet_length(row_key) + octet_length(%6$L) + 6)
            RETURNING @schema@.ring(shard) INTO ignored;%7$s
            RETURN NULL;
        END IF;$s$,
        @schema@.row_expression(c, 'OLD', hidden), @schema@.row_expression(c, 'NEW', hidden), source,
        key_of[1], key_of[2], c.name || ':',
        -- The usual case of recheck_row: a row that nothing has touched since.
        CASE WHEN keys <> '{}' THEN format($s$
            IF TG_OP = 'DELETE' THEN
                PERFORM @schema@.recheck_row(TG_ARGV[0]::jsonb, %1$s, body -> 'before', NULL, false);
            ELSIF NEW.xmax = '0' THEN
                ignored := set_config('pgcourier.published_%1$s', @schema@.this_statement() || 'r', true) IS NULL;
            ELSE
                PERFORM @schema@.recheck_row(TG_ARGV[0]::jsonb, %1$s, NULL, %2$s, true);
            END IF;$s$, c.relation::oid, CASE WHEN masked = '{}' THEN $s$body -> 'after'$s$ ELSE '@schema@.json_of(NEW)' END) END,
        @schema@.notes_statement(c.relation, hidden || masked),
        ' AND EXISTS (SELECT FROM @schema@.mask_keys WHERE key_id = ' || (c.spec ->> 'mask_key') || ')');
END $$;

-- The same for an outbox. Null if one of its columns is gone.
CREATE OR REPLACE FUNCTION @schema@.outbox_statements(c @schema@.captures) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT format($s$
        BEGIN
            body := %s;
            bytes := @schema@.printed_size(body);
        EXCEPTION WHEN OTHERS THEN
            NULL;
        END;
        IF bytes <= @schema@.max_row_size() AND @schema@.see_new_partitions() THEN
            message := @schema@.describe_outbox_row(%L, body);
            INSERT INTO @schema@.stream (shard, seq, id, channel, key, type, headers, payload, payload_bytes, size)
            VALUES (@schema@.shard_of(message.channel), @schema@.next_seq(message.channel), message.id, message.channel, message.key,
                    message.type, message.headers, message.payload, message.payload_bytes, @schema@.size_of_captured(message))
            RETURNING @schema@.ring(shard) INTO ignored;
            RETURN NULL;
        END IF;$s$,
        concat_ws(' || ',
            'jsonb_build_object(' || string_agg(value, ', ' ORDER BY role = 'payload', role) FILTER (WHERE role <> '') || ')',
            string_agg('jsonb_build_object(' || value || ')', ' || ') FILTER (WHERE role = '' AND expression IS NOT NULL),
            max(format($s$jsonb_build_object('', jsonb_build_object('exact', jsonb_build_object(%L, %s)))$s$, r.name, exact))
                FILTER (WHERE kind IS NULL AND exact IS NOT NULL)),
        jsonb_strip_nulls(jsonb_build_object('name', c.name, 'outbox', c.spec -> 'outbox', 'payload_type', max(kind), 'headers', c.spec -> 'headers')))
    -- A header's column has no role.
    FROM (SELECT * FROM jsonb_each_text(c.spec -> 'outbox') UNION ALL SELECT '', value FROM jsonb_each_text(c.spec -> 'headers')) AS r (role, name)
    LEFT JOIN @schema@.column_expressions(c.relation, 'NEW') AS e USING (name)
    LEFT JOIN LATERAL (SELECT @schema@.payload_type(atttypid), @schema@.exact_expression(atttypid, expression) FROM pg_attribute
                       WHERE role = 'payload' AND attrelid = c.relation AND attname = r.name) AS payload (kind, exact) ON true,
    format(CASE WHEN kind = 'json text' THEN '%L, %s::text' WHEN special THEN '%L, @schema@.exact_json(%s)' ELSE '%L, %s' END,
           r.name, expression) AS value
    HAVING bool_and(expression IS NOT NULL OR role = '')
$$;

-- Writes the trigger function for a capture, unless it is up to date. This keeps no writer waiting.
CREATE OR REPLACE FUNCTION @schema@.write_trigger_function(c @schema@.captures) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp
@row_text_settings@ AS $$
DECLARE
    name        text := @schema@.trigger_function(c.name);
    partitioned boolean := (SELECT relkind = 'p' FROM pg_class WHERE oid = c.relation);
    -- After a restore the oid is another table's, or nobody's. The comment tells apart captures of one name.
    is_current  text := format('%s = %s AND @schema@.is_unaltered(%2$L, %L, %s) /* %s */',
        CASE WHEN partitioned THEN 'pg_partition_root(TG_RELID)::oid' ELSE 'TG_RELID' END, c.relation::oid,
        @schema@.columns_digest(c.relation), (@schema@.schema_version()).version, jsonb_hash_extended(c.spec, 0));
    -- Each setting costs every row, and most tables need only two.
    settings    text := CASE WHEN EXISTS (
        SELECT FROM pg_attribute WHERE attrelid = c.relation AND attnum > 0 AND NOT attisdropped AND (attgenerated = 'v' OR atttypid <> ALL (
            '{int2,int4,int8,numeric,float4,float8,bool,text,varchar,bpchar,uuid,json,jsonb,date,timestamp,timestamptz}'::regtype[])))
        THEN $s$@row_text_settings@$s$ ELSE 'SET TimeZone = UTC SET extra_float_digits = 1' END;
    statements  text;
BEGIN
    IF EXISTS (SELECT FROM pg_proc WHERE oid = to_regproc(name) AND strpos(prosrc, is_current) > 0) THEN
        RETURN;
    END IF;
    -- A partition can have an expression of its own for a generated column.
    IF NOT (partitioned AND EXISTS (SELECT FROM pg_attribute WHERE attrelid = c.relation AND attgenerated = 'v')) THEN
        statements := CASE WHEN c.spec ? 'outbox' THEN @schema@.outbox_statements(c) ELSE @schema@.table_statements(c) END;
    END IF;
    EXECUTE format($create$
        CREATE OR REPLACE FUNCTION %s() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp
        %s AS %L$create$, name, settings, format($body$
#variable_conflict use_column
DECLARE
    body    jsonb;
    notes   jsonb;
    row_key text;
    bytes   integer;
    message @schema@.captured;
    ignored boolean;
BEGIN
    IF %s THEN%s
    END IF;
    IF TG_OP = 'DELETE' THEN
        PERFORM @schema@.publish_row(TG_ARGV[0]::jsonb, TG_RELID, TG_OP, OLD, NEW, false);
    ELSE
        PERFORM @schema@.publish_row(TG_ARGV[0]::jsonb, TG_RELID, TG_OP, OLD, NEW, NEW.xmax::text <> '0');
    END IF;
    RETURN NULL;
END$body$, is_current, statements));
    EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', name);
    IF NOT c.spec ? 'outbox' THEN
        PERFORM @schema@.record_current_types(c.spec, c.relation);
    END IF;
END $$;

-- Lets the table's owner add partitions, each of which gets a copy of the trigger.
CREATE OR REPLACE FUNCTION @schema@.grant_trigger_function(c @schema@.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    owner regrole := (SELECT relowner FROM pg_class WHERE oid = c.relation);
BEGIN
    IF NOT has_function_privilege(owner, @schema@.trigger_function(c.name)::regproc, 'EXECUTE') THEN
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', @schema@.trigger_function(c.name), owner);
    END IF;
END $$;

-- Creates a capture's triggers, or replaces them. This locks the table against writers.
CREATE OR REPLACE FUNCTION @schema@.create_triggers(c @schema@.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    t record;
BEGIN
    PERFORM @schema@.write_trigger_function(c);
    PERFORM @schema@.grant_trigger_function(c);
    FOR t IN
        SELECT @schema@.capture_trigger('') AS name, 'ROW' AS level, @schema@.trigger_function(c.name) AS function,
               CASE WHEN c.spec ? 'outbox' THEN 'INSERT' ELSE 'INSERT OR UPDATE OR DELETE' END AS events
        UNION ALL
        SELECT @schema@.capture_trigger(' truncate'), 'STATEMENT', '@schema@.capture_change', 'TRUNCATE' WHERE NOT c.spec ? 'outbox'
    LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER %I AFTER %s ON %s FOR EACH %s EXECUTE FUNCTION %s(%L)',
                       t.name, t.events, c.relation, t.level, t.function, c.spec);
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', c.relation, t.name);
    END LOOP;
END $$;
