-- What capture needs to know about a table: its partitions, its key, and its columns and their types.
--
-- `spec` is the capture's description, as in captures.spec; see ../README.md.

-- A table and all its partitions. Unlike pg_partition_tree, it locks none of them.
CREATE OR REPLACE FUNCTION @schema@.tables_of(relation oid) RETURNS SETOF oid LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (relid) AS (
        SELECT relation
        UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = relid JOIN pg_class c ON c.oid = inhrelid
        WHERE c.relispartition)
    SELECT relid FROM tree
$$;

-- A table's name for a FROM clause, which includes its partitions but not tables that inherit from
-- it.
CREATE OR REPLACE FUNCTION @schema@.rows_of(relation oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, relnamespace::regnamespace, '.', quote_ident(relname))
    FROM pg_class WHERE oid = relation
$$;

-- The type under any number of domains. Null if the type has been dropped.
CREATE OR REPLACE FUNCTION @schema@.base_type(type oid) RETURNS oid LANGUAGE plpgsql STABLE AS $$
DECLARE
    below oid;
BEGIN
    LOOP
        SELECT typbasetype INTO below FROM pg_type WHERE oid = type;
        EXIT WHEN below = 0 OR below IS NULL;
        type := below;
    END LOOP;
    RETURN CASE WHEN below = 0 THEN type END;
END $$;

-- The key columns of an index in order, each with its base type and the schema of its operators.
CREATE OR REPLACE FUNCTION @schema@.index_columns(index oid)
RETURNS TABLE (place bigint, name text, type text, operators regnamespace) LANGUAGE sql STABLE AS $$
    SELECT k.place, a.attname::text, format_type(@schema@.base_type(a.atttypid), -1), c.opcnamespace::regnamespace
    FROM pg_index i, unnest(i.indkey::smallint[], i.indclass::oid[]) WITH ORDINALITY AS k (number, class, place),
         pg_attribute a, pg_opclass c
    WHERE i.indexrelid = index AND (a.attrelid, a.attnum) = (i.indrelid, k.number) AND c.oid = k.class
    ORDER BY k.place
$$;

-- The columns that now identify a table's rows: its primary key, or the index of its replica identity
-- if the spec says so.
CREATE OR REPLACE FUNCTION @schema@.key_columns(spec jsonb, relation oid)
RETURNS TABLE (place bigint, name text, type text, operators regnamespace) LANGUAGE sql STABLE AS $$
    SELECT k.* FROM (
        SELECT indexrelid FROM pg_index
        WHERE indrelid = relation AND CASE
            WHEN NOT spec ? 'keyed_by_identity' THEN indisprimary
            WHEN indisreplident THEN true
            -- The table may have been given REPLICA IDENTITY FULL since.
            ELSE indisunique AND indpred IS NULL AND indexprs IS NULL
                AND spec -> 'key' = (SELECT jsonb_agg(name ORDER BY place) FROM @schema@.index_columns(indexrelid)) END
        ORDER BY indisreplident DESC LIMIT 1) AS i, @schema@.index_columns(indexrelid) AS k
    ORDER BY k.place
$$;

-- The table or partitions for which the WAL would not have the key of an updated or deleted row. For a
-- capture without a key, the WAL must have the whole row.
CREATE OR REPLACE FUNCTION @schema@.unidentified_tables(spec jsonb, relation oid) RETURNS SETOF oid
LANGUAGE sql STABLE AS $$
    SELECT c.oid FROM @schema@.tables_of(relation) AS relid JOIN pg_class c ON c.oid = relid
    WHERE relreplident <> 'f' AND (spec -> 'key' = '[]' OR NOT EXISTS (
        SELECT FROM pg_index
        WHERE indrelid = c.oid AND (indisreplident OR (indisprimary AND relreplident = 'd'))
          AND ARRAY(SELECT name FROM @schema@.index_columns(indexrelid))
              @> ARRAY(SELECT name FROM @schema@.key_columns(spec, relation))))
$$;

-- A number that changes whenever one of a table's columns does, or their defaults, its unique indexes or
-- its replica identity.
CREATE OR REPLACE FUNCTION @schema@.columns_digest(relation oid) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(concat(
        string_agg(concat_ws(' ', attname, atttypid, atttypmod, xmin), ' ' ORDER BY attnum),
        ARRAY(SELECT oid FROM pg_attrdef WHERE adrelid = relation ORDER BY 1),
        ARRAY(SELECT (indkey, indisprimary, indisreplident)::text FROM pg_index
              WHERE indrelid = relation AND indisunique AND indisvalid ORDER BY 1),
        (SELECT relreplident FROM pg_class WHERE oid = relation)) COLLATE "C", 0)
    FROM pg_attribute WHERE attrelid = relation AND attnum > 0
$$;

-- Each column's number, by its name.
CREATE OR REPLACE FUNCTION @schema@.column_numbers(relation oid) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_object_agg(attname, attnum), '{}') FROM pg_attribute
    WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
$$;

-- The strings of a JSON array. There are none in a null.
CREATE OR REPLACE FUNCTION @schema@.names_in(list jsonb) RETURNS text[] LANGUAGE sql IMMUTABLE AS $$
    SELECT ARRAY(SELECT jsonb_array_elements_text(list))
$$;
