-- Noticing that the database was restored or copied. Publishing calls nothing in this file.

-- Restores.
--
-- A restore can replace the tables without ending any session. Say that a relay's cursor is at 100,
-- and a dump from when it was at 0 is restored. The next messages get the numbers 1 to 100 again. If
-- the relay read on it would skip them, and its next checkpoint would store that mistake.
--
-- So a relay puts tables_version() in the setting pgcourier.tables_version of all its connections.
-- Whatever reads by a cursor or changes one calls same_tables(), and so does the heartbeat.

-- Changes when the tables are dropped and created again, or truncated. VACUUM FULL changes it too,
-- which only makes the relays reconnect.
CREATE OR REPLACE FUNCTION @schema@.tables_version() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT to_regclass('@schema@.stream')::oid::text || ' ' || pg_relation_filenode(to_regclass('@schema@.cursors'))::text
$$;

-- Returns true, or fails if the tables are not those that this session began with. A statement has
-- its locks before it calls this, so a restore cannot come between the check and the work.
CREATE OR REPLACE FUNCTION @schema@.same_tables() RETURNS boolean LANGUAGE plpgsql STABLE AS $$
DECLARE
    expected text := current_setting('pgcourier.tables_version', true);
BEGIN
    IF expected <> '' AND expected IS DISTINCT FROM @schema@.tables_version() THEN
        RAISE object_not_in_prerequisite_state
        USING MESSAGE = 'the tables in schema @schema@ were replaced, as by a restore';
    END IF;
    RETURN true;
END $$;

-- Every function that acts for a leader updates its cursor, to check its term. But a restored cursor
-- can have that same term, so this trigger stops them all.
CREATE OR REPLACE FUNCTION @schema@.require_same_tables() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM @schema@.same_tables();
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER require_same_tables BEFORE UPDATE ON @schema@.cursors
    FOR EACH STATEMENT EXECUTE FUNCTION @schema@.require_same_tables();

-- A dump of only the schema, as test suites load, leaves every table empty. Publishing needs no row, and
-- this adds those that a relay needs. The database becomes a new installation. Only configure calls it.
CREATE OR REPLACE FUNCTION @schema@.insert_missing_rows() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO @schema@.migrations (version, oldest_relay)
    SELECT generate_series(1, version), oldest_relay FROM @schema@.schema_version()
    WHERE NOT EXISTS (SELECT FROM @schema@.migrations);
    INSERT INTO @schema@.installation (timeline) SELECT @schema@.timeline() WHERE NOT EXISTS (SELECT FROM @schema@.installation);
    INSERT INTO @schema@.home (system_identifier, database_oid, database_name, timeline, server_started_at)
    SELECT @schema@.cluster_id(), oid, datname, @schema@.timeline(), pg_postmaster_start_time()
    FROM pg_database WHERE datname = current_database() AND NOT EXISTS (SELECT FROM @schema@.home);
    SELECT setval('@schema@.epoch_salt', 1) WHERE pg_sequence_last_value('@schema@.epoch_salt') IS NULL;
$$;

-- Copies.
--
-- An exactly-once sink keeps its cursors in the broker under installation.id. A copy of the database
-- has the same id, and the two would overwrite each other's cursors. So the table `home` records
-- which database the id belongs to. A copy of the whole cluster looks just like a failover from here;
-- src/relay/identity.rs finds those.

-- Whether the id is this database's:
--
--   own      It is the same database, perhaps renamed or failed over. Or it has the same name, as
--            after a restore or pg_upgrade.
--   copy     The database that it came from is still in this cluster. Or no broker has a cursor under
--            the id, so that there is nothing to lose by taking a new one.
--   unknown  It has another name, and the original is out of sight. Only the operator can tell.
CREATE OR REPLACE FUNCTION @schema@.identity_state() RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE
        WHEN h.database_name = current_database() OR (same_cluster AND h.database_oid = d.oid) THEN 'own'
        WHEN same_cluster AND EXISTS (SELECT FROM pg_database WHERE oid = h.database_oid OR datname = h.database_name)
          OR NOT EXISTS (SELECT FROM @schema@.cursors WHERE copied_since IS NOT NULL) THEN 'copy'
        ELSE 'unknown' END
    FROM @schema@.home h, pg_database d,
         LATERAL (SELECT h.system_identifier IS NOT DISTINCT FROM @schema@.cluster_id()) AS c (same_cluster)
    WHERE d.datname = current_database()
$$;

-- Makes this database the home of the id that it has.
CREATE OR REPLACE FUNCTION @schema@.keep_identity() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    UPDATE @schema@.home h
    SET system_identifier = @schema@.cluster_id(), database_oid = d.oid, database_name = d.datname,
        timeline = @schema@.timeline(), server_started_at = pg_postmaster_start_time(),
        tables_version = @schema@.tables_version(),
        moved_at = CASE WHEN (h.database_oid, h.timeline, h.server_started_at)
                             IS DISTINCT FROM (d.oid, @schema@.timeline(), pg_postmaster_start_time())
                        THEN now() ELSE h.moved_at END
    FROM pg_database d WHERE d.datname = current_database()
$$;

-- Makes this database an installation of its own, and returns true. With `replacing`, it does so only
-- if that is still the id, so that several relays which find the same copy change it once.
--
-- The epochs change too, or the original and the copy would give the same position to different
-- messages.
CREATE OR REPLACE FUNCTION @schema@.new_identity(replacing uuid DEFAULT NULL) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM @schema@.keep_identity();
    UPDATE @schema@.installation SET id = gen_random_uuid() WHERE id = coalesce(replacing, id);
    IF NOT FOUND THEN
        RETURN false;
    ELSIF @schema@.follows_failover() THEN
        PERFORM @schema@.rotate_epoch();
    END IF;
    RETURN true;
END $$;

-- For `status`. `home` is the name of the database that the id was last known to belong to.
CREATE OR REPLACE FUNCTION @schema@.identity_status() RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT jsonb_build_object('id', i.id, 'state', @schema@.identity_state(),
                              'database', current_database(), 'home', h.database_name)
    FROM @schema@.installation i, @schema@.home h
$$;

-- Acts on identity_state(), unless that is unknown. Returns identity_status() as it was before. A
-- relay calls this whenever it connects.
CREATE OR REPLACE FUNCTION @schema@.settle_identity() RETURNS jsonb
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    report jsonb;
BEGIN
    PERFORM FROM @schema@.home FOR UPDATE;
    report := @schema@.identity_status();
    IF report ->> 'state' = 'own' THEN
        PERFORM @schema@.keep_identity();
    ELSIF report ->> 'state' = 'copy' THEN
        PERFORM @schema@.new_identity();
    END IF;
    RETURN report;
END $$;
