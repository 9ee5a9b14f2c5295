-- The column types of a capture's changes, by version. Typed formats such as Debezium's encode a change by
-- the version of its own time, so a replay is right after an ALTER TABLE.
--
-- A change names its version in source.types, which is a hash of the column types. The first release's
-- changes lack that, so each version is also recorded with the source.position from which it applies.

-- What a type comes to below its domains and its array: the name of a built-in or an extension's type in
-- `base`, and an enum's `labels`.
CREATE OR REPLACE FUNCTION @schema@.type_details(type oid, modifier integer) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    t       pg_type;
    details jsonb := '{}';
BEGIN
    LOOP
        SELECT * INTO t FROM pg_type WHERE oid = type;
        IF t.typtype = 'd' THEN
            details := details || CASE WHEN details ? 'is_array' THEN '{"has_domain_elements": true}'
                                       WHEN t.typnotnull THEN '{"is_domain": true, "nullable": false}'
                                       ELSE '{"is_domain": true}' END::jsonb;
            modifier := greatest(modifier, t.typtypmod);
            type := t.typbasetype;
        ELSIF t.typelem <> 0 AND type = (SELECT typarray FROM pg_type WHERE oid = t.typelem) THEN
            details := details || '{"is_array": true}';
            type := t.typelem;
        ELSE
            RETURN details || jsonb_strip_nulls(jsonb_build_object(
                'base', CASE WHEN t.oid < 16384 OR t.typtype = 'b' THEN t.typname END, 'modifier', nullif(modifier, -1),
                'labels', CASE WHEN t.typtype = 'e' THEN ARRAY(
                    SELECT @schema@.readable(enumlabel, '?') FROM pg_enum WHERE enumtypid = type ORDER BY enumsortorder) END));
        END IF;
    END LOOP;
END $$;

-- The columns that a typed format takes for a row's key: the capture's, or else, as Debezium does, those
-- of the table's first unique index.
CREATE OR REPLACE FUNCTION @schema@.record_key_columns(spec jsonb, relation oid) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN spec -> 'key' <> '[]' THEN ARRAY(SELECT name FROM @schema@.key_columns(spec, relation)) ELSE ARRAY(
        SELECT name FROM @schema@.index_columns((
            SELECT indexrelid FROM pg_index JOIN pg_class c ON c.oid = indexrelid
            WHERE indrelid = relation AND indisunique AND indisvalid AND indexprs IS NULL AND indpred IS NULL
            ORDER BY relname LIMIT 1))) END
$$;

-- The published columns among those given, as capture_columns.column_types has them.
CREATE OR REPLACE FUNCTION @schema@.column_types(spec jsonb, relation oid, key text[], names text[], types oid[], modifiers integer[])
RETURNS jsonb LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET standard_conforming_strings = on
@row_text_settings@ AS $$
DECLARE
    hidden  text[] := @schema@.excluded(spec, relation, (SELECT jsonb_object_agg(name, 0) FROM unnest(names) AS name));
    masks   jsonb := @schema@.masks_of(spec, relation);
    is_full boolean := spec -> 'key' = '[]' OR (SELECT relreplident = 'f' FROM pg_class WHERE oid = relation);
BEGIN
    IF key && hidden THEN
        key := '{}';
    END IF;
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_strip_nulls(jsonb_build_object(
                   'name', g.name, 'nullable', attnotnull IS NOT true, 'key', array_position(key, g.name),
                   'is_generated', nullif(attgenerated <> '', false), 'is_in_old_row', nullif(is_full, false)) || CASE
                   WHEN masks ->> g.name IN ('hash', 'redact') THEN '{"type": "text", "base": "text"}'
                   ELSE jsonb_build_object('type', format_type(g.type, g.modifier)) || @schema@.type_details(g.type, g.modifier) || CASE
                       WHEN masks ? g.name THEN '{"nullable": true}'
                       -- With a relation in place of the 0, pg_get_expr would wait for a lock on it.
                       ELSE jsonb_build_object('default', (
                           SELECT @schema@.readable(pg_get_expr(adbin, 0), '?') FROM pg_attrdef
                           WHERE (adrelid, adnum) = (attrelid, attnum) AND attgenerated = '' AND atttypid = g.type)) END END)
               ORDER BY place), '[]')
        FROM unnest(names, types, modifiers) WITH ORDINALITY AS g (name, type, modifier, place)
        LEFT JOIN pg_attribute ON attrelid = relation AND attname = g.name::name AND attnum > 0
        WHERE g.name <> ALL (hidden));
END $$;

-- The same for the columns that a table has now.
CREATE OR REPLACE FUNCTION @schema@.current_column_types(spec jsonb, relation oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT @schema@.column_types(spec, relation, @schema@.record_key_columns(spec, relation), array_agg(attname::text ORDER BY attnum),
                                         array_agg(atttypid ORDER BY attnum), array_agg(atttypmod ORDER BY attnum))
            FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped);
END $$;

-- The value of source.types. It has 48 bits, so that JavaScript can hold it. Messages store it, so this
-- must never change.
CREATE OR REPLACE FUNCTION @schema@.types_id(column_types jsonb) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT ('x' || encode(substr(sha256(convert_to(column_types::text, getdatabaseencoding())), 1, 6), 'hex'))::bit(48)::bigint
$$;

-- Records that a capture's changes have these column types from the position `since` on, unless the
-- latest record says the same.
--
-- This runs in the application's transactions, so it must not make one wait or fail. That is why the
-- table has no unique constraint on these columns, and why a SERIALIZABLE transaction inserts without
-- reading first. Repeats do no harm, and tend_capture deletes them.
CREATE OR REPLACE FUNCTION @schema@.record_column_types(p_capture text, since bigint, types jsonb) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'serializable' THEN
        IF types = (SELECT column_types FROM @schema@.capture_columns WHERE capture = p_capture
                    ORDER BY since_position DESC LIMIT 1) THEN
            RETURN;
        END IF;
    END IF;
    INSERT INTO @schema@.capture_columns (capture, since_position, column_types) VALUES (p_capture, since, types);
END $$;

-- Records the column types that a captured table has now, and returns their id.
CREATE OR REPLACE FUNCTION @schema@.record_current_types(spec jsonb, relation oid) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    types jsonb := @schema@.current_column_types(spec, relation);
BEGIN
    PERFORM @schema@.record_column_types(spec ->> 'name', nextval('@schema@.capture_position'), types);
    RETURN @schema@.types_id(types);
END $$;

-- Each capture's versions, numbered from 1, with the range of source.position that has each.
CREATE OR REPLACE VIEW @schema@.capture_versions AS
    SELECT capture, (row_number() OVER in_order)::integer AS version,
           int8range(since_position, lead(since_position) OVER in_order) AS positions, column_types AS columns,
           @schema@.types_id(column_types) AS types
    FROM (SELECT *, lag(column_types) OVER (PARTITION BY capture ORDER BY since_position) AS earlier
          FROM @schema@.capture_columns) AS recorded
    WHERE column_types IS DISTINCT FROM earlier
    WINDOW in_order AS (PARTITION BY capture ORDER BY since_position);

-- The types of the columns `aggregateid` and `payload`, if they are the same in every captured outbox. An
-- outbox's message does not say which table it is from.
CREATE OR REPLACE FUNCTION @schema@.outbox_column_types() RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN count(DISTINCT types) = 1 THEN min(types::text)::jsonb END
    FROM (SELECT (SELECT jsonb_agg((found - 'key' - 'is_in_old_row') || jsonb_build_object('name', role) ORDER BY role)
                  FROM unnest('{aggregateid,payload}'::text[]) AS role, jsonb_array_elements(@schema@.current_column_types(spec, relation)) AS found
                  WHERE found -> 'name' = spec -> 'outbox' -> role)
          FROM @schema@.captures WHERE spec ? 'outbox') AS outboxes (types)
$$;
