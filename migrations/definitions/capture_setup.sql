-- Adding, changing and removing captures.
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
        'name', t.nspname || '.' || t.relname, 'schema', t.nspname, 'table', t.relname, 'key', keys, 'columns', @schema@.column_numbers(relation),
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

-- Like capture_spec, for `options` with any of `outbox`, `headers`, `exclude`, `include`, `mask` and `mask_key`.
-- They are as in a spec, except that `outbox` need only have the roles whose columns have other names.
CREATE OR REPLACE FUNCTION @schema@.requested_spec(relation regclass, logical boolean, options jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
DECLARE
    spec    jsonb := @schema@.capture_spec(relation, logical, options -> 'outbox', @schema@.names_in(options -> 'exclude'));
    keys    text[] := @schema@.names_in(spec -> 'key');
    problem text;
BEGIN
    spec := spec || jsonb_strip_nulls(jsonb_build_object(
        'include', (SELECT jsonb_agg(DISTINCT name) FROM jsonb_array_elements_text(options -> 'include') AS name),
        'mask', nullif(options -> 'mask', '{}'), 'mask_key', options -> 'mask_key', 'headers', nullif(options -> 'headers', '{}')));
    problem := coalesce(
        CASE WHEN spec ? 'outbox' AND spec ?| '{exclude,include,mask}' THEN 'an outbox''s columns cannot be left out or masked'
             WHEN spec ? 'headers' AND NOT spec ? 'outbox' THEN 'only an outbox''s columns can become headers'
             WHEN spec ?& '{exclude,include}' THEN 'give either the columns to include or those to exclude'
             WHEN options ? 'include' AND NOT spec ? 'include' THEN 'the list of columns to include is empty' END,
        (SELECT format(E'a column of its key cannot be left out\nhint: include %I, and mask it by hash if it is private', min(name))
         FROM unnest(keys) AS name WHERE NOT spec -> 'include' ? name HAVING count(*) > 0),
        (SELECT min(CASE WHEN (value IN ('hash', 'null', 'redact')) IS NOT true THEN format('the mask of %I is not hash, null or redact', key)
                         WHEN value <> 'hash' AND key = ANY (keys) THEN format('%I is in its key, which can be masked only by hash', key) END)
         FROM jsonb_each_text(spec -> 'mask')),
        (SELECT min(CASE WHEN key IN ('', 'id') OR key LIKE 'courier-%' THEN format('the header name %L is reserved', key)
                         WHEN value = spec #>> '{outbox,payload}' THEN 'the payload cannot also be a header'
                         WHEN attnum IS NULL THEN format('it has no column %I for the header %s', value, key)
                         WHEN logical AND attgenerated <> '' THEN format('%I is generated, and so is not in the WAL', value) END)
         FROM jsonb_each_text(spec -> 'headers') LEFT JOIN pg_attribute ON attrelid = relation AND attname = value AND attnum > 0));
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
    UPDATE @schema@.captures
    SET watched = @schema@.watched_state(c),
        is_backfilled = (SELECT sum(pg_relation_size(relid)) = 0 FROM @schema@.tables_of(p_relation) AS relid)
    WHERE name = c.name;
END $$;

-- Gives a capture the column options of the spec `wanted`. No change is missed: each has either the old
-- options or the new ones, and every change that commits after this has the new ones.
CREATE OR REPLACE FUNCTION @schema@.change_capture(p_name text, wanted jsonb) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    options CONSTANT text[] := '{outbox,payload_type,headers,exclude,include,mask,mask_key}';
    c       @schema@.captures;
    changed jsonb;
    cause   text;
BEGIN
    SELECT * INTO STRICT c FROM @schema@.captures WHERE name = p_name;
    IF (c.spec ? 'outbox') <> (wanted ? 'outbox') THEN
        PERFORM @schema@.refuse(format(E'cannot change %s between a table and an outbox\nhint: remove its capture first', c.name));
    END IF;
    changed := @schema@.renumbered(
        (c.spec - options) || coalesce((SELECT jsonb_object_agg(key, value) FROM jsonb_each(wanted) WHERE key = ANY (options)), '{}'),
        c.relation);
    IF changed = c.spec THEN
        RETURN;
    END IF;
    c.spec := changed;
    IF c.via = 'trigger' THEN
        EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', @schema@.rows_of(c.relation));
        -- Replacing the triggers would hide that they were off.
        cause := CASE WHEN @schema@.is_attached(c) THEN @schema@.missed_changes(c, @schema@.watched_state(c))
                      ELSE 'its trigger was disabled or dropped' END;
        PERFORM @schema@.create_triggers(c);
        c.watched := @schema@.watched_state(c);
    ELSE
        -- When the relay reads this, it asks for the table's description again.
        PERFORM pg_logical_emit_message(true, 'pgcourier columns', c.relation::oid::text);
    END IF;
    UPDATE @schema@.captures SET spec = c.spec, watched = c.watched, gap = gap OR cause IS NOT NULL, gap_cause = coalesce(cause, gap_cause)
    WHERE name = p_name;
END $$;

-- Adds or changes a table's capture for the configuration's section `p_section`.
CREATE OR REPLACE FUNCTION @schema@.declare_capture(p_section text, p_relation regclass, p_via text, p_spec jsonb, p_stores_text boolean)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM @schema@.change_capture(name, p_spec) FROM @schema@.captures WHERE relation = p_relation;
    IF NOT FOUND THEN
        PERFORM @schema@.add_capture(p_relation, p_via, p_spec);
    END IF;
    UPDATE @schema@.captures SET section = p_section, stores_text = p_stores_text WHERE relation = p_relation;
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

-- The two functions that an application's own migrations call; see docs/capture-setup.md.

-- Captures a table by trigger, or gives its capture these options. Returns the capture's name.
CREATE OR REPLACE FUNCTION @schema@.capture(
    relation regclass, exclude text[] DEFAULT NULL, include text[] DEFAULT NULL, mask jsonb DEFAULT NULL, mask_key text DEFAULT NULL,
    outbox boolean DEFAULT false, columns jsonb DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS text LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
#variable_conflict use_variable
DECLARE
    c    @schema@.captures;
    spec jsonb;
BEGIN
    IF relation IS NULL OR array_position(exclude || include, NULL) IS NOT NULL OR mask @? '$.* ? (@ == null)' THEN
        PERFORM @schema@.refuse('the table, a column''s name and a mask cannot be null; for the mask null, write "null"');
    ELSIF EXISTS (SELECT FROM unnest(ARRAY[mask, columns, headers]) AS given WHERE jsonb_typeof(given) <> 'object') THEN
        PERFORM @schema@.refuse('mask, columns and headers must be JSON objects');
    ELSIF columns - '{id,aggregatetype,aggregateid,type,payload}'::text[] <> '{}' OR (columns IS NOT NULL AND outbox IS NOT true) THEN
        PERFORM @schema@.refuse('columns is for an outbox, and names its id, aggregatetype, aggregateid, type or payload');
    ELSIF mask_key = '' THEN
        PERFORM @schema@.refuse('mask_key is empty');
    END IF;
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('capture'));
    -- A migration that drops a table and creates it again leaves this behind.
    PERFORM @schema@.remove_capture(name) FROM @schema@.captures gone
    WHERE via = 'trigger' AND NOT EXISTS (SELECT FROM pg_class WHERE oid = gone.relation)
      AND name = (SELECT nspname || '.' || relname FROM pg_class t JOIN pg_namespace n ON n.oid = relnamespace WHERE t.oid = capture.relation);
    SELECT * INTO c FROM @schema@.captures k WHERE k.relation = capture.relation;
    IF c.section IS NOT NULL THEN
        PERFORM @schema@.refuse(format(E'%s is declared in [captures.%s]\nhint: change it in the configuration', c.name, c.section));
    END IF;
    spec := @schema@.requested_spec(relation, c.via IS NOT DISTINCT FROM 'logical', jsonb_strip_nulls(jsonb_build_object(
        'exclude', exclude, 'include', include, 'mask', mask, 'headers', headers,
        'outbox', CASE WHEN outbox THEN coalesce(columns, '{}') END,
        'mask_key', CASE WHEN mask @? '$.* ? (@ == "hash")' THEN @schema@.store_mask_key(convert_to(mask_key, 'UTF8')) END)));
    IF c.name IS NOT NULL THEN
        PERFORM @schema@.change_capture(c.name, spec);
    ELSIF EXISTS (SELECT FROM @schema@.captures WHERE name = spec ->> 'name') THEN
        PERFORM @schema@.refuse(format(E'the name %s is taken by the capture of another table\nhint: remove that capture first', spec ->> 'name'));
    ELSE
        PERFORM @schema@.add_capture(relation, 'trigger', spec);
    END IF;
    RETURN coalesce(c.name, spec ->> 'name');
END $$;

-- Stops capturing a table by trigger. Returns false if it was not captured.
CREATE OR REPLACE FUNCTION @schema@.stop_capture(relation regclass) RETURNS boolean
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c @schema@.captures;
BEGIN
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('capture'));
    SELECT * INTO c FROM @schema@.captures k WHERE k.relation = stop_capture.relation;
    IF c.via = 'logical' THEN
        PERFORM @schema@.refuse(format(E'%s is captured from the WAL\nhint: run pgcourier capture remove', c.name));
    ELSIF c.name IS NOT NULL THEN
        PERFORM @schema@.remove_capture(c.name);
    END IF;
    RETURN c.name IS NOT NULL;
END $$;
