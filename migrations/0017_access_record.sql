-- Records the roles that grant_access is called for; definitions/access.sql explains how.
--
-- Definitions: c5b5bfae6523cd7a8d30476aaa690d9f2e41543780a287a50dbfa9aa1189ec25

CREATE TABLE @schema@.access_record (publish boolean, read boolean, relay boolean);

-- Version 16 kept no record, so its grantees are recovered from the privileges that they have. A role
-- counts as a grantee if it has USAGE on the schema and more than half of the privileges that are
-- typical of that access. That includes a role from which a few were revoked, and excludes one that
-- was granted a few by hand. Relay access includes the other two, so such a role gets only that record.
DO $$
DECLARE
    grantees jsonb;
    recorded record;
BEGIN
    WITH functions AS (
        SELECT proname::text AS name, proacl AS acl FROM pg_proc WHERE pronamespace = '@schema@'::regnamespace
    ), relations AS (
        SELECT oid, relname::text AS name, relacl AS acl FROM pg_class
        WHERE relnamespace = '@schema@'::regnamespace AND relkind IN ('r', 'p', 'v', 'S') AND relname <> 'access_record'
    ), released (access, typical, privilege, name, acl) AS (
        SELECT 'publish', true, 'EXECUTE', 'EXECUTE ON ' || name, acl FROM functions
        WHERE name IN ('publish', 'publish_bytes', 'publish_batch', 'put', 'put_bytes', 'remove', 'clear', 'schedule', 'cancel')
        UNION ALL
        SELECT 'read', true, 'EXECUTE', 'EXECUTE ON ' || name, acl FROM functions
        WHERE name IN ('state', 'top', 'history', 'positions')
        UNION ALL
        SELECT 'read', true, 'SELECT', 'SELECT ON stream', acl FROM relations WHERE name = 'stream'
        UNION ALL
        SELECT 'relay', false, 'EXECUTE', 'EXECUTE ON ' || name, acl FROM functions
        UNION ALL
        SELECT 'relay', false, 'SELECT', 'SELECT ON ' || name, acl FROM relations
        UNION ALL
        SELECT 'relay', true, privilege, privilege || ' ON ' || name, acl
        FROM relations, unnest('{INSERT,UPDATE,DELETE}'::text[]) AS privilege
        WHERE name IN ('sinks', 'cursors', 'dead_letters', 'relays', 'replays')
           OR (name = 'releases' AND privilege <> 'UPDATE')
           OR (name IN ('channels', 'idempotency_keys') AND privilege <> 'INSERT')
        UNION ALL
        SELECT 'relay', true, 'UPDATE', format('UPDATE (%s) ON %s', attname, name), attacl
        FROM relations JOIN pg_attribute ON attrelid = oid
        WHERE (name, attname) IN (('capture_slot', 'last_error'), ('installation', 'flushed_at'))
    ), candidates AS (
        SELECT DISTINCT r.oid, r.rolname
        FROM pg_namespace n, aclexplode(n.nspacl) AS a JOIN pg_roles r ON r.oid = a.grantee
        WHERE n.oid = '@schema@'::regnamespace AND a.privilege_type = 'USAGE'
          AND r.oid <> (SELECT relowner FROM pg_class WHERE oid = '@schema@.stream'::regclass)
    ), matches AS (
        SELECT c.rolname AS role, access, coalesce(array_agg(name) FILTER (WHERE NOT granted), '{}') AS missing
        FROM candidates c, released, LATERAL (
            SELECT EXISTS (SELECT FROM aclexplode(acl) WHERE grantee = c.oid AND privilege_type = privilege)
        ) AS has (granted)
        GROUP BY c.rolname, access
        HAVING 2 * count(*) FILTER (WHERE typical AND granted) > count(*) FILTER (WHERE typical)
           -- EXECUTE on all functions, granted by hand, must not pass for the right to read the stream.
           AND (access <> 'read' OR bool_or(granted AND name = 'SELECT ON stream'))
    )
    SELECT coalesce(jsonb_agg(m), '[]') INTO grantees FROM matches m
    WHERE access = 'relay' OR role NOT IN (SELECT role FROM matches WHERE access = 'relay');

    FOR recorded IN SELECT role, access FROM jsonb_to_recordset(grantees) AS g (role name, access text) LOOP
        EXECUTE format('GRANT SELECT (%I) ON @schema@.access_record TO %I', recorded.access, recorded.role);
    END LOOP;
    -- For steps/finish.sql, which grants them what is new.
    PERFORM set_config('pgcourier.grantees', grantees::text, false);
END $$;
