-- The database that the installation's id belongs to, so that a copy can tell that it is one. See
-- definitions/identity.sql. An existing installation keeps its id, and is at home where it is now.

-- A dump can be restored on a hosted server that refuses to name WAL files. timeline() must then
-- return null, as it would if it had been installed there, and not fail every publish.
DO $do$
BEGIN
    IF pg_get_functiondef('@schema@.timeline'::regproc) LIKE '%pg_walfile_name%' THEN
        CREATE OR REPLACE FUNCTION @schema@.timeline() RETURNS text LANGUAGE plpgsql AS $$
        BEGIN
            IF pg_is_in_recovery() THEN
                RETURN @schema@.recorded_timeline();
            END IF;
            BEGIN
                RETURN left(pg_walfile_name(pg_current_wal_lsn()), 8);
            EXCEPTION WHEN OTHERS THEN
                RETURN NULL;
            END;
        END $$;
    END IF;
END $do$;

CREATE TABLE @schema@.home (
    system_identifier bigint,
    database_oid      oid NOT NULL,
    database_name     text NOT NULL,
    timeline          text,
    server_started_at timestamptz NOT NULL,
    moved_at          timestamptz,
    tables_version    text
);
-- Someone else's FOR ALL TABLES publication would otherwise forbid updating it.
ALTER TABLE @schema@.home REPLICA IDENTITY FULL;

DO $$
DECLARE
    this_cluster bigint;
BEGIN
    BEGIN
        this_cluster := (pg_control_system()).system_identifier;
    EXCEPTION WHEN insufficient_privilege OR feature_not_supported THEN
        this_cluster := NULL;
    END;
    INSERT INTO @schema@.home (system_identifier, database_oid, database_name, timeline, server_started_at)
    SELECT this_cluster, oid, datname, @schema@.timeline(), pg_postmaster_start_time()
    FROM pg_database WHERE datname = current_database();
END $$;

ALTER TABLE @schema@.capture_slot ADD COLUMN unreadable boolean NOT NULL DEFAULT false;
