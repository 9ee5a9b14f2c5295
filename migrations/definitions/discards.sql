-- The record of the messages that an operator has discarded.
--
-- Discarding deletes the dead letter, but the message stays in the stream. Whatever reads its row
-- again, such as a replay or an exactly-once sink whose broker has lost its latest writes, would
-- bring it back. So the relay leaves out the rows that are listed in `discards`.

CREATE OR REPLACE FUNCTION @schema@.record_discard() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    INSERT INTO @schema@.discards (sink, shard, seq, id) VALUES (NEW.sink, NEW.shard, NEW.seq, NEW.id)
    ON CONFLICT (sink, shard, seq) DO UPDATE SET id = NEW.id;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER record_discard AFTER UPDATE OF discarded ON @schema@.dead_letters
    FOR EACH ROW WHEN (NEW.discarded AND NOT OLD.discarded) EXECUTE FUNCTION @schema@.record_discard();

-- Deletes a batch of the records whose messages retention has deleted, and returns whether there may
-- be more.
CREATE OR REPLACE FUNCTION @schema@.prune_discards() RETURNS boolean LANGUAGE plpgsql SET jit = off AS $$
DECLARE
    one     record;
    oldest  bigint;
    deleted integer;
BEGIN
    FOR one IN
        SELECT c.sink, c.shard, k.source FROM @schema@.cursors c JOIN @schema@.sinks k ON k.name = c.sink
        WHERE EXISTS (SELECT FROM @schema@.discards d WHERE (d.sink, d.shard) = (c.sink, c.shard) OFFSET 0)
    LOOP
        EXECUTE format('SELECT min(seq) FROM %s AS s WHERE shard = $1', @schema@.source_rows(one.source))
        INTO oldest USING one.shard;
        DELETE FROM @schema@.discards WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM @schema@.discards
            WHERE sink = one.sink AND shard = one.shard AND seq < coalesce(oldest, 9223372036854775807) LIMIT 2000));
        GET DIAGNOSTICS deleted = ROW_COUNT;
        IF deleted > 0 THEN
            RETURN true;
        END IF;
    END LOOP;
    RETURN false;
END $$;
