-- Adding and removing captures.
--
-- These functions run with the caller's privileges and the caller's lock_timeout. The command calls
-- each as a single statement, and tries again if writers held the lock for too long.

-- The part of a spec that says which column of an outbox plays which role, and the payload's type.
CREATE OR REPLACE FUNCTION @schema@.outbox_spec(relation regclass, columns jsonb) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    roles jsonb := '{}';
    role  text;
    named text;
    kind  text;
BEGIN
    FOREACH role IN ARRAY ARRAY['id', 'aggregatetype', 'aggregateid', 'type', 'payload'] LOOP
        SELECT attname, CASE WHEN base IN ('json'::regtype, 'jsonb'::regtype) THEN 'json'
                             ELSE @schema@.payload_type(base) END
        INTO named, kind
        FROM pg_attribute, @schema@.base_type(atttypid) AS base
        WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped AND attname = coalesce(columns ->> role, role);
        IF FOUND THEN
            roles := roles || jsonb_build_object(role, named);
        ELSIF role <> 'type' OR columns ? role THEN
            PERFORM @schema@.refuse(format(E'%s has no column %I\nhint: name the right one with --column %s=NAME',
                                           relation, coalesce(columns ->> role, role), role));
        END IF;
    END LOOP;
    RETURN jsonb_build_object('outbox', roles, 'payload_type', kind);
END $$;

-- Checks that a table can be captured, and returns its spec. `outbox` is null for an ordinary
-- table. For an outbox it maps roles to column names, where the two differ.
CREATE OR REPLACE FUNCTION @schema@.capture_spec(relation regclass, logical boolean, outbox jsonb, exclude text[])
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    t        record;
    tree     oid[] := ARRAY(SELECT relid FROM pg_partition_tree(relation)) || relation::oid;
    keys     text[] := ARRAY(SELECT name FROM @schema@.key_columns('{}', relation));
    identity text[] := ARRAY(SELECT name FROM @schema@.key_columns('{"keyed_by_identity": true}', relation));
    numbers  jsonb := (SELECT jsonb_object_agg(attname, attnum) FROM pg_attribute
                       WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped);
    spec     jsonb := '{}';
    problem  text;
BEGIN
    SELECT c.*, n.nspname INTO t FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = relation;
    -- The WAL has only the replica identity of a deleted row, so that must do if it lacks the primary key.
    IF identity <> '{}' AND (keys = '{}' OR (logical AND outbox IS NULL AND NOT identity @> keys)) THEN
        keys := identity;
        spec := '{"keyed_by_identity": true}';
    END IF;
    spec := spec || jsonb_strip_nulls(jsonb_build_object(
        'name', t.nspname || '.' || t.relname, 'schema', t.nspname, 'table', t.relname, 'key', keys, 'columns', numbers,
        'last_column', t.relnatts, 'exclude', (SELECT jsonb_agg(DISTINCT e) FROM unnest(exclude) AS e)));
    problem := CASE
        WHEN t.relkind NOT IN ('r', 'p') OR t.relpersistence = 't' THEN 'it is not an ordinary table'
        WHEN t.relnamespace = '@schema@'::regnamespace THEN 'it is one of pgcourier''s own'
        WHEN t.relispartition THEN format(E'it is a partition\nhint: capture %s', pg_partition_root(relation))
        WHEN NOT pg_has_role(t.relowner, 'USAGE')
            THEN format(E'only its owner may do that\nhint: run GRANT %s TO %I', t.relowner::regrole, current_user)
        WHEN getdatabaseencoding() = 'SQL_ASCII' THEN 'the database''s encoding is SQL_ASCII, so its text need not be readable'
        WHEN row_security_active(relation)
            THEN format(E'its row-level security hides rows from this role\nhint: run ALTER ROLE %I BYPASSRLS', current_user)
        WHEN outbox IS NULL AND EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND indisprimary AND NOT indimmediate)
            THEN 'its primary key is deferrable, so two rows can be on one channel at once'
        WHEN keys && exclude THEN 'a column of its key cannot be left out'
        WHEN NOT coalesce(numbers, '{}') ?& exclude
            THEN format('it has no column %I', (SELECT min(e) FROM unnest(exclude) AS e WHERE NOT coalesce(numbers ? e, false)))
        WHEN NOT logical THEN NULL
        WHEN EXISTS (SELECT FROM pg_class WHERE oid = ANY (tree) AND relpersistence <> 'p')
            THEN E'it is unlogged\nhint: use --via trigger'
        -- PostgreSQL fails every UPDATE of a table that is in a publication and has no replica
        -- identity.
        WHEN outbox IS NOT NULL THEN NULL
        WHEN t.relkind = 'p' AND NOT EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND indisprimary)
            THEN E'it has no primary key, so a new partition would have no replica identity, and its updates would fail\n'
                 'hint: use --via trigger'
        WHEN keys <> '{}' AND EXISTS (SELECT FROM @schema@.unidentified_tables(spec, relation))
            THEN E'its replica identity, or a partition''s, does not have its key\n'
                 'hint: run ALTER TABLE ... REPLICA IDENTITY DEFAULT, or use --via trigger'
    END;
    IF problem IS NULL AND outbox IS NOT NULL THEN
        spec := spec || @schema@.outbox_spec(relation, outbox);
        keys := ARRAY(SELECT value FROM jsonb_each_text(spec -> 'outbox'));
    END IF;
    -- Generated columns are not in the WAL. PostgreSQL 18 also fails every UPDATE of a published table
    -- that has one together with REPLICA IDENTITY FULL.
    IF problem IS NULL AND logical AND EXISTS (
        SELECT FROM pg_attribute a JOIN pg_class c ON c.oid = a.attrelid
        WHERE c.oid = ANY (tree) AND attgenerated <> '' AND NOT attisdropped AND (attname = ANY (keys) OR (
            outbox IS NULL AND (relreplident = 'f' OR keys = '{}') AND current_setting('server_version_num')::integer >= 180000))
    ) THEN
        problem := E'a column that identifies its rows is generated, and so is not in the WAL\nhint: use --via trigger';
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM @schema@.refuse(format('cannot capture %s: %s', relation, problem));
    END IF;
    RETURN spec;
END $$;

-- The statements that remove a table's capture triggers, and take it out of our publications.
CREATE OR REPLACE FUNCTION @schema@.detaching_statements(relation regclass) RETURNS SETOF text LANGUAGE sql STABLE AS $$
    SELECT format('DROP TRIGGER %I ON %s', tgname, relation) FROM pg_trigger t JOIN pg_proc f ON f.oid = tgfoid
    WHERE tgrelid = relation AND tgparentid = 0 AND pronamespace = '@schema@'::regnamespace AND starts_with(proname, 'capture_change')
    UNION ALL
    SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, relation)
    FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
    WHERE prrelid = relation AND pubname IN (@schema@.capture_publication(true), @schema@.capture_publication(false))
$$;

-- Starts capturing a table, by adding it to a publication or by creating triggers.
CREATE OR REPLACE FUNCTION @schema@.add_capture(p_relation regclass, p_via text, p_spec jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    c         @schema@.captures;
    statement text;
BEGIN
    INSERT INTO @schema@.captures (name, relation, via, spec) VALUES (p_spec ->> 'name', p_relation, p_via, p_spec) RETURNING * INTO c;
    -- Wait for current writers, so that none can write before the capture starts and commit after it.
    EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', @schema@.rows_of(p_relation));
    -- A dump of only the schema keeps these, but not the row in `captures`.
    FOR statement IN SELECT * FROM @schema@.detaching_statements(p_relation) LOOP
        EXECUTE statement;
    END LOOP;
    IF p_via = 'trigger' THEN
        PERFORM @schema@.create_triggers(c);
    ELSE
        PERFORM @schema@.ensure_identity(c);
        EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', @schema@.capture_publication(p_spec ? 'outbox'), p_relation);
    END IF;
    UPDATE @schema@.captures SET watched = @schema@.watched_state(c) WHERE name = c.name;
END $$;

-- Stops capturing a table, and undoes what add_capture did. The replica identity stays, since another
-- publication may depend on it by now. So do the column types, which describe messages in the stream.
CREATE OR REPLACE FUNCTION @schema@.remove_capture(p_name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gone      @schema@.captures;
    statement text;
BEGIN
    DELETE FROM @schema@.captures WHERE name = p_name RETURNING * INTO gone;
    FOR statement IN
        SELECT * FROM @schema@.detaching_statements(gone.relation)
        UNION ALL
        -- The first release granted this to the table's owner.
        SELECT format('REVOKE ALL ON FUNCTION @schema@.capture_change FROM %s', grantee::regrole)
        FROM pg_proc, aclexplode(proacl)
        WHERE oid = '@schema@.capture_change'::regproc AND grantee NOT IN (0, proowner) AND grantee NOT IN (
            SELECT relowner FROM @schema@.captures JOIN pg_class t ON t.oid = relation WHERE via = 'trigger')
    LOOP
        EXECUTE statement;
    END LOOP;
    BEGIN
        EXECUTE format('DROP FUNCTION %s', @schema@.trigger_function(p_name));
    EXCEPTION WHEN undefined_function OR dependent_objects_still_exist THEN
        NULL;
    END;
END $$;
