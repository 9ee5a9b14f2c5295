-- Adding, backfilling and removing captures.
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
                             WHEN base = 'bytea'::regtype THEN 'bytes'
                             WHEN typcategory = 'S' THEN 'text' END
        INTO named, kind
        FROM pg_attribute JOIN pg_type t ON t.oid = atttypid, coalesce(nullif(typbasetype, 0), t.oid) AS base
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

-- Whether the WAL has the primary key of every changed row, in the table and in all its partitions.
CREATE OR REPLACE FUNCTION @schema@.is_identified(relation regclass) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT bool_and(relreplident = 'f' OR EXISTS (
        SELECT FROM pg_index WHERE indrelid = c.oid AND indisprimary AND (relreplident = 'd' OR indisreplident)))
    FROM pg_class c WHERE oid = ANY (ARRAY(SELECT relid::oid FROM pg_partition_tree(relation)) || relation::oid)
$$;

-- Checks that a table can be captured, and returns its spec. `outbox` is null for an ordinary
-- table. For an outbox it maps roles to column names, where the two differ.
CREATE OR REPLACE FUNCTION @schema@.capture_spec(relation regclass, logical boolean, outbox jsonb, exclude text[])
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    t       record;
    tree    oid[] := ARRAY(SELECT relid FROM pg_partition_tree(relation)) || relation::oid;
    keys    text[] := ARRAY(SELECT name FROM @schema@.key_columns(relation));
    numbers jsonb := (SELECT jsonb_object_agg(attname, attnum) FROM pg_attribute
                      WHERE attrelid = relation AND attnum > 0 AND NOT attisdropped);
    spec    jsonb;
    problem text;
BEGIN
    SELECT c.*, n.nspname INTO t FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = relation;
    spec := jsonb_strip_nulls(jsonb_build_object(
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
        WHEN outbox IS NULL AND keys = '{}'
            THEN E'it has no primary key, which names each row''s channel\nhint: add one with ALTER TABLE ... ADD PRIMARY KEY'
        WHEN outbox IS NULL AND EXISTS (SELECT FROM pg_index WHERE indrelid = relation AND indisprimary AND NOT indimmediate)
            THEN 'its primary key is deferrable, so two rows can be on one channel at once'
        WHEN keys && exclude THEN 'a column of the primary key cannot be left out'
        WHEN NOT coalesce(numbers, '{}') ?& exclude
            THEN format('it has no column %I', (SELECT min(e) FROM unnest(exclude) AS e WHERE NOT coalesce(numbers ? e, false)))
        WHEN NOT logical THEN NULL
        WHEN EXISTS (SELECT FROM pg_class WHERE oid = ANY (tree) AND relpersistence <> 'p')
            THEN E'it is unlogged\nhint: use --via trigger'
        -- PostgreSQL fails every UPDATE of a table that is in a publication and has no replica
        -- identity.
        WHEN outbox IS NULL AND NOT @schema@.is_identified(relation)
            THEN E'its replica identity, or a partition''s, is not the primary key\n'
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
            outbox IS NULL AND relreplident = 'f' AND current_setting('server_version_num')::integer >= 180000))
    ) THEN
        problem := E'a column that identifies its rows is generated, and so is not in the WAL\nhint: use --via trigger';
    END IF;
    IF problem IS NOT NULL THEN
        PERFORM @schema@.refuse(format('cannot capture %s: %s', relation, problem));
    END IF;
    RETURN spec;
END $$;

-- The name of a capture's trigger. Triggers fire in the order of their names, so the "!" makes this
-- one fire before any other can change the row again.
CREATE OR REPLACE FUNCTION @schema@.capture_trigger(suffix text) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT '!pgcourier ' || btrim('@schema@', '"') || suffix
$$;

-- Starts capturing a table, by adding it to a publication or by creating triggers.
CREATE OR REPLACE FUNCTION @schema@.add_capture(p_relation regclass, p_via text, p_spec jsonb) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    outbox boolean := p_spec ? 'outbox';
    name   text;
    events text;
    undo   text;
BEGIN
    INSERT INTO @schema@.captures AS c (name, relation, via, spec) VALUES (p_spec ->> 'name', p_relation, p_via, p_spec);
    -- Wait for current writers, so that none can write before the capture starts and commit after it.
    EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', @schema@.rows_of(p_relation));
    -- A dump of only the schema keeps these, but not the row in `captures`.
    FOR undo IN
        SELECT format('DROP TRIGGER %I ON %s', tgname, p_relation) FROM pg_trigger
        WHERE tgrelid = p_relation AND tgfoid = '@schema@.capture_change'::regproc AND tgparentid = 0
        UNION ALL
        SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, p_relation)
        FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE prrelid = p_relation AND pubname IN (@schema@.capture_publication(true), @schema@.capture_publication(false))
    LOOP
        EXECUTE undo;
    END LOOP;
    IF p_via = 'logical' THEN
        EXECUTE format('ALTER PUBLICATION %I ADD TABLE ONLY %s', @schema@.capture_publication(outbox), p_relation);
        RETURN;
    END IF;
    -- A new partition gets a copy of the trigger, for which the table's owner needs this privilege.
    EXECUTE format('GRANT EXECUTE ON FUNCTION @schema@.capture_change TO %s',
                   (SELECT relowner::regrole FROM pg_class WHERE oid = p_relation));
    FOR name, events IN
        SELECT @schema@.capture_trigger(''), CASE WHEN outbox THEN 'INSERT' ELSE 'INSERT OR UPDATE OR DELETE' END
        UNION ALL SELECT @schema@.capture_trigger(' truncate'), 'TRUNCATE' WHERE NOT outbox
    LOOP
        EXECUTE format('CREATE TRIGGER %I AFTER %s ON %s FOR EACH %s EXECUTE FUNCTION @schema@.capture_change(%L)',
                       name, events, p_relation, CASE WHEN events = 'TRUNCATE' THEN 'STATEMENT' ELSE 'ROW' END, p_spec);
        EXECUTE format('ALTER TABLE %s ENABLE ALWAYS TRIGGER %I', p_relation, name);
    END LOOP;
END $$;

-- Stops capturing a table, and undoes what add_capture did.
CREATE OR REPLACE FUNCTION @schema@.remove_capture(p_name text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    gone      @schema@.captures;
    statement text;
BEGIN
    DELETE FROM @schema@.captures WHERE name = p_name RETURNING * INTO gone;
    FOR statement IN
        SELECT format('DROP TRIGGER %I ON %s', tgname, gone.relation) FROM pg_trigger
        WHERE tgrelid = gone.relation AND tgfoid = '@schema@.capture_change'::regproc
        UNION ALL
        SELECT format('ALTER PUBLICATION %I DROP TABLE ONLY %s', pubname, gone.relation)
        FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE prrelid = gone.relation AND pubname = @schema@.capture_publication(gone.spec ? 'outbox')
        UNION ALL
        SELECT format('REVOKE ALL ON FUNCTION @schema@.capture_change FROM %s', grantee::regrole)
        FROM pg_proc, aclexplode(proacl)
        WHERE oid = '@schema@.capture_change'::regproc AND grantee NOT IN (0, proowner) AND grantee NOT IN (
            SELECT relowner FROM @schema@.captures JOIN pg_class t ON t.oid = relation WHERE via = 'trigger')
    LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- Prepares for creating the replication slot. Returns the name to create it with, or null if a
-- working slot exists. The publications are created here because they must be older than the slot.
CREATE OR REPLACE FUNCTION @schema@.plan_capture_slot() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    outbox boolean;
    slot   text := 'pgcourier_capture_' || left(replace(gen_random_uuid()::text, '-', ''), 12);
    intact boolean := EXISTS (SELECT FROM @schema@.capture_slot_state WHERE NOT lost);
BEGIN
    FOREACH outbox IN ARRAY ARRAY[true, false] LOOP
        CONTINUE WHEN EXISTS (SELECT FROM pg_publication WHERE pubname = @schema@.capture_publication(outbox));
        intact := false;
        EXECUTE format('CREATE PUBLICATION %I WITH (publish = %L, publish_via_partition_root)',
                       @schema@.capture_publication(outbox),
                       CASE WHEN outbox THEN 'insert' ELSE 'insert, update, delete, truncate' END);
    END LOOP;
    IF intact THEN
        RETURN NULL;
    END IF;
    PERFORM pg_drop_replication_slot(name) FROM @schema@.capture_slot_state WHERE confirmed_flush_lsn IS NOT NULL;
    UPDATE @schema@.captures SET gap = true, backfill_until = NULL WHERE via = 'logical';
    DELETE FROM @schema@.capture_slot;
    INSERT INTO @schema@.capture_slot (name) VALUES (slot);
    RETURN slot;
END $$;

-- Drops the slot and the publications if no logical capture is left.
CREATE OR REPLACE FUNCTION @schema@.retire_capture_slot() RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM @schema@.captures WHERE via = 'logical') THEN
        PERFORM pg_drop_replication_slot(name) FROM @schema@.capture_slot_state WHERE confirmed_flush_lsn IS NOT NULL;
        DELETE FROM @schema@.capture_slot;
        EXECUTE format('DROP PUBLICATION IF EXISTS %I, %I',
                       @schema@.capture_publication(true), @schema@.capture_publication(false));
    END IF;
END $$;

-- Publishes the next existing rows of a table: up to `size` rows or 500 kB. Starts a backfill if
-- none is under way. Returns how many rows the backfill has published so far, and whether it is
-- finished.
--
-- The rows stay locked from the read until they are published. Otherwise the application could
-- update a row in between, and the stale copy would be published after the update. With logical
-- capture the rows are sent through the WAL, so that they are ordered with the changes.
--
-- A step of several rows fails at once if one is locked. Only a step of one row waits, and it holds
-- no other row, so the application can never be the victim of a deadlock with a backfill.
CREATE OR REPLACE FUNCTION @schema@.backfill_step(p_name text, size integer, OUT published bigint, OUT done boolean)
LANGUAGE plpgsql SET row_security = off SET lock_timeout = '200ms' SET jit = off SET enable_sort = off
@row_text_settings@ AS $$
DECLARE
    c        @schema@.captures;
    k        record;
    last     text[];
    contents jsonb[];
BEGIN
    SELECT * INTO STRICT c FROM @schema@.captures WHERE name = p_name FOR UPDATE;
    SELECT @schema@.rows_of(c.relation) AS rows,
           string_agg(format('t.%I::%s', name, type), ', ' ORDER BY place) AS columns,
           string_agg(format('t.%I::%s DESC', name, type), ', ' ORDER BY place) AS backwards,
           string_agg(format('t.%I::text', name), ', ' ORDER BY place) AS texts,
           string_agg(format('$1[%s]::%s', place, type), ', ' ORDER BY place) AS low,
           string_agg(format('$2[%s]::%s', place, type), ', ' ORDER BY place) AS high
    INTO k FROM @schema@.key_columns(c.relation);
    IF k.columns IS NULL THEN
        PERFORM @schema@.refuse(format('cannot backfill %s: it has no primary key to go by', c.relation));
    ELSIF c.backfill_until IS NULL THEN
        EXECUTE format('SELECT ARRAY[%s] FROM %s t ORDER BY %s LIMIT 1', k.texts, k.rows, k.backwards) INTO c.backfill_until;
        c.backfill_after := NULL;
        c.backfilled := 0;
    END IF;
    k.low := CASE WHEN c.backfill_after IS NULL THEN 'true' ELSE format('(%s) > (%s)', k.columns, k.low) END;
    EXECUTE format(
        'SELECT key FROM (
             SELECT *, row_number() OVER () AS place, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) AS total
             FROM (SELECT ARRAY[%s] AS key, octet_length(t.*::text) AS bytes FROM %3$s t
                   WHERE %4$s AND (%2$s) <= (%5$s) ORDER BY %2$s LIMIT %6$s) AS next
         ) AS sized WHERE total - bytes < 500000 ORDER BY place DESC LIMIT 1',
        k.texts, k.columns, k.rows, k.low, k.high, size) INTO last USING c.backfill_after, c.backfill_until;
    EXECUTE format(
        'SELECT ARRAY(SELECT @schema@.json_of(t.*) FROM %s t WHERE %s AND (%s) %s (%s) ORDER BY %3$s FOR SHARE %6$s)',
        k.rows, k.low, k.columns, CASE WHEN size = 1 THEN '=' ELSE '<=' END, k.high, CASE WHEN size > 1 THEN 'NOWAIT' END)
    INTO contents USING c.backfill_after, last;

    IF c.via = 'logical' THEN
        PERFORM pg_logical_emit_message(true, concat((SELECT secret FROM @schema@.capture_slot), ' ', c.relation::oid),
                                        convert_to((content - @schema@.excluded(c.spec, c.relation, content))::text, 'UTF8'))
        FROM unnest(contents) AS content;
    ELSE
        PERFORM @schema@.append_changes(c.spec, c.relation, ARRAY(
            SELECT ROW('r', NULL, content, @schema@.this_transaction())::@schema@.change FROM unnest(contents) AS content));
    END IF;
    published := c.backfilled + cardinality(contents);
    done := last IS NULL;
    UPDATE @schema@.captures
    SET backfilled = published, backfill_after = last, gap = gap AND NOT done,
        backfill_until = CASE WHEN NOT done THEN c.backfill_until END
    WHERE name = p_name;
END $$;

-- A table and all its partitions. Unlike pg_partition_tree, it locks none of them.
CREATE OR REPLACE FUNCTION @schema@.tables_of(relation oid) RETURNS SETOF oid LANGUAGE sql STABLE AS $$
    WITH RECURSIVE tree (relid) AS (
        SELECT relation
        UNION ALL SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = relid JOIN pg_class c ON c.oid = inhrelid
        WHERE c.relispartition)
    SELECT relid FROM tree
$$;

-- Each capture, and what is wrong with it if anything, for `status` and `capture list`.
CREATE OR REPLACE VIEW @schema@.capture_states AS
    SELECT c.name, CASE WHEN c.spec ? 'outbox' THEN 'outbox' ELSE 'table' END AS kind, c.via,
           CASE WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = c.relation) THEN 'dropped'
                WHEN c.via = 'trigger' AND EXISTS (
                    SELECT FROM @schema@.tables_of(c.relation) AS relid WHERE NOT EXISTS (
                        SELECT FROM pg_trigger
                        WHERE tgrelid = relid AND tgname = @schema@.capture_trigger('')
                          AND (tgenabled = 'A' OR (tgenabled = 'O' AND relid <> c.relation))))
                  OR c.via = 'logical' AND NOT EXISTS (
                    SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
                    WHERE prrelid = c.relation AND pubname = @schema@.capture_publication(c.spec ? 'outbox')
                      AND pubinsert AND (c.spec ? 'outbox' OR (pubupdate AND pubdelete)))
                    THEN 'detached'
                -- As when a migration builds a new table and swaps the names.
                WHEN EXISTS (
                    SELECT FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
                    WHERE n.nspname = (c.spec ->> 'schema')::name AND t.relname = (c.spec ->> 'table')::name AND t.relkind IN ('r', 'p')
                      AND t.oid NOT IN (SELECT relation FROM @schema@.captures)) THEN 'replaced'
                WHEN c.via = 'logical' AND NOT c.spec ? 'outbox' AND NOT @schema@.is_identified(c.relation) THEN 'unidentified'
                WHEN NOT c.spec ? 'outbox' AND (
                    SELECT count(*) <> jsonb_array_length(c.spec -> 'key') OR NOT bool_and(coalesce(
                        k.name = was OR to_jsonb(a.attnum) = c.spec -> 'columns' -> was, false))
                    FROM @schema@.key_columns(c.relation) k JOIN pg_attribute a ON (a.attrelid, a.attname) = (c.relation::oid, k.name),
                         LATERAL (SELECT c.spec -> 'key' ->> (k.place::integer - 1)) AS first (was)) THEN 'rekeyed'
                WHEN c.via = 'logical' AND s.lost IS NOT false THEN 'lost'
                WHEN c.backfill_until IS NOT NULL THEN 'backfilling'
                WHEN c.gap THEN 'gap'
                WHEN c.via = 'logical' AND s.active_pid IS NULL THEN 'unread'
                WHEN (SELECT misses FROM @schema@.capture_checks WHERE name = c.name) >= 3 THEN 'silent'
                ELSE 'ok' END AS state,
           c.backfilled, s.name AS slot, s.last_error,
           CASE WHEN s.restart_lsn IS NOT NULL THEN (pg_current_wal_lsn() - s.restart_lsn)::bigint END AS retained_bytes,
           c.relation::text AS relation,
           -- The options needed to add the capture again: the excluded columns by their current names,
           -- and an outbox's column mapping.
           ARRAY(SELECT name FROM unnest(@schema@.excluded(c.spec, c.relation, present)) AS name
                 WHERE present ? name) AS exclude,
           ARRAY(SELECT key || '=' || value FROM jsonb_each_text(c.spec -> 'outbox') WHERE key <> value) AS columns
    FROM @schema@.captures c LEFT JOIN @schema@.capture_slot_state s ON c.via = 'logical',
         LATERAL (SELECT jsonb_object_agg(attname, attnum) FROM pg_attribute
                  WHERE attrelid = c.relation AND attnum > 0 AND NOT attisdropped) AS now (present);
