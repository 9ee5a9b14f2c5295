-- Who may do what. Nothing is open to PUBLIC.

CREATE FUNCTION @schema@.grant_access(role name, access text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    privileges text[] := CASE access
        WHEN 'publish' THEN ARRAY[
            'EXECUTE ON FUNCTION @schema@.publish, @schema@.publish_bytes, @schema@.publish_batch',
            'EXECUTE ON FUNCTION @schema@.put, @schema@.put_bytes, @schema@.remove, @schema@.clear',
            'EXECUTE ON FUNCTION @schema@.schedule, @schema@.cancel(uuid), @schema@.cancel(text, text)']
        WHEN 'read' THEN ARRAY[
            'SELECT ON @schema@.stream',
            'EXECUTE ON FUNCTION @schema@.state, @schema@.top, @schema@.history, @schema@.positions']
        WHEN 'relay' THEN ARRAY[
            'EXECUTE ON ALL FUNCTIONS IN SCHEMA @schema@',
            'SELECT ON ALL SEQUENCES IN SCHEMA @schema@',
            'SELECT ON ALL TABLES IN SCHEMA @schema@',
            'INSERT, UPDATE, DELETE ON @schema@.sinks, @schema@.cursors, @schema@.dead_letters',
            'INSERT, UPDATE, DELETE ON @schema@.relays, @schema@.replays',
            'INSERT, DELETE ON @schema@.releases',
            'UPDATE (last_error) ON @schema@.capture_slot',
            'UPDATE, DELETE ON @schema@.channels, @schema@.idempotency_keys',
            'UPDATE (flushed_at) ON @schema@.installation']
    END;
    privilege text;
BEGIN
    IF privileges IS NULL THEN
        PERFORM @schema@.refuse('access must be ''publish'', ''read'' or ''relay''');
    ELSIF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role) THEN
        PERFORM @schema@.refuse(format('role %L does not exist', role));
    ELSIF NOT pg_has_role((SELECT relowner FROM pg_class WHERE oid = '@schema@.stream'::regclass), 'USAGE') THEN
        -- GRANT would only warn.
        RAISE insufficient_privilege USING MESSAGE = 'only the owner of the stream may grant access';
    END IF;
    FOREACH privilege IN ARRAY privileges || 'USAGE ON SCHEMA @schema@'::text LOOP
        EXECUTE format('GRANT %s TO %I', privilege, role);
    END LOOP;
END $$;
