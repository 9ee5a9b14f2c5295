-- Captured tables: messages that a relay has built, the ranges of a backfill, column types by version,
-- and why changes were missed.
-- Definitions: 9ce78681d55345951513d53a0e11d0fc6d4d737f2f5079d1dd72d784baba4dd6

CREATE TYPE @schema@.built_message AS (
    id uuid, size integer, row_version bigint, channel text, key text, type text, headers jsonb,
    payload jsonb, payload_bytes bytea
);

CREATE TABLE @schema@.backfill_ranges (
    range_id  bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    capture   text COLLATE "C" NOT NULL REFERENCES @schema@.captures ON DELETE CASCADE,
    key_order text NOT NULL,
    after     text[],
    until     text[] NOT NULL
);

CREATE TABLE @schema@.capture_columns (
    entry          uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    capture        text COLLATE "C" NOT NULL,
    since_position bigint NOT NULL,
    column_types   jsonb NOT NULL
);
CREATE INDEX capture_columns_by_position ON @schema@.capture_columns (capture, since_position);

ALTER TABLE @schema@.captures
    ADD COLUMN gap_cause text,
    ADD COLUMN watched jsonb,
    ADD COLUMN stores_text boolean NOT NULL DEFAULT false,
    ADD COLUMN accepts_removed_partitions boolean NOT NULL DEFAULT false;

DROP FUNCTION IF EXISTS @schema@.completed(oid, @schema@.change, text[]);
