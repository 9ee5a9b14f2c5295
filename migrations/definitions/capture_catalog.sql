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

-- The column names to leave out of `content`: those that are excluded, and any that might be an
-- excluded column under a new name.
--
-- A name that the table did not have when the capture was added is published only if its column
-- number proves it harmless: the column was added later, or is a renamed column that was not
-- excluded. A dump and restore can renumber the columns. After that, only the first of those can be
-- proved.
--
-- A name that the table did have is left out if it now has an excluded column's number, unless a restore
-- explains that: it lowers numbers, the excluded column's too, and never raises one.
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
                    SELECT FROM pg_attribute WHERE attrelid = relation AND attnum < (first -> attname::text)::smallint))))
        UNION ALL
        SELECT attname::text FROM pg_attribute, unnest(names) AS hidden
        WHERE attrelid = relation AND attnum = (first -> hidden)::smallint AND attname <> ALL (names)
          AND first ? attname AND content ? attname AND last <= (SELECT relnatts FROM pg_class WHERE oid = relation)
          AND NOT (SELECT bool_or(m.attname = hidden AND m.attnum < was) AND NOT bool_or(m.attnum > was)
                   FROM pg_attribute m, LATERAL (SELECT (first -> m.attname::text)::smallint) AS numbered (was)
                   WHERE m.attrelid = relation AND was IS NOT NULL));
END $$;

-- A number that changes whenever one of a table's columns does.
CREATE OR REPLACE FUNCTION @schema@.columns_digest(relation oid) RETURNS bigint LANGUAGE sql STABLE AS $$
    SELECT hashtextextended(string_agg(concat_ws(' ', attname, atttypid, atttypmod, xmin), ' ' ORDER BY attnum) COLLATE "C", 0)
    FROM pg_attribute WHERE attrelid = relation AND attnum > 0
$$;

-- Column types by version.
--
-- A message names its version through its source.position, so that its payload needs no new field.
-- Say version 1 is recorded at position 10, ALTER TABLE changes a type, and the next change takes
-- position 75 and records version 2. Positions 10 to 74 then have version 1. The lock that ALTER
-- TABLE takes keeps the changes of the two versions from interleaving.

-- A table's columns as capture_columns.column_types has them.
CREATE OR REPLACE FUNCTION @schema@.column_types(relation oid) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(jsonb_build_object(
               'name', attname, 'type', format_type(atttypid, atttypmod), 'nullable', NOT attnotnull) ORDER BY attnum), '[]')
    FROM pg_attribute WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped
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

-- Each capture's versions, numbered from 1, with the range of source.position that has each.
CREATE OR REPLACE VIEW @schema@.capture_versions AS
    SELECT capture, (row_number() OVER in_order)::integer AS version,
           int8range(since_position, lead(since_position) OVER in_order) AS positions, column_types AS columns
    FROM (SELECT *, lag(column_types) OVER (PARTITION BY capture ORDER BY since_position) AS earlier
          FROM @schema@.capture_columns) AS recorded
    WHERE column_types IS DISTINCT FROM earlier
    WINDOW in_order AS (PARTITION BY capture ORDER BY since_position);
