-- The first step of an upgrade. It notes who may do what before anything changes, in settings that
-- the last step reads and clears.

-- Other sessions queue behind a lock that we wait for, so fail instead of waiting long.
SET LOCAL lock_timeout = '50ms';

DO $$
DECLARE
    owner name := (SELECT pg_get_userbyid(relowner) FROM pg_class WHERE oid = '@schema@.stream'::regclass);
BEGIN
    -- Act as the schema's owner. If an administrator's role came to own the new objects, the owner
    -- could not replace them in the next upgrade, and a SECURITY DEFINER function would run with the
    -- administrator's privileges.
    IF owner <> current_user THEN
        IF NOT pg_has_role(owner, 'MEMBER') THEN
            RAISE insufficient_privilege USING MESSAGE = format('only role %I may upgrade schema @schema@', owner);
        END IF;
        PERFORM set_config('pgcourier.previous_role', current_setting('role'), false);
        PERFORM set_config('role', owner, false);
    END IF;

    -- A dump of only the schema has lost the rows that migrations build on.
    INSERT INTO @schema@.installation (id) SELECT gen_random_uuid() WHERE NOT EXISTS (SELECT FROM @schema@.installation);
    INSERT INTO @schema@.migrations (version, oldest_relay)
    SELECT generate_series(1, @after@), 1 WHERE NOT EXISTS (SELECT FROM @schema@.migrations);
    PERFORM setval('@schema@.epoch_salt', 1) WHERE pg_sequence_last_value('@schema@.epoch_salt') IS NULL;

    -- The functions that an administrator has opened to PUBLIC.
    PERFORM set_config('pgcourier.public_functions', ARRAY(
        SELECT oid FROM pg_proc
        WHERE pronamespace = '@schema@'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE'))::text, false);

    -- Before version 17 there is no such view, and migration 17 fills in the setting instead.
    IF to_regclass('@schema@.grantees') IS NOT NULL THEN
        PERFORM set_config('pgcourier.grantees', (SELECT coalesce(jsonb_agg(g), '[]') FROM @schema@.grantees g)::text, false);
    END IF;
END $$;
