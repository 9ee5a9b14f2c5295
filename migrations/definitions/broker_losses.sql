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

-- Called when an exactly-once sink's leader has claimed a shard in the broker, under `p_key`. `was_empty`
-- says that the broker had nothing under that key. If messages were delivered with that key before, the
-- broker has lost everything, as after FLUSHALL. That is then recorded, and the result is true.
CREATE OR REPLACE FUNCTION @schema@.note_claim(p_sink text, p_shard smallint, p_key text, was_empty boolean) RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    -- Null unless every leader since the recorded claim has used this key.
    has_delivered boolean := (
        SELECT c.delivered > b.delivered FROM @schema@.broker_cursors b JOIN @schema@.cursors c USING (sink, shard)
        WHERE (sink, shard, b.key) = (p_sink, p_shard, p_key) AND c.copied_since <= b.term);
BEGIN
    IF was_empty AND has_delivered THEN
        INSERT INTO @schema@.broker_losses (sink, topic, replay_from)
        VALUES (p_sink, '*', date_trunc('second', least(
            (SELECT min(starts) FROM @schema@.partitions), (SELECT min(created_at) FROM @schema@.stream_default), now())))
        ON CONFLICT (sink, topic) DO UPDATE SET replay_from = excluded.replay_from, noticed_at = now();
    END IF;
    IF was_empty OR has_delivered IS NULL THEN
        INSERT INTO @schema@.broker_cursors (sink, shard, key, term, delivered)
        SELECT sink, shard, p_key, term, delivered FROM @schema@.cursors WHERE (sink, shard) = (p_sink, p_shard)
        ON CONFLICT (sink, shard) DO UPDATE SET key = p_key, term = excluded.term, delivered = excluded.delivered;
    END IF;
    RETURN (was_empty AND has_delivered) IS true;
END $$;
