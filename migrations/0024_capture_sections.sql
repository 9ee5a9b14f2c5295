-- Captures that the configuration declares, and the keys of masked columns.
-- Definitions: 885f868610cc883c24d2cceecd01d3353f1f34ee570e0eefdfe5773ca686b36d

CREATE TABLE @schema@.capture_sections (
    name         text COLLATE "C" PRIMARY KEY,
    settings     jsonb NOT NULL,
    declared_at  timestamptz NOT NULL DEFAULT now(),
    older_tables regclass[] NOT NULL,
    problems     jsonb NOT NULL DEFAULT '[]'
);

CREATE TABLE @schema@.mask_keys (
    key_id       integer GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    inner_pad    bytea NOT NULL UNIQUE,
    outer_pad    bytea NOT NULL,
    is_generated boolean NOT NULL
);

ALTER TABLE @schema@.captures
    ADD COLUMN section text COLLATE "C",
    ADD COLUMN is_backfilled boolean NOT NULL DEFAULT false,
    ADD COLUMN backfill_end_lsn pg_lsn,
    ADD COLUMN former_partitions regclass[] NOT NULL DEFAULT '{}';

DROP FUNCTION IF EXISTS @schema@.column_types(oid), @schema@.row_expression(oid, text, text[]);
