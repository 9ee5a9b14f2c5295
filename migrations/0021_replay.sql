-- What a replay has yet to pass, and which messages must not be sent again. See
-- definitions/replay.sql and definitions/discards.sql.
-- Definitions: bef78c2864ce16db3dac2c98037fd30457e1ceaa97e84e98779c6a2147fcf4bd

ALTER TABLE @schema@.replays ADD COLUMN remaining int8multirange NOT NULL DEFAULT '{}';

UPDATE @schema@.replays r SET remaining = r.span * c.holes
FROM @schema@.cursors c WHERE (r.sink, r.shard) = (c.sink, c.shard) AND r.state <> 'asked';

CREATE TABLE @schema@.discards (
    sink  text COLLATE "C" NOT NULL REFERENCES @schema@.sinks ON DELETE CASCADE,
    shard smallint NOT NULL,
    seq   bigint NOT NULL,
    id    uuid NOT NULL,
    PRIMARY KEY (sink, shard, seq)
);

INSERT INTO @schema@.discards (sink, shard, seq, id)
SELECT sink, shard, seq, id FROM @schema@.dead_letters WHERE discarded;
