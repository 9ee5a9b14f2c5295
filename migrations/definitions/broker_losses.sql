CREATE OR REPLACE FUNCTION @schema@.broker_losses_status() RETURNS jsonb LANGUAGE sql STABLE AS $$ SELECT '[]'::jsonb $$;
