-- Notes: what a captured message's JSON cannot say, but Debezium's format needs.
--
-- They are JSON text in the header `courier-notes`, which the relay takes off when it reads the row
-- (sinks/src/captured.rs). Most messages have none.
--
--     before, after                      the exact text of each value that to_jsonb changes: `json`, a geometry,
--                                        and a jsonb 'null', which looks like SQL's null
--     null_key, empty_key, null_payload  true for such a row of an outbox
--
-- Until its message is made, a row keeps its exact texts with its marks: {"": {"exact": {"doc": "[1,2]"}}}.

-- A row's further texts are left out, and those values are then sent as jsonb prints them.
CREATE OR REPLACE FUNCTION @schema@.max_exact_size() RETURNS integer LANGUAGE sql IMMUTABLE AS 'SELECT 4194304';

CREATE OR REPLACE FUNCTION @schema@.notes_header(notes jsonb) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT nullif(jsonb_strip_nulls(jsonb_build_object('courier-notes', nullif(jsonb_strip_nulls(notes), '{}')::text)), '{}')
$$;

-- The SQL for the exact text of `value`, which gives null if its JSON is enough. Null if that is so for
-- every value of the type.
CREATE OR REPLACE FUNCTION @schema@.exact_expression(type oid, value text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN details ->> 'base' IN ('json', 'geometry') THEN format('(%s)::text', value)
                WHEN details ->> 'base' = 'jsonb' THEN format(CASE WHEN details ? 'is_array'
                    THEN $s$CASE WHEN strpos((%1$s)::text COLLATE "C", '"null"') > 0 THEN (%1$s)::text END$s$
                    -- The size is known without fetching a large value.
                    ELSE $s$CASE WHEN pg_column_size(%1$s) < 32 AND (%1$s)::jsonb = 'null' THEN 'null' END$s$ END, value) END
    FROM @schema@.type_details(type, -1) AS details
$$;

-- The columns of the row `source` that can have an exact text, with the SQL for it.
CREATE OR REPLACE FUNCTION @schema@.exact_expressions(relation oid, source text) RETURNS TABLE (name text, expression text)
LANGUAGE sql STABLE AS $$
    SELECT attname::text, expression
    FROM (SELECT * FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attlen < 0
            AND atttypid <> ALL ('{text,varchar,numeric,bytea}'::regtype[]) OFFSET 0) AS a,
         @schema@.exact_expression(atttypid, format('%s.%I', source, attname)) AS expression
    WHERE expression IS NOT NULL ORDER BY attnum
$$;

-- Adds the exact text of the column `name` to the row `content`. `expression` gives it from `source`, as $1.
CREATE OR REPLACE FUNCTION @schema@.with_exact_text(content jsonb, name text, expression text, source anyelement) RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    texts jsonb;
BEGIN
    IF expression IS NULL OR NOT content ? name THEN
        RETURN content;
    END IF;
    EXECUTE format('SELECT jsonb_strip_nulls(jsonb_build_object($2, %s))', expression) INTO texts USING source, name;
    texts := coalesce(content #> '{"",exact}', '{}') || texts;
    IF texts ? name AND @schema@.printed_size(texts) <= @schema@.max_exact_size() THEN
        content := content || jsonb_build_object('', coalesce(content -> '', '{}') || jsonb_build_object('exact', texts));
    END IF;
    RETURN content;
EXCEPTION WHEN OTHERS THEN
    RETURN content;
END $$;

-- json_of, with the row's exact texts.
CREATE OR REPLACE FUNCTION @schema@.noted_json_of(source_row anyelement, OUT content jsonb) LANGUAGE plpgsql STABLE AS $$
DECLARE
    c record;
BEGIN
    content := @schema@.json_of(source_row);
    FOR c IN SELECT * FROM @schema@.exact_expressions((SELECT typrelid FROM pg_type WHERE oid = pg_typeof(source_row)), '($1)') LOOP
        content := @schema@.with_exact_text(content, c.name, c.expression, source_row);
    END LOOP;
END $$;

-- The exact texts of those columns that the row `content` still has, or null.
CREATE OR REPLACE FUNCTION @schema@.exact_texts(content jsonb) RETURNS jsonb LANGUAGE sql IMMUTABLE AS $$
    SELECT jsonb_object_agg(key, value) FROM jsonb_each(content #> '{"",exact}') WHERE content ? key
$$;
