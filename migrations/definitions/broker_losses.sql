-- Messages that a broker acknowledged and then lost, as when its machine loses power before it syncs.
--
-- Relays keep a receipt for the last message that each topic has acknowledged, and ask the broker
-- whether it still has that message; see src/relay/audit.rs. A loss stays in the status until a
-- replay that covers it is requested, or until an operator accepts it.

CREATE OR REPLACE FUNCTION @schema@.broker_losses_status() RETURNS jsonb LANGUAGE sql STABLE AS $$
    SELECT coalesce(jsonb_agg(l ORDER BY sink, topic), '[]') FROM @schema@.broker_losses l
    WHERE replay_from IS NOT NULL
$$;

CREATE OR REPLACE FUNCTION @schema@.clear_broker_losses() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    UPDATE @schema@.broker_losses SET replay_from = NULL
    WHERE sink = NEW.sink AND replay_from >= coalesce(NEW.since, '-infinity');
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER clear_broker_losses AFTER INSERT ON @schema@.replays
    FOR EACH ROW WHEN (NEW.until IS NULL AND NEW.pattern IS NULL) EXECUTE FUNCTION @schema@.clear_broker_losses();
