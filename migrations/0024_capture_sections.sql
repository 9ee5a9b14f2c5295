-- Captures that the configuration declares, and the keys of masked columns.
-- Definitions: c2ae6745e357bad9daef54c944554050dd751249e8ba76cbe8c3c476728b515e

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
    ADD COLUMN backfill_end_lsn pg_lsn;

DROP FUNCTION IF EXISTS @schema@.column_types(oid), @schema@.row_expression(oid, text, text[]);
