-- Turning a captured row into JSON, whatever its values are.
--
-- A value is encoded as to_jsonb encodes it. If that fails or would be wrong, the value gets one of
-- these marks, and the other columns are not affected:
--
--     as_text      it is a string with the value's text
--     as_hex       it is a string with the bytes of that text, which has no UTF-8 form, as in \xe2809d
--     too_large    it is left out, because the row's JSON would be longer than max_row_size()
--     unreadable   it is left out, because even its text cannot be had
--
-- A row's marks are kept under the key "", which no column can have: {"": {"as_text": ["shape"]}}.

-- The old and the new row must fit in one jsonb value together.
CREATE OR REPLACE FUNCTION @schema@.max_row_size() RETURNS integer LANGUAGE sql IMMUTABLE AS 'SELECT 100000000';

-- The bytes that the numbers of more than 400 digits in `content` take as text. jsonb stores 1e131071
-- in 8 bytes and prints every digit, so printing 100 kB of it would take a gigabyte of memory.
--
-- It fails if `content` is nested over 1,000 deep. Near the limit of the server's stack, a value that passed
-- here could fail later, where errors are not caught.
CREATE OR REPLACE FUNCTION @schema@.size_of_long_numbers(content jsonb) RETURNS bigint LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    long CONSTANT jsonpath := 'strict $.** ? (@ > 1e400 || @ < -1e400)';
BEGIN
    IF content @? 'strict $.**{1000}' THEN
        RAISE statement_too_complex;
    ELSIF NOT content @? long THEN
        RETURN 0;
    END IF;
    RETURN (SELECT sum(octet_length(number::text))
            FROM (SELECT jsonb_path_query(content, long) LIMIT 250000) AS numbers (number));
END $$;

-- The length of `content` as a relay reads it or as it is stored, whichever is more. If that is above
-- max_row_size(), the result is any number above it. Fails if a relay could not read it.
CREATE OR REPLACE FUNCTION @schema@.printed_size(content jsonb) RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT greatest(pg_column_size(content), CASE
        WHEN pg_column_size(content) > 8192 AND @schema@.size_of_long_numbers(content) > @schema@.max_row_size()
            THEN @schema@.max_row_size() + 1
        WHEN @schema@.is_unicode() THEN octet_length(content::text)
        ELSE octet_length(convert_to(content::text, 'UTF8')) END)
$$;

-- Whether a type is PostGIS's geometry, or is a domain, array or composite type that has one.
CREATE OR REPLACE FUNCTION @schema@.has_geometry(type oid) RETURNS boolean LANGUAGE sql STABLE AS $$
    WITH RECURSIVE parts (part) AS (
        SELECT type
        UNION SELECT inside FROM parts JOIN pg_type t ON t.oid = part, LATERAL (
            VALUES (typbasetype), (typelem)
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0) AS found (inside))
    SELECT EXISTS (SELECT FROM parts JOIN pg_type t ON t.oid = part WHERE typname = 'geometry' AND typtype = 'b')
$$;

-- Like to_jsonb, but fails if the result would be another value.
--
-- PostGIS casts a geometry to GeoJSON, which drops M coordinates and turns triangles into polygons. A
-- geometry's text is hexadecimal EWKB: the byte 01, then a little-endian type whose bit 0x40000000
-- means M. Types 0x10 and 0x11 are TIN and TRIANGLE, and 0x07 is a collection, which may hold them.
-- Bit 0x20000000 means that an SRID follows. GeoJSON assumes 4326 (E6100000), and drops one that it cannot name.
CREATE OR REPLACE FUNCTION @schema@.exact_json(value anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    converted jsonb := to_jsonb(value);
BEGIN
    -- Built-in types have oids below 16384.
    IF pg_typeof(value)::oid >= 16384 AND (
        value::text COLLATE "C" ~ E'\\m01(..0000[46CE]0|(07([0-9A-F]{2})*01)?1[01]0000[028A]0)'
        OR (value::text COLLATE "C" ~ E'\\m01..0000[2A]0(?!E6100000)' AND NOT converted @? 'lax $.**.crs')
    ) THEN
        IF @schema@.has_geometry(pg_typeof(value)) THEN
            RAISE data_exception USING MESSAGE = 'GeoJSON cannot hold this geometry';
        END IF;
    END IF;
    RETURN converted;
END $$;

CREATE OR REPLACE FUNCTION @schema@.with_mark(content jsonb, mark text, name text) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT content || jsonb_build_object('', coalesce(content -> '', '{}')
        || jsonb_build_object(mark, coalesce(content -> '' -> mark, '[]') || to_jsonb(name)))
$$;

-- Adds one column to the row `content`, whose JSON is `size` bytes long so far. It tries each way of
-- encoding the value in turn, and never fails.
CREATE OR REPLACE FUNCTION @schema@.with_column(INOUT content jsonb, INOUT size integer, name text, value anyelement)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    way       text;
    converted jsonb;
    printed   integer;
    mark      text := 'unreadable';
BEGIN
    FOREACH way IN ARRAY '{json, escaped, as_text, as_hex}'::text[] LOOP
        -- Of a value that is too large, only the text of a `json` can be shorter.
        CONTINUE WHEN mark = 'too_large' AND (way <> 'as_text' OR pg_typeof(value) <> 'json'::regtype);
        BEGIN
            IF way = 'json' THEN
                converted := coalesce(@schema@.exact_json(value), 'null');
            ELSIF way = 'escaped' THEN
                -- A json value can hold escapes that jsonb rejects, such as \u0000. They are kept as literal text.
                CONTINUE WHEN strpos(value::text COLLATE "C", E'\\u') = 0 OR @schema@.has_geometry(pg_typeof(value));
                converted := regexp_replace(to_json(value)::text COLLATE "C",
                    E'(?<!\\\\)((?:\\\\\\\\)*)\\\\u(0000|d[89a-f]..)', E'\\1\\\\\\\\u\\2', 'gi')::jsonb;
            ELSIF way = 'as_text' THEN
                converted := to_jsonb(concat(value));
            ELSE
                converted := to_jsonb(convert_to(concat(value), getdatabaseencoding()));
            END IF;
            printed := @schema@.printed_size(converted);
            IF printed > @schema@.max_row_size() - size THEN
                RAISE program_limit_exceeded;
            END IF;
            content := content || jsonb_build_object(name, converted);
            size := size + printed;
            IF way IN ('as_text', 'as_hex') THEN
                content := @schema@.with_mark(content, way, name);
            END IF;
            RETURN;
        EXCEPTION
            -- This is in the class program_limit_exceeded, but a value that is nested too deeply has a text.
            WHEN statement_too_complex THEN NULL;
            WHEN program_limit_exceeded OR out_of_memory THEN mark := 'too_large';
            WHEN OTHERS THEN NULL;
        END;
    END LOOP;
    content := @schema@.with_mark(content, mark, name);
END $$;

-- The SQL for each column's value in the row `source`, with the values of fixed size first. A column
-- is `special` if to_jsonb of the whole row can get it wrong: a virtual generated column is null in a
-- trigger's row, and for geometries see exact_json.
CREATE OR REPLACE FUNCTION @schema@.column_expressions(relation oid, source text)
RETURNS TABLE (name text, expression text, special boolean) LANGUAGE sql STABLE AS $$
    SELECT attname::text,
           CASE WHEN attgenerated <> 'v' THEN format('%s.%I', source, attname) ELSE (
               SELECT format('coalesce(%1$s.%2$I, (SELECT (%3$s)::%4$s FROM (SELECT %1$s.*) AS t))', source, attname,
                             pg_get_expr(adbin, adrelid), format_type(atttypid, atttypmod))
               FROM pg_attrdef WHERE (adrelid, adnum) = (attrelid, attnum)) END,
           attgenerated = 'v' OR (atttypid >= 16384 AND attlen < 0 AND @schema@.has_geometry(atttypid))
    FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped ORDER BY attlen < 0, attnum
$$;

-- A table's row as JSON, with its marks. Never fails.
CREATE OR REPLACE FUNCTION @schema@.json_of(content anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    relation oid := (SELECT typrelid FROM pg_type WHERE oid = pg_typeof(content));
    whole    jsonb;
    size     integer := 0;
    c        record;
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.column_expressions(relation, '') WHERE special) THEN
        BEGIN
            whole := to_jsonb(content);
            IF @schema@.printed_size(whole) <= @schema@.max_row_size() THEN
                RETURN whole;
            END IF;
        EXCEPTION WHEN OTHERS THEN
            NULL;
        END;
    END IF;
    whole := '{}';
    FOR c IN SELECT * FROM @schema@.column_expressions(relation, '($1)') LOOP
        BEGIN
            EXECUTE format('SELECT * FROM @schema@.with_column($2, $3, $4, %s)', c.expression)
            INTO whole, size USING content, whole, size, c.name;
        EXCEPTION WHEN OTHERS THEN
            whole := @schema@.with_mark(whole, 'unreadable', c.name);
        END;
    END LOOP;
    RETURN whole;
END $$;

-- The SQL for the row `t` of a table, to pass to json_of. With `t.*`, a virtual column whose expression
-- fails would fail the query, so json_of is left to compute those. It cannot for a partitioned table,
-- where each partition may have its own expression.
CREATE OR REPLACE FUNCTION @schema@.whole_row(relation oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN bool_or(attgenerated = 'v' AND relkind = 'r') THEN format(
               'ROW(%s)::%s', string_agg(CASE attgenerated WHEN 'v' THEN 'NULL' ELSE format('t.%I', attname) END, ', ' ORDER BY attnum),
               format_type(min(reltype), -1)) ELSE 't.*' END
    FROM pg_attribute JOIN pg_class c ON c.oid = attrelid WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
$$;

-- Adds columns that are known only by their text to the row `content`. Each element of `texts` is a
-- column's name, its type's oid, and either its text or null and that text's bytes in hexadecimal. If the
-- type no longer accepts the text, as with an enum label that was renamed since, the value is marked as_text.
CREATE OR REPLACE FUNCTION @schema@.with_texts(content jsonb, texts jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    size integer := pg_column_size(content);
    c    record;
BEGIN
    FOR c IN
        SELECT t ->> 0 AS name, (t ->> 1)::oid::regtype AS type,
               coalesce(convert_to(t ->> 2, getdatabaseencoding()), decode(t ->> 3, 'hex')) AS bytes
        FROM jsonb_array_elements(texts) AS t
    LOOP
        BEGIN
            EXECUTE format('SELECT * FROM @schema@.with_column($1, $2, $3, $4::%s)', format_type(c.type, -1))
            INTO content, size USING content, size, c.name, convert_from(c.bytes, getdatabaseencoding());
            content := @schema@.with_exact_text(content, c.name, @schema@.exact_expression(c.type, '$1::' || format_type(c.type, -1)),
                                                convert_from(c.bytes, getdatabaseencoding()));
        EXCEPTION WHEN OTHERS THEN
            BEGIN
                SELECT * INTO content, size FROM @schema@.with_column(content, size, c.name, convert_from(c.bytes, getdatabaseencoding()));
                content := @schema@.with_mark(content, 'as_text', c.name);
            EXCEPTION WHEN data_exception THEN
                content := @schema@.with_mark(content || jsonb_build_object(c.name, c.bytes), 'as_hex', c.name);
            END;
        END;
    END LOOP;
    RETURN content;
END $$;

-- Reads the row that now has the key of `like_row`. Returns SQL null if there is no such row. Returns
-- JSON null if the table has no key or cannot be read, for example because its owner has changed or a
-- row-level security policy applies.
CREATE OR REPLACE FUNCTION @schema@.current_row(spec jsonb, relation oid, like_row jsonb) RETURNS jsonb
LANGUAGE plpgsql SET row_security = off
@row_text_settings@ AS $$
DECLARE
    query  text;
    stored jsonb;
BEGIN
    SELECT 'SELECT @schema@.noted_json_of(' || @schema@.whole_row(relation) || ') FROM ' || @schema@.rows_of(relation)
        || ' t, jsonb_to_record($1) AS k (' || string_agg(format('%I %s', name, type), ', ') || ') WHERE '
        || string_agg(format('t.%1$I::%3$s OPERATOR(%2$s.=) k.%1$I', name, operators, type), ' AND ')
    INTO query FROM @schema@.key_columns(spec, relation);
    -- A key that is marked may be unlike the row's own, and must not be taken for that of a deleted row.
    IF query IS NULL OR (like_row ? '' AND EXISTS (
        SELECT FROM jsonb_each((like_row -> '') - 'exact'), @schema@.key_columns(spec, relation) WHERE value ? name)) THEN
        RETURN 'null';
    END IF;
    EXECUTE query INTO stored USING like_row;
    RETURN stored;
EXCEPTION WHEN lock_not_available OR transaction_rollback THEN
    RAISE;
WHEN OTHERS THEN
    RETURN 'null';
END $$;

-- `value` with each character that has no UTF-8 form replaced by `prefix` and its bytes in hexadecimal.
-- The first release's trigger stored such characters in the stream, where no relay could read them.
CREATE OR REPLACE FUNCTION @schema@.readable(value text, prefix text) RETURNS text LANGUAGE plpgsql STABLE STRICT AS $$
DECLARE
    letter text;
BEGIN
    FOR letter IN SELECT DISTINCT string_to_table(regexp_replace(value COLLATE "C", E'[\x01-\x7f]+', '', 'g'), NULL) LOOP
        BEGIN
            PERFORM convert_to(letter, 'UTF8');
        EXCEPTION WHEN untranslatable_character THEN
            value := replace(value, letter, prefix || encode(convert_to(letter, getdatabaseencoding()), 'hex'));
        END;
    END LOOP;
    RETURN value;
END $$;
