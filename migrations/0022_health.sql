-- Sealed partitions (definitions/sealing.sql), what `status` needs to judge maintenance and captures
-- (definitions/health.sql), and the access level 'append'.
-- Definitions: fea1019773fcf997d4a42774f3ea27e785df337bf8be75a5c805103f7c0f0cf6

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

ALTER TABLE @schema@.installation
    ADD COLUMN maintenance_error text,
    ADD COLUMN accepted_publications text[] NOT NULL DEFAULT '{}';
ALTER TABLE @schema@.sinks ADD COLUMN lost_at timestamptz;
ALTER TABLE @schema@.access_record ADD COLUMN append boolean;
