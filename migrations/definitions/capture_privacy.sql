-- Private columns: those that a capture leaves out, and those that it masks.
--
-- A spec names them in `exclude` and `mask`, or names all the others in `include`. A name need not be a
-- column's yet. Both happen before a message is inserted into the stream.

-- The names that are excluded or masked, or that the table had and are not included.
CREATE OR REPLACE FUNCTION @schema@.private_columns(spec jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT @schema@.names_in(spec -> 'exclude') || ARRAY(SELECT jsonb_object_keys(spec -> 'mask')) || ARRAY(
        SELECT name FROM jsonb_object_keys(spec -> 'columns') AS name WHERE NOT spec -> 'include' ? name AND NOT spec -> 'key' ? name)
$$;

-- How each masked column is masked, by its name. A key column cannot be left out, so it keeps its mask
-- when it is renamed.
CREATE OR REPLACE FUNCTION @schema@.masks_of(spec jsonb, relation oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF (spec -> 'mask' ?| @schema@.names_in(spec -> 'key')) IS NOT true THEN
        RETURN coalesce(spec -> 'mask', '{}');
    END IF;
    RETURN (SELECT coalesce(jsonb_strip_nulls(jsonb_object_agg(name, spec -> 'mask' -> (spec -> 'key' ->> (place::integer - 1)))), '{}')
            FROM @schema@.key_columns(spec, relation)) || (spec -> 'mask');
END $$;

-- The names in `content` that might be a private column under a new name.
--
-- A name that is not in the spec's `columns` is published only if its column number proves it
-- harmless: the column was added later, or is a renamed column that was not private. A dump and
-- restore can renumber the columns. After that, only the first of those can be proved.
--
-- A name that is there is withheld if it now has a private column's number, unless a restore
-- explains that: it lowers numbers, the private column's too, and never raises one.
CREATE OR REPLACE FUNCTION @schema@.withheld_columns(spec jsonb, relation oid, content jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    first jsonb := spec -> 'columns';
    last  smallint := spec -> 'last_column';
    names text[] := ARRAY(SELECT name FROM unnest(@schema@.private_columns(spec)) AS name WHERE first ? name);
BEGIN
    IF names = '{}' THEN
        RETURN names;
    END IF;
    content := content - ''::text - @schema@.private_columns(spec) - ARRAY(SELECT jsonb_object_keys(@schema@.masks_of(spec, relation)));
    RETURN ARRAY(
        SELECT name FROM jsonb_object_keys(content) AS name
        WHERE NOT first ? name AND NOT EXISTS (
            SELECT FROM pg_attribute a
            WHERE attrelid = relation AND attname = name AND attnum NOT IN (SELECT (first -> hidden)::smallint FROM unnest(names) AS hidden)
              AND (attnum > last OR (last <= (SELECT relnatts FROM pg_class WHERE oid = relation) AND NOT EXISTS (
                  SELECT FROM pg_attribute WHERE attrelid = relation AND attnum < (first -> attname::text)::smallint))))
        UNION ALL
        SELECT attname::text FROM pg_attribute, unnest(names) AS hidden
        WHERE attrelid = relation AND attnum = (first -> hidden)::smallint
          AND first ? attname AND content ? attname AND last <= (SELECT relnatts FROM pg_class WHERE oid = relation)
          AND NOT (SELECT bool_or(m.attname = hidden AND m.attnum < was) AND NOT bool_or(m.attnum > was)
                   FROM pg_attribute m, LATERAL (SELECT (first -> m.attname::text)::smallint) AS numbered (was)
                   WHERE m.attrelid = relation AND was IS NOT NULL));
END $$;

-- The column names to leave out of `content`.
CREATE OR REPLACE FUNCTION @schema@.excluded(spec jsonb, relation oid, content jsonb) RETURNS text[]
LANGUAGE plpgsql STABLE AS $$
DECLARE
    names text[] := @schema@.names_in(spec -> 'exclude') || @schema@.withheld_columns(spec, relation, content);
BEGIN
    IF spec ? 'include' THEN
        names := names || ARRAY(SELECT jsonb_object_keys(content - ''::text - @schema@.names_in(spec -> 'include'))
                                EXCEPT SELECT name FROM @schema@.key_columns(spec, relation));
    END IF;
    RETURN names;
END $$;

-- `spec` with the numbers that the table's columns have now, so that a private column which was added
-- later is still recognised after a rename. While a column is withheld, the old numbers are all that
-- shows why, so they stay.
CREATE OR REPLACE FUNCTION @schema@.renumbered(spec jsonb, relation oid) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT spec || CASE WHEN @schema@.withheld_columns(spec, relation, now) = '{}'
        THEN jsonb_build_object(
            'last_column', (SELECT relnatts FROM pg_class WHERE oid = relation),
            'columns', coalesce((SELECT jsonb_object_agg(key, value) FROM jsonb_each(spec -> 'columns') WHERE spec -> 'key' ? key), '{}') || now)
        ELSE jsonb_build_object(
            'columns', coalesce((SELECT jsonb_object_agg(key, value) FROM jsonb_each(now) WHERE key = ANY (@schema@.private_columns(spec))), '{}')
                       || (spec -> 'columns')) END
    FROM @schema@.column_numbers(relation) AS now
$$;

-- The key of HMAC-SHA256 as one block, XORed with `pad` (RFC 2104). PostgreSQL has HMAC only in an extension.
CREATE OR REPLACE FUNCTION @schema@.padded_key(secret bytea, pad integer) RETURNS bytea LANGUAGE sql IMMUTABLE STRICT AS $$
    SELECT string_agg(set_byte(decode('00', 'hex'), 0, pad # CASE WHEN at < length(key) THEN get_byte(key, at) ELSE 0 END), '' ORDER BY at)
    FROM (SELECT CASE WHEN length(secret) > 64 THEN sha256(secret) ELSE secret END) AS k (key), generate_series(0, 63) AS at
$$;

-- The id of a stored key, or null. A null `secret` stands for the installation's generated key.
--
-- Keys are in a table because every role can read a trigger's arguments and a function's source.
CREATE OR REPLACE FUNCTION @schema@.find_mask_key(secret bytea) RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT min(key_id) FROM @schema@.mask_keys
    WHERE CASE WHEN secret IS NULL THEN is_generated ELSE inner_pad = @schema@.padded_key(secret, 54) END
$$;

CREATE OR REPLACE FUNCTION @schema@.store_mask_key(secret bytea) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    key bytea := coalesce(secret, uuid_send(gen_random_uuid()) || uuid_send(gen_random_uuid()));
BEGIN
    IF @schema@.find_mask_key(secret) IS NULL THEN
        INSERT INTO @schema@.mask_keys (inner_pad, outer_pad, is_generated)
        VALUES (@schema@.padded_key(key, 54), @schema@.padded_key(key, 92), secret IS NULL) ON CONFLICT DO NOTHING;
    END IF;
    RETURN @schema@.find_mask_key(secret);
END $$;

-- What is published in place of `value`, as in src/capture/mask.rs. SQL null if the key cannot be seen, as by
-- a REPEATABLE READ transaction whose snapshot is older than the key.
CREATE OR REPLACE FUNCTION @schema@.masked_value(value jsonb, how text, p_key integer) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF how = 'null' OR coalesce(value, 'null') = 'null' THEN
        RETURN 'null';
    ELSIF how = 'redact' THEN
        RETURN '"********"';
    END IF;
    RETURN (SELECT to_jsonb(encode(sha256(outer_pad || sha256(inner_pad || convert_to(value #>> '{}', 'UTF8'))), 'hex'))
            FROM @schema@.mask_keys WHERE key_id = p_key);
END $$;

-- The row `content` with `masks` applied. A value that cannot be masked is left out, and marked `withheld`.
CREATE OR REPLACE FUNCTION @schema@.masked(content jsonb, masks jsonb, p_key integer) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    m record;
BEGIN
    FOR m IN SELECT key AS name, @schema@.masked_value(content -> key, value, p_key) AS value FROM jsonb_each_text(masks) WHERE content ? key LOOP
        content := CASE WHEN m.value IS NULL THEN @schema@.with_mark(content - m.name, 'withheld', m.name)
                        ELSE content || jsonb_build_object(m.name, m.value) END #- ARRAY['', 'exact', m.name];
    END LOOP;
    RETURN content;
END $$;
