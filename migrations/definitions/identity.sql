CREATE OR REPLACE FUNCTION @schema@.identity_status() RETURNS jsonb LANGUAGE sql STABLE AS $$ SELECT '{}'::jsonb $$;
