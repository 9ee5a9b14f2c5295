-- Erasures that are under way, the access level 'erase', why a relay has paused a sink, renamed sinks and reloads.
-- Definitions: ff0e3938601673782e8e92824b36d7924342b36d9be45e4ed20698fca3a21951

CREATE TABLE @schema@.erasures (
    erasure_id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    channel            text COLLATE "C" NOT NULL,
    key                text COLLATE "C",
    requested_at       timestamptz NOT NULL DEFAULT clock_timestamp(),
    newest_seq         bigint NOT NULL,
    newest_timer       bigint NOT NULL,
    slot_name          text,
    requested_lsn      pg_lsn,
    requested_xid      bigint NOT NULL DEFAULT pg_current_xact_id()::text::bigint & 4294967295,
    stage              text NOT NULL DEFAULT 'timers',
    at_key             text COLLATE "C",
    at_shard           smallint,
    at_number          bigint,
    stepped_at         timestamptz NOT NULL DEFAULT clock_timestamp(),
    committed_lsn      pg_lsn,
    erased_shards      smallint[] NOT NULL DEFAULT '{}',
    erased_messages    bigint NOT NULL DEFAULT 0,
    erased_keys        bigint NOT NULL DEFAULT 0,
    erased_timers      bigint NOT NULL DEFAULT 0,
    erased_letters     bigint NOT NULL DEFAULT 0
);

CREATE TYPE @schema@.erased AS (
    id bigint, is_finished boolean, messages bigint, keys bigint, timers bigint, dead_letters bigint
);

ALTER TABLE @schema@.access_record ADD COLUMN erase boolean;
ALTER TABLE @schema@.sinks ADD COLUMN pause_reason text;

-- At an install, nobody can be using the partitions yet. After an upgrade, identify_partition does this.
DO $$
DECLARE
    created regclass;
BEGIN
    FOR created IN
        SELECT inhrelid FROM pg_inherits WHERE inhparent = '@schema@.stream'::regclass
          AND (SELECT age(xmin) <= 0 FROM @schema@.migrations WHERE version = 1)
    LOOP
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', created);
    END LOOP;
END $$;

-- The names that a sink had before `sinks rename`, oldest first. Brokers still know it by the first.
ALTER TABLE @schema@.sinks ADD COLUMN former_names text[] NOT NULL DEFAULT '{}';
-- Why the relay is not running what its configuration file now says, as a problem of the status report.
ALTER TABLE @schema@.relays ADD COLUMN reload_problem jsonb;
