-- The stream, its channels, and the settings that writers depend on.

-- Replaced for a moment while a partition is made; see fence_default.
CREATE FUNCTION @schema@.stream_time() RETURNS timestamptz LANGUAGE sql
    AS 'SELECT clock_timestamp()';

CREATE TABLE @schema@.stream (
    shard          smallint NOT NULL,
    seq            bigint NOT NULL,
    id             uuid NOT NULL,
    channel        text COLLATE "C" NOT NULL,
    channel_offset bigint,
    epoch          text,
    key            text COLLATE "C",
    type           text,
    headers        jsonb,
    payload        jsonb,
    payload_bytes  bytea,
    removed        boolean NOT NULL DEFAULT false,
    created_at     timestamptz NOT NULL DEFAULT @schema@.stream_time(),
    previous       jsonb,
    previous_bytes bytea,
    -- Bytes of text in the row, so that a read can be bounded without unpacking any payload.
    size           integer NOT NULL,
    -- Written with synchronous_commit off: possibly visible before it is durable.
    async_commit   boolean NOT NULL DEFAULT current_setting('synchronous_commit') = 'off'
) PARTITION BY RANGE (created_at);

CREATE INDEX stream_by_seq ON @schema@.stream (shard, seq);
CREATE INDEX stream_by_offset ON @schema@.stream (channel, channel_offset)
    WHERE channel_offset IS NOT NULL;

-- Takes the rows of days without a partition, so that a publish never fails for want of one.
CREATE TABLE @schema@.stream_default PARTITION OF @schema@.stream DEFAULT;
CREATE INDEX stream_default_by_time ON @schema@.stream_default (created_at);
-- Someone else's FOR ALL TABLES publication would otherwise forbid deleting from it.
ALTER TABLE @schema@.stream_default REPLICA IDENTITY FULL;

-- Only the key is indexed and pages keep room, so that a publish updates its row in place.
CREATE TABLE @schema@.channels (
    channel    text COLLATE "C" PRIMARY KEY,
    top_offset bigint NOT NULL,
    epoch_seed bigint NOT NULL DEFAULT uuid_hash_extended(gen_random_uuid(), 0),
    used_at    timestamptz NOT NULL DEFAULT now()
) WITH (fillfactor = 70);

CREATE TABLE @schema@.idempotency_keys (
    channel         text COLLATE "C" NOT NULL,
    idempotency_key text COLLATE "C" NOT NULL,
    id              uuid NOT NULL,
    channel_offset  bigint,
    epoch           text,
    repeated        boolean NOT NULL DEFAULT false,
    created_at      timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (channel, idempotency_key)
);
CREATE INDEX idempotency_keys_by_time ON @schema@.idempotency_keys (created_at);

-- One row: this installation's name in brokers, where a relay last saw it, and [retention], which
-- must not depend on which relay happens to do the maintenance.
CREATE TABLE @schema@.installation (
    id                uuid PRIMARY KEY DEFAULT gen_random_uuid(),
    system_identifier bigint,
    stream_oid        oid,
    timeline          text,
    flushed_at        timestamptz,
    -- When rows were last stamped too early; see fence_default.
    backdated_at      timestamptz,
    -- Seconds, by the names in the file. Null until a configuration file sets any of them.
    retention         jsonb
);
INSERT INTO @schema@.installation DEFAULT VALUES;

-- CACHE 1: a value that a session had cached could appear long after its hole was given up.
DO $$
BEGIN
    FOR shard IN 0 .. @shards@ - 1 LOOP
        EXECUTE format('CREATE SEQUENCE @schema@.stream_seq_%s CACHE 1', shard);
    END LOOP;
END $$;

-- Writers' settings are functions, changed by replacing them. A table would cost a read on every
-- publish and would show a REPEATABLE READ writer an old value.
CREATE FUNCTION @schema@.shard_count() RETURNS integer LANGUAGE sql STABLE AS 'SELECT @shards@';
CREATE FUNCTION @schema@.max_payload() RETURNS integer LANGUAGE sql STABLE AS 'SELECT 16777216';
CREATE FUNCTION @schema@.follows_failover() RETURNS boolean LANGUAGE sql STABLE AS 'SELECT true';
-- How many reshards there have been.
CREATE FUNCTION @schema@.era() RETURNS integer LANGUAGE sql STABLE AS 'SELECT 0';
-- The first seq of an era; see reshard.
CREATE FUNCTION @schema@.era_start(era bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS 'SELECT era << 48';

-- Hash partitioning rests on hashtextextended, so PostgreSQL keeps it the same across versions.
CREATE FUNCTION @schema@.shard_of(channel text) RETURNS smallint LANGUAGE sql STABLE AS $$
    SELECT ((hashtextextended(channel COLLATE "C", 0) & 2147483647) % @schema@.shard_count())::smallint
$$;

-- Writes the sequences into sequence_of as a constant, which spares each publish a lookup by name.
CREATE FUNCTION @schema@.list_sequences(count integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION @schema@.sequence_of(shard integer) RETURNS regclass LANGUAGE sql STABLE AS %L',
        format('SELECT (%L::regclass[])[shard + 1]',
               ARRAY(SELECT '@schema@.stream_seq_' || shard FROM generate_series(0, count - 1) AS shard)));
END $$;
DO $$ BEGIN PERFORM @schema@.list_sequences(@shards@); END $$;

CREATE FUNCTION @schema@.next_seq(channel text) RETURNS bigint LANGUAGE sql AS $$
    SELECT nextval(@schema@.sequence_of(@schema@.shard_of(channel)))
$$;

-- How many shards have ever had rows, which a reshard to fewer leaves as it is.
CREATE FUNCTION @schema@.shards_ever() RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT count(*)::integer FROM generate_series(0, 255) AS shard
    WHERE to_regclass('@schema@.stream_seq_' || shard::text) IS NOT NULL
$$;

-- Every advisory lock of this installation has its key from here.
CREATE FUNCTION @schema@.lock_key(name text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(('pgcourier @schema@ ' || name) COLLATE "C", 0)
$$;

-- Shared by the relays that have a sink, and held by the leader of one of its shards.
CREATE FUNCTION @schema@.member_key(sink text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT @schema@.lock_key('member ' || sink)
$$;
CREATE FUNCTION @schema@.lead_key(sink text, shard integer) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT @schema@.lock_key('lead ' || shard::text || ' ' || sink)
$$;

-- Epochs.
--
-- A channel's epoch is computed, not stored: a hash of the channel's seed, a salt that all
-- channels share, the server's timeline and the stream table's oid. So the very first publish
-- after a failover or a restore has a new epoch, with no relay's help, and rotating a million
-- channels is one setval. The salt is a sequence because every snapshot sees its latest value.
CREATE SEQUENCE @schema@.epoch_salt;
DO $$ BEGIN PERFORM setval('@schema@.epoch_salt', 1); END $$;

CREATE FUNCTION @schema@.recorded_timeline() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT timeline FROM @schema@.installation);
END $$;

-- A standby may not name WAL files, and some hosted servers never do.
CREATE FUNCTION @schema@.timeline() RETURNS text LANGUAGE sql AS $$
    SELECT CASE WHEN pg_is_in_recovery() THEN @schema@.recorded_timeline()
                ELSE left(pg_walfile_name(pg_current_wal_lsn()), 8) END
$$;
DO $$
BEGIN
    UPDATE @schema@.installation SET timeline = @schema@.timeline();
EXCEPTION WHEN OTHERS THEN
    CREATE OR REPLACE FUNCTION @schema@.timeline() RETURNS text LANGUAGE sql AS 'SELECT NULL::text';
END $$;

CREATE FUNCTION @schema@.epoch_on(timeline text, seed bigint) RETURNS text LANGUAGE sql AS $$
    SELECT right(to_hex((1::bigint << 32) | hashtextextended(
        CASE WHEN @schema@.follows_failover()
             THEN '@schema@.stream'::regclass::oid::text || ' ' || coalesce(timeline, '') ELSE '' END COLLATE "C",
        seed # pg_sequence_last_value('@schema@.epoch_salt'))), 8)
$$;

CREATE FUNCTION @schema@.epoch_of(seed bigint) RETURNS text LANGUAGE sql AS $$
    SELECT @schema@.epoch_on(@schema@.timeline(), seed)
$$;

-- IMMUTABLE, so that it is a constant in a plan. A plan ends with its session, and a session sees
-- the timeline change only when a standby is promoted.
CREATE FUNCTION @schema@.primary_timeline() RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'cannot publish on a standby';
    END IF;
    RETURN @schema@.timeline();
END $$;

-- A random salt, because a counter would repeat its values after a restore.
CREATE FUNCTION @schema@.rotate_epoch() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT setval('@schema@.epoch_salt', (uuid_hash_extended(gen_random_uuid(), 0) & ((1::bigint << 62) - 1)) | 1);
    -- A commit waits for the disk only if its transaction wrote a row.
    UPDATE @schema@.installation SET flushed_at = now();
$$;

-- Notes where the database now lives, and returns whether that is somewhere new. A new cluster
-- can hand out the old oid and timeline again, so there the salt changes.
CREATE FUNCTION @schema@.note_whereabouts() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    was         @schema@.installation;
    now_cluster bigint;
    now_oid     oid := '@schema@.stream'::regclass;
BEGIN
    BEGIN
        now_cluster := (pg_control_system()).system_identifier;
    EXCEPTION WHEN insufficient_privilege OR feature_not_supported THEN
        now_cluster := NULL;
    END;
    SELECT * INTO was FROM @schema@.installation FOR UPDATE;
    IF (was.system_identifier, was.stream_oid, was.timeline)
        IS NOT DISTINCT FROM (now_cluster, now_oid, @schema@.timeline()) THEN
        RETURN false;
    END IF;
    IF was.system_identifier <> now_cluster AND was.stream_oid = now_oid
        AND @schema@.follows_failover() THEN
        PERFORM @schema@.rotate_epoch();
    END IF;
    UPDATE @schema@.installation
    SET system_identifier = now_cluster, stream_oid = now_oid, timeline = @schema@.timeline();
    RETURN was.stream_oid IS NOT NULL;
END $$;
DO $$ BEGIN PERFORM @schema@.note_whereabouts(); END $$;

-- Applies the settings that belong to the installation, not to one relay. Null leaves one as it is.
CREATE FUNCTION @schema@.configure(
    max_payload integer, follows_failover boolean, p_retention jsonb
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('configure'));
    UPDATE @schema@.installation SET retention = p_retention
    WHERE p_retention IS NOT NULL AND retention IS DISTINCT FROM p_retention;
    IF max_payload <> @schema@.max_payload() THEN
        EXECUTE format('CREATE OR REPLACE FUNCTION @schema@.max_payload() RETURNS integer
                        LANGUAGE sql STABLE AS %L', 'SELECT ' || max_payload);
    END IF;
    IF follows_failover <> @schema@.follows_failover() THEN
        EXECUTE format('CREATE OR REPLACE FUNCTION @schema@.follows_failover() RETURNS boolean
                        LANGUAGE sql STABLE AS %L', 'SELECT ' || follows_failover);
    END IF;
END $$;
