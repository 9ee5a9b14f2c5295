-- Shards, advisory lock keys, epochs, and the settings that belong to the whole installation.
--
-- ../README.md describes the tables, and the seven functions that hold settings and so are not
-- defined here: shard_count, era, sequence_of, max_payload, follows_failover, stream_time and
-- timeline.

-- The first seq of a shard-map version, which era() returns and each reshard raises; see
-- reshard.sql.
CREATE OR REPLACE FUNCTION @schema@.era_start(era bigint) RETURNS bigint LANGUAGE sql IMMUTABLE AS 'SELECT era << 48';

-- The shard that a channel's messages go to. PostgreSQL's hash partitioning depends on
-- hashtextextended, so its results do not change from one PostgreSQL version to the next.
CREATE OR REPLACE FUNCTION @schema@.shard_of(channel text) RETURNS smallint LANGUAGE sql STABLE AS $$
    SELECT ((hashtextextended(channel COLLATE "C", 0) & 2147483647) % @schema@.shard_count())::smallint
$$;

-- Rewrites sequence_of() with the first `count` shards' sequences as a constant array, so that a
-- publish need not look its sequence up by name.
CREATE OR REPLACE FUNCTION @schema@.list_sequences(count integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format(
        'CREATE OR REPLACE FUNCTION @schema@.sequence_of(shard integer) RETURNS regclass LANGUAGE sql STABLE AS %L',
        format('SELECT (%L::regclass[])[shard + 1]',
               ARRAY(SELECT '@schema@.stream_seq_' || shard FROM generate_series(0, count - 1) AS shard)));
END $$;

-- Takes the next seq of the channel's shard.
CREATE OR REPLACE FUNCTION @schema@.next_seq(channel text) RETURNS bigint LANGUAGE sql AS $$
    SELECT nextval(@schema@.sequence_of(@schema@.shard_of(channel)))
$$;

-- The highest number of shards that there has ever been. A reshard to fewer does not lower it.
CREATE OR REPLACE FUNCTION @schema@.shards_ever() RETURNS integer LANGUAGE sql STABLE AS $$
    SELECT count(*)::integer FROM generate_series(0, 255) AS shard
    WHERE to_regclass('@schema@.stream_seq_' || shard::text) IS NOT NULL
$$;

-- The key of one of this installation's advisory locks. Relays of different versions meet at these
-- locks, so the names that are passed here must never change.
CREATE OR REPLACE FUNCTION @schema@.lock_key(name text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT hashtextextended(('pgcourier @schema@ ' || name) COLLATE "C", 0)
$$;

-- Every relay that runs a sink holds this lock in shared mode.
CREATE OR REPLACE FUNCTION @schema@.member_key(sink text) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT @schema@.lock_key('member ' || sink)
$$;

-- The leader of one shard of a sink holds this lock exclusively.
CREATE OR REPLACE FUNCTION @schema@.lead_key(sink text, shard integer) RETURNS bigint LANGUAGE sql IMMUTABLE AS $$
    SELECT @schema@.lock_key('lead ' || shard::text || ' ' || sink)
$$;

-- Epochs.
--
-- A channel's epoch tells a consumer whether the offset that it remembers still means the same. The
-- epoch is computed, not stored. It is a hash of four things: the channel's seed, a salt that all
-- channels share, the server's timeline and the stream table's oid. A failover changes the
-- timeline, and restoring a dump changes the oid, so the very first publish after either has a new
-- epoch without help from a relay. Changing the epochs of a million channels takes one setval. The
-- salt is kept in a sequence because every snapshot, however old, sees a sequence's latest value.

-- The timeline that a relay last recorded. A standby uses it, because it cannot ask for its own.
CREATE OR REPLACE FUNCTION @schema@.recorded_timeline() RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (SELECT timeline FROM @schema@.installation);
END $$;

-- The epoch of the channel with this seed, on the given timeline. The salt is null in a database that
-- was made from a dump of only the schema.
CREATE OR REPLACE FUNCTION @schema@.epoch_on(timeline text, seed bigint) RETURNS text LANGUAGE sql AS $$
    SELECT right(to_hex((1::bigint << 32) | hashtextextended(
        CASE WHEN @schema@.follows_failover()
             THEN '@schema@.stream'::regclass::oid::text || ' ' || coalesce(timeline, '') ELSE '' END COLLATE "C",
        seed # coalesce(pg_sequence_last_value('@schema@.epoch_salt'), 1))), 8)
$$;

-- The current epoch of the channel with this seed. Works on a standby too.
CREATE OR REPLACE FUNCTION @schema@.epoch_of(seed bigint) RETURNS text LANGUAGE sql AS $$
    SELECT @schema@.epoch_on(@schema@.timeline(), seed)
$$;

-- The timeline, for writers. It is declared IMMUTABLE so that the planner computes it once for each
-- plan. That is safe: a plan ends with its session, the timeline changes under a session only when
-- a standby is promoted, and on a standby this function fails.
CREATE OR REPLACE FUNCTION @schema@.primary_timeline() RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF pg_is_in_recovery() THEN
        RAISE read_only_sql_transaction USING MESSAGE = 'cannot publish on a standby';
    END IF;
    RETURN @schema@.timeline();
END $$;

-- Gives every channel a new epoch. The salt is random, because a counter would go back with a
-- restore and then repeat its values.
CREATE OR REPLACE FUNCTION @schema@.rotate_epoch() RETURNS void
LANGUAGE sql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT setval('@schema@.epoch_salt', (uuid_hash_extended(gen_random_uuid(), 0) & ((1::bigint << 62) - 1)) | 1);
    -- Makes the new salt durable: a commit waits for the disk only if its transaction wrote a row.
    UPDATE @schema@.installation SET flushed_at = now();
$$;

-- The cluster's system identifier, or null on a hosted server that does not reveal it.
CREATE OR REPLACE FUNCTION @schema@.cluster_id() RETURNS bigint
LANGUAGE plpgsql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (pg_control_system()).system_identifier;
EXCEPTION WHEN insufficient_privilege OR feature_not_supported THEN
    RETURN NULL;
END $$;

-- Records the cluster, the timeline and the stream's oid, and returns whether they differ from the
-- last record, which means a failover or a restore. A restore into a new cluster can by chance give
-- the same oid and timeline as before, and so the same epochs. In that case the salt is changed.
CREATE OR REPLACE FUNCTION @schema@.note_whereabouts() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    was         @schema@.installation;
    now_cluster bigint := @schema@.cluster_id();
    now_oid     oid := '@schema@.stream'::regclass;
BEGIN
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

-- Stores the settings that belong to the installation, not to one relay. Null leaves a setting as
-- it is. `migrate` calls this, and so does a relay whenever it connects.
CREATE OR REPLACE FUNCTION @schema@.configure(
    max_payload integer, follows_failover boolean, p_retention jsonb
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('configure'));
    PERFORM @schema@.insert_missing_rows();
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
