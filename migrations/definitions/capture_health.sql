-- Noticing when changes can pass a capture by, and repairing what can be repaired safely.
--
-- Some causes last, and capture_states reads them from the catalog. Others are over in a moment, such as
-- a trigger that is disabled and enabled again. For those the relay compares the catalog with what it
-- last saw, and sets captures.gap. As a last resort, check_captures looks at the table's statistics.

-- Whether the capture's triggers or its publication are still as add_capture made them.
CREATE OR REPLACE FUNCTION @schema@.is_attached(c @schema@.captures) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN c.via = 'trigger' THEN NOT EXISTS (
        SELECT FROM (SELECT relid, '' FROM @schema@.tables_of(c.relation) AS relid
                     UNION ALL SELECT c.relation, ' truncate' WHERE NOT c.spec ? 'outbox') AS needed (relid, suffix)
        WHERE NOT EXISTS (
            SELECT FROM pg_trigger WHERE tgrelid = relid AND tgname = @schema@.capture_trigger(suffix)
              AND (tgenabled = 'A' OR (tgenabled = 'O' AND relid <> c.relation))))
    ELSE EXISTS (
        SELECT FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
        WHERE prrelid = c.relation AND pubname = @schema@.capture_publication(c.spec ? 'outbox')
          AND pubinsert AND pubviaroot AND (c.spec ? 'outbox' OR (pubupdate AND pubdelete AND pubtruncate))
          -- A row filter or a column list, which PostgreSQL 14 does not have.
          AND NOT jsonb_strip_nulls(to_jsonb(r)) ?| '{prqual,prattrs}') END
$$;

-- Whether the WAL has the key of every row that changes in a captured table.
CREATE OR REPLACE FUNCTION @schema@.is_identified(relation regclass) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT EXISTS (SELECT FROM @schema@.captures c, @schema@.unidentified_tables(c.spec, c.relation) WHERE c.relation = $1)
$$;

-- The tables whose rows a query of the captured table returns, but whose changes nothing captures:
-- tables that inherit from it, and partitions that are foreign or, for the WAL, unlogged.
CREATE OR REPLACE FUNCTION @schema@.bypassing_tables(c @schema@.captures) RETURNS text[] LANGUAGE sql STABLE AS $$
    SELECT ARRAY(
        SELECT format('%s.%I', t.relnamespace::regnamespace, t.relname)
        FROM @schema@.tables_of(c.relation) AS parent JOIN pg_inherits ON inhparent = parent JOIN pg_class t ON t.oid = inhrelid
        WHERE CASE WHEN t.relispartition THEN t.relkind = 'f' OR (c.via = 'logical' AND t.relpersistence <> 'p')
                   ELSE t.oid NOT IN (SELECT relation FROM @schema@.captures) END
        ORDER BY 1)
$$;

-- The value for captures.watched. A row's xmin in the catalog changes whenever the object is altered.
CREATE OR REPLACE FUNCTION @schema@.watched_state(c @schema@.captures) RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object(
        'database', concat_ws(' ', @schema@.cluster_id(), @schema@.tables_version(), c.relation::oid),
        'name', (SELECT format('%s.%I', relnamespace::regnamespace, relname) FROM pg_class WHERE oid = c.relation),
        'columns', (SELECT jsonb_object_agg(attnum, xmin::text) FROM pg_attribute WHERE attrelid = c.relation AND attnum > 0),
        'publication', (
            SELECT concat_ws(' ', p.xmin, r.oid) FROM pg_publication p JOIN pg_publication_rel r ON r.prpubid = p.oid
            WHERE prrelid = c.relation AND pubname = @schema@.capture_publication(c.spec ? 'outbox')),
        'tables', coalesce(jsonb_object_agg(t.oid, jsonb_build_object(
            'file', t.relfilenode, 'has_rows', t.relpages > 0 OR pg_stat_get_tuples_inserted(t.oid) > 0,
            'attached', (SELECT xmin::text FROM pg_inherits WHERE inhrelid = t.oid AND t.oid <> c.relation),
            'is_logged', c.via = 'trigger' OR t.relpersistence = 'p',
            'trigger', (SELECT xmin::text FROM pg_trigger WHERE tgrelid = t.oid AND tgname = @schema@.capture_trigger('')))), '{}'))
    FROM @schema@.tables_of(c.relation) AS relid JOIN pg_class t ON t.oid = relid WHERE t.relkind = 'r'
$$;

-- Whether a partition had rows when it was attached. The first row in its file is taken to be its oldest.
--
-- If one transaction created and attached it, only that transaction's own earlier rows count. A lower
-- transaction id proves nothing then: it may be that of the transaction whose savepoint did both.
CREATE OR REPLACE FUNCTION @schema@.came_with_rows(partition oid, OUT had_rows boolean) LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'WITH RECURSIVE links AS (
             SELECT xmin AS x, cmin AS c, inhparent FROM pg_inherits WHERE inhrelid = $1
             UNION ALL SELECT i.xmin, i.cmin, i.inhparent FROM pg_inherits i JOIN links ON i.inhrelid = links.inhparent)
         SELECT bool_or((age(r.x) > age(l.x) AND age(created.xmin) > age(l.x)) OR (r.x = l.x AND r.c::text::bigint < l.c::text::bigint)) IS true
         FROM (SELECT xmin AS x, cmin AS c FROM %s LIMIT 1) AS r, links l, pg_attribute created
         WHERE (created.attrelid, created.attnum) = ($1, -1)', @schema@.rows_of(partition))
    INTO had_rows USING partition;
EXCEPTION WHEN insufficient_privilege THEN
    had_rows := pg_relation_size(partition) > 0;
END $$;

-- How changes have passed a capture by between the state in captures.watched and `now`, or null.
CREATE OR REPLACE FUNCTION @schema@.missed_changes(c @schema@.captures, now jsonb) RETURNS text LANGUAGE sql AS $$
    WITH tables AS (
        SELECT key::oid AS relid, was.value AS was, present.value AS present, was.value -> 'file' <> present.value -> 'file' AS has_new_file,
               -- VACUUM FULL and ALTER TABLE give a new file too, but they count its rows if it has an index.
               (SELECT reltuples < 0 FROM pg_class WHERE oid = key::oid) AS is_uncounted,
               (SELECT relhasindex FROM pg_class WHERE oid = key::oid) AS has_index
        FROM jsonb_each(c.watched -> 'tables') AS was FULL JOIN jsonb_each(now -> 'tables') AS present USING (key)
    ), causes AS (
        SELECT CASE
            WHEN was ->> 'trigger' <> present ->> 'trigger' THEN 'its trigger was disabled or replaced'
            WHEN was IS NULL THEN CASE WHEN @schema@.came_with_rows(relid)
                THEN format('partition %s was attached with rows in it', relid::regclass) END
            WHEN was ->> 'attached' <> present ->> 'attached' THEN format('partition %s was detached for a while', relid::regclass)
            WHEN was -> 'is_logged' <> present -> 'is_logged' THEN format('partition %s was unlogged', relid::regclass)
            WHEN c.spec ? 'outbox' THEN NULL
            WHEN has_new_file AND NOT (is_uncounted AND has_index) AND was -> 'has_rows' = 'true'
                AND NOT now -> 'columns' @> (c.watched -> 'columns')
                THEN 'ALTER TABLE has rewritten its rows'
            WHEN c.accepts_removed_partitions OR was -> 'has_rows' = 'false' THEN NULL
            WHEN present IS NULL THEN 'a partition was detached or dropped'
            -- If every partition has a new file, the whole table was truncated, which is published.
            WHEN has_new_file AND is_uncounted AND EXISTS (SELECT FROM tables WHERE NOT has_new_file)
                THEN format('partition %s was truncated', relid::regclass) END AS cause
        FROM tables
        UNION ALL SELECT 'its PostgreSQL publication was altered' WHERE c.watched ->> 'publication' <> now ->> 'publication'
        UNION ALL SELECT format('another table has taken the name %s from it, and is not captured', c.watched ->> 'name')
        WHERE c.watched -> 'name' <> now -> 'name' AND EXISTS (
            SELECT FROM pg_class WHERE format('%s.%I', relnamespace::regnamespace, relname) = c.watched ->> 'name' AND relkind IN ('r', 'p'))
    )
    -- A restore changes every oid and xmin.
    SELECT min(cause) FROM causes WHERE c.watched -> 'database' = now -> 'database'
$$;

-- Gives REPLICA IDENTITY FULL to a logical capture's table if it has no replica identity. PostgreSQL fails
-- every UPDATE and DELETE of such a table while it is in a publication.
CREATE OR REPLACE FUNCTION @schema@.ensure_identity(c @schema@.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    relation regclass;
BEGIN
    FOR relation IN
        SELECT relid FROM @schema@.unidentified_tables(c.spec, c.relation) AS relid JOIN pg_class t ON t.oid = relid
        WHERE NOT c.spec ? 'outbox' AND NOT EXISTS (
            SELECT FROM pg_index WHERE indrelid = relid AND (indisreplident OR (indisprimary AND relreplident = 'd')))
    LOOP
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', relation);
    END LOOP;
END $$;

-- Takes a table out of the publication if that makes PostgreSQL 18 fail its updates, and says so if it did.
CREATE OR REPLACE FUNCTION @schema@.detach_if_harmful(c @schema@.captures) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
    IF c.spec ? 'outbox' OR current_setting('server_version_num')::integer < 180000 OR NOT EXISTS (
        SELECT FROM @schema@.tables_of(c.relation) AS relid JOIN pg_class t ON t.oid = relid JOIN pg_attribute ON attrelid = relid
        WHERE relkind = 'r' AND relreplident = 'f' AND attgenerated <> '' AND NOT attisdropped
    ) THEN
        RETURN NULL;
    END IF;
    EXECUTE format('ALTER PUBLICATION %I DROP TABLE ONLY %s', @schema@.capture_publication(false), c.relation);
    RETURN 'PostgreSQL fails the updates of a published table that has both REPLICA IDENTITY FULL and a generated column';
END $$;

-- Looks for missed changes, and keeps a capture working and fast. The relay calls it every few seconds.
--
-- With `may_lock`, it also replaces a trigger of the first release with one written for the table. That
-- pauses writers for a moment, and misses nothing, because both triggers publish every change.
CREATE OR REPLACE FUNCTION @schema@.tend_capture(p_name text, may_lock boolean) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET lock_timeout = '40ms' SET jit = off AS $$
DECLARE
    c     @schema@.captures;
    state jsonb;
    cause text;
BEGIN
    -- A command that is adding or removing a capture holds this lock.
    IF NOT pg_try_advisory_xact_lock(@schema@.lock_key('capture')) THEN
        RETURN;
    END IF;
    SELECT * INTO c FROM @schema@.captures WHERE name = p_name AND EXISTS (SELECT FROM pg_class WHERE oid = relation);
    IF NOT FOUND OR NOT @schema@.is_attached(c) THEN
        RETURN;
    END IF;
    state := @schema@.watched_state(c);
    IF state <> c.watched THEN
        cause := @schema@.missed_changes(c, state);
    END IF;
    BEGIN
        IF c.via = 'logical' THEN
            PERFORM @schema@.ensure_identity(c);
            cause := coalesce(@schema@.detach_if_harmful(c), cause, CASE
                WHEN NOT c.spec ? 'outbox' AND NOT @schema@.is_identified(c.relation) THEN 'its replica identity did not have its key' END);
        ELSE
            PERFORM @schema@.write_trigger_function(c);
            PERFORM @schema@.grant_trigger_function(c);
            IF may_lock AND EXISTS (
                SELECT FROM pg_trigger
                WHERE tgrelid = c.relation AND tgname = @schema@.capture_trigger('') AND tgfoid = '@schema@.capture_change'::regproc
            ) THEN
                EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', @schema@.rows_of(c.relation));
                IF @schema@.watched_state(c) -> 'tables' = state -> 'tables' THEN
                    PERFORM @schema@.create_triggers(c);
                    state := @schema@.watched_state(c);
                END IF;
            END IF;
        END IF;
    EXCEPTION WHEN lock_not_available OR insufficient_privilege THEN
        NULL;
    END;
    UPDATE @schema@.captures SET watched = state, gap = gap OR cause IS NOT NULL, gap_cause = coalesce(cause, gap_cause),
        former_partitions = ARRAY(
            SELECT oid::regclass FROM pg_class WHERE NOT relispartition AND oid <> c.relation AND oid = ANY (former_partitions::oid[] || ARRAY(
                SELECT jsonb_object_keys(watched -> 'tables')::oid WHERE watched -> 'database' = state -> 'database')))
    WHERE name = p_name AND (watched IS DISTINCT FROM state OR cause <> coalesce(gap_cause, ''));
    -- A private column that was named before it existed has been added.
    IF EXISTS (SELECT FROM jsonb_each(@schema@.column_numbers(c.relation))
               WHERE key = ANY (@schema@.private_columns(c.spec)) AND value IS DISTINCT FROM c.spec -> 'columns' -> key) THEN
        BEGIN
            PERFORM @schema@.change_capture(p_name, c.spec);
        EXCEPTION WHEN lock_not_available OR insufficient_privilege THEN
            NULL;
        END;
    END IF;
    DELETE FROM @schema@.capture_columns r WHERE capture = p_name AND since_position <> ALL (ARRAY(
        SELECT lower(positions) FROM @schema@.capture_versions WHERE capture = p_name));
END $$;

-- Clears the alarm about changes that a capture has missed, and returns whether it had one.
CREATE OR REPLACE FUNCTION @schema@.accept_missed_changes(p_name text, removed_partitions boolean) RETURNS boolean
LANGUAGE sql AS $$
    UPDATE @schema@.captures c
    SET gap = false, gap_cause = NULL, accepts_removed_partitions = c.accepts_removed_partitions OR removed_partitions
    FROM @schema@.captures was WHERE c.name = p_name AND was.name = p_name RETURNING was.gap
$$;

-- Compares each captured table's statistics with what was captured. The relay calls it every few seconds.
--
-- A `miss` is a check that finds new committed changes, although nothing has been captured for 15
-- seconds, which is longer than statistics take to arrive. advance_capture resets a logical capture's
-- misses. A trigger keeps no count of its own, which would cost every writer, so any activity of its
-- kind resets them.
CREATE OR REPLACE FUNCTION @schema@.check_captures() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    INSERT INTO @schema@.capture_checks AS was (name, changes, inserts, activity)
    SELECT name, changes, inserts, CASE
               WHEN via = 'logical' THEN 0
               WHEN spec ? 'outbox' THEN (SELECT sum(coalesce(pg_sequence_last_value(@schema@.sequence_of(shard)), 0))
                                          FROM generate_series(0, @schema@.shard_count() - 1) AS shard)
               ELSE coalesce(pg_sequence_last_value('@schema@.capture_position'), 0) END
    FROM @schema@.captures, LATERAL (
        SELECT sum(pg_stat_get_mod_since_analyze(relid)) AS changes,
               -- Only an outbox's inserts are captured.
               sum(CASE WHEN spec ? 'outbox' THEN pg_stat_get_tuples_inserted(relid) ELSE pg_stat_get_mod_since_analyze(relid) END) AS inserts
        FROM @schema@.tables_of(relation) AS relid) AS counted
    ON CONFLICT (name) DO UPDATE
    SET changes = excluded.changes, inserts = excluded.inserts, activity = excluded.activity,
        quiet_since = CASE WHEN excluded.activity = was.activity THEN was.quiet_since ELSE now() END,
        misses = CASE WHEN excluded.activity <> was.activity THEN 0 ELSE was.misses + (
            excluded.changes > was.changes AND excluded.inserts > was.inserts
            AND was.quiet_since < now() - interval '15 seconds')::integer END
    WHERE (was.changes, was.inserts, was.activity) <> (excluded.changes, excluded.inserts, excluded.activity)
$$;

-- Each capture, and what is wrong with it if anything, for `status` and `capture list`.
CREATE OR REPLACE VIEW @schema@.capture_states AS
    SELECT c.name, CASE WHEN c.spec ? 'outbox' THEN 'outbox' ELSE 'table' END AS kind, c.via,
           CASE WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = c.relation) THEN 'dropped'
                WHEN NOT @schema@.is_attached(c) THEN 'detached'
                -- As when a migration builds a new table and swaps the names.
                WHEN EXISTS (
                    SELECT FROM pg_class t JOIN pg_namespace n ON n.oid = t.relnamespace
                    WHERE n.nspname = (c.spec ->> 'schema')::name AND t.relname = (c.spec ->> 'table')::name AND t.relkind IN ('r', 'p', 'f', 'v')
                      -- A view of the captured table passes writes on to it.
                      AND t.oid <> c.relation AND NOT EXISTS (
                          SELECT FROM pg_rewrite r JOIN pg_depend d ON (d.classid, d.objid) = ('pg_rewrite'::regclass, r.oid)
                          WHERE r.ev_class = t.oid AND d.refobjid = c.relation)) THEN 'replaced'
                WHEN c.via = 'logical' AND NOT c.spec ? 'outbox' AND NOT @schema@.is_identified(c.relation) THEN 'unidentified'
                WHEN NOT c.spec ? 'outbox' AND c.spec -> 'key' <> '[]' AND (
                    SELECT count(*) <> jsonb_array_length(c.spec -> 'key') OR NOT bool_and(coalesce(
                        k.name = was OR to_jsonb(a.attnum) = c.spec -> 'columns' -> was, false))
                    FROM @schema@.key_columns(c.spec, c.relation) k JOIN pg_attribute a ON (a.attrelid, a.attname) = (c.relation::oid, k.name),
                         LATERAL (SELECT c.spec -> 'key' ->> (k.place::integer - 1)) AS first (was)) THEN 'rekeyed'
                WHEN c.via = 'logical' AND s.lost IS NOT false THEN 'lost'
                WHEN bypassing <> '{}' THEN 'bypassed'
                WHEN c.backfill_until IS NOT NULL OR @schema@.awaits_backfill(c) THEN 'backfilling'
                WHEN c.gap THEN 'gap'
                WHEN c.via = 'logical' AND s.active_pid IS NULL THEN 'unread'
                WHEN (SELECT misses FROM @schema@.capture_checks WHERE name = c.name) >= 3 THEN 'silent'
                ELSE 'ok' END AS state,
           c.backfilled, s.name AS slot, s.last_error,
           CASE WHEN s.restart_lsn IS NOT NULL THEN (pg_current_wal_lsn() - s.restart_lsn)::bigint END AS retained_bytes,
           c.relation::text AS relation,
           -- The options needed to add the capture again, with the excluded columns by their current names.
           ARRAY(SELECT name FROM unnest(@schema@.names_in(c.spec -> 'exclude') || @schema@.withheld_columns(c.spec, c.relation, present)) AS name
                 WHERE present ? name OR NOT c.spec -> 'columns' ? name) AS exclude,
           ARRAY(SELECT key || '=' || value FROM jsonb_each_text(c.spec -> 'outbox') WHERE key <> value) AS columns,
           c.gap_cause, bypassing, @schema@.names_in(c.spec -> 'include') AS include,
           ARRAY(SELECT key || '=' || value FROM jsonb_each_text(@schema@.masks_of(c.spec, c.relation))) AS masks,
           ARRAY(SELECT key || '=' || value FROM jsonb_each_text(c.spec -> 'headers')) AS headers,
           EXISTS (SELECT FROM @schema@.mask_keys WHERE key_id = (c.spec -> 'mask_key')::integer AND NOT is_generated) AS has_mask_key,
           c.section
    FROM @schema@.captures c LEFT JOIN @schema@.capture_slot_state s ON c.via = 'logical',
         @schema@.bypassing_tables(c) AS bypassing, @schema@.column_numbers(c.relation) AS present;
