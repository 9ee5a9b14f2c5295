-- Sealed partitions (definitions/sealing.sql), what `status` needs to judge maintenance, captures and
-- brokers (definitions/health.sql and broker_losses.sql), and the access level 'append'.
-- Definitions: 53bc64195c2c42cd493e50d77b908cbd1a6cc7b5558a26c25664de52b48002ac

CREATE TABLE @schema@.sealed_partitions (
    day       date PRIMARY KEY,
    partition oid NOT NULL
);

CREATE TABLE @schema@.sealed_seqs (
    entry uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    shard smallint NOT NULL,
    seq   bigint NOT NULL
);
CREATE INDEX sealed_seqs_by_seq ON @schema@.sealed_seqs (shard, seq);

CREATE TABLE @schema@.capture_checks (
    name        text COLLATE "C" PRIMARY KEY REFERENCES @schema@.captures ON DELETE CASCADE,
    changes     bigint NOT NULL,
    inserts     bigint NOT NULL,
    activity    numeric NOT NULL,
    quiet_since timestamptz NOT NULL DEFAULT now(),
    misses      integer NOT NULL DEFAULT 0
);

CREATE TABLE @schema@.broker_cursors (
    sink      text COLLATE "C" NOT NULL,
    shard     smallint NOT NULL,
    key       text NOT NULL,
    term      bigint NOT NULL,
    delivered bigint NOT NULL,
    PRIMARY KEY (sink, shard),
    FOREIGN KEY (sink, shard) REFERENCES @schema@.cursors ON DELETE CASCADE
);

ALTER TABLE @schema@.installation
    ADD COLUMN maintenance_error text,
    ADD COLUMN accepted_publications text[] NOT NULL DEFAULT '{}';
ALTER TABLE @schema@.sinks ADD COLUMN lost_at timestamptz;
ALTER TABLE @schema@.access_record ADD COLUMN append boolean;
