-- The last step of an install or an upgrade: the privileges on what is new.
--
-- It changes only the objects that need it. GRANT or REVOKE ON ALL FUNCTIONS would rewrite the catalog
-- row of every function, and so collide with a relay that is replacing stream_time() at that moment.

DO $$
DECLARE
    public_functions oid[] := coalesce(nullif(current_setting('pgcourier.public_functions', true), ''), '{}');
    grantees         jsonb := nullif(current_setting('pgcourier.grantees', true), '');
    previous_role    text := nullif(current_setting('pgcourier.previous_role', true), '');
    statement        text;
BEGIN
    FOR statement IN
        -- PostgreSQL lets PUBLIC execute every new function.
        SELECT format('REVOKE ALL ON ROUTINE %s FROM PUBLIC', oid::regprocedure) FROM pg_proc
        WHERE pronamespace = '@schema@'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')
          AND oid <> ALL (public_functions)
        UNION ALL
        -- Each grantee gets the privileges that it lacks now, except those that it already lacked
        -- before the upgrade: an administrator has revoked these.
        SELECT format('GRANT %s TO %I', p.clause, g.role)
        FROM jsonb_to_recordset(grantees) AS g (role name, access text, missing text[])
        JOIN pg_roles r ON r.rolname = g.role, @schema@.privileges_of(g.access, r.oid) AS p
        WHERE p.permanent AND NOT p.granted AND p.name <> ALL (g.missing)
    LOOP
        EXECUTE statement;
    END LOOP;

    IF previous_role IS NOT NULL THEN
        PERFORM set_config('role', previous_role, false);
    END IF;
    PERFORM set_config('pgcourier.' || name, '', false) FROM unnest('{public_functions,grantees,previous_role}'::text[]) AS name;
END $$;
