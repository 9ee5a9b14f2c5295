-- A relay that cannot deliver to a sink says why, and leaves the shards to those that can. A retry
-- costs the same however many channels are held, and however many messages wait on each.

CREATE INDEX dead_letters_scheduled ON @schema@.dead_letters (channel)
    WHERE holds AND retry_at IS NOT NULL;

-- Null while the relay knows of nothing that keeps it from delivering.
ALTER TABLE @schema@.relays ADD COLUMN failure text;
