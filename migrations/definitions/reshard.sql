-- Changing the number of shards.
--
-- After a reshard a channel has rows in two shards, which have different leaders, and its order
-- must still hold. So each reshard starts a new shard-map version, which era() returns. Every
-- sequence jumps to the next multiple of 2^48, so a row's seq shows its version. A sink is sent no
-- row of one version while it has undelivered rows of an earlier one.
--
-- Say a channel's offset 7 is in shard 5 with seq 900. After a reshard, its offset 8 is in shard 2
-- with seq 2^48 + 1. The leader of shard 2 waits until no shard has an undelivered row below 2^48,
-- and so 7 is delivered before 8.
--
-- The same rule keeps the order for a sink that is behind, is added later, or is replayed. Writers
-- wait only for the switch itself. A shard that goes out of use keeps its cursors.

-- Whether a sink has undelivered rows, or a requested replay, from before shard-map version `era`.
CREATE OR REPLACE FUNCTION @schema@.owes_before(p_sink text, era integer) RETURNS boolean
LANGUAGE sql STABLE SET enable_seqscan = off SET jit = off AS $$
    SELECT EXISTS (
            SELECT FROM @schema@.cursors c,
                 unnest((c.holes + int8multirange(int8range(c.highest + 1, NULL)))
                        * int8multirange(int8range(0, @schema@.era_start(era)))) AS pending,
                 LATERAL (SELECT FROM @schema@.stream s
                          WHERE s.shard = c.shard AND s.seq >= lower(pending) AND s.seq < upper(pending)
                          ORDER BY s.seq LIMIT 1) AS one
            WHERE c.sink = p_sink)
        OR EXISTS (SELECT FROM @schema@.replays WHERE sink = p_sink AND state = 'asked' AND lower(span) < @schema@.era_start(era))
$$;

-- Switches to `count` shards.
CREATE OR REPLACE FUNCTION @schema@.reshard(count integer) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    era    integer;
    reader text;
    locks  record;
BEGIN
    IF count NOT BETWEEN 1 AND 256 THEN
        PERFORM @schema@.refuse('count must be 1 to 256');
    END IF;
    -- Blocks another reshard, and the adding of sinks.
    LOCK TABLE @schema@.sinks IN SHARE ROW EXCLUSIVE MODE;
    locks := @schema@.lock_table('{}', 0, count);
    IF locks.needed > locks.allowed AND count > @schema@.shards_ever() THEN
        PERFORM @schema@.refuse(format(
            E'with %s shards the relays would need %s locks, and they may take only %s, which is half of the server''s lock table\n'
            'hint: choose fewer shards, or set max_locks_per_transaction = %s and restart PostgreSQL',
            count, locks.needed, locks.allowed, locks.setting));
    END IF;
    era := @schema@.era() + 1;
    FOR shard IN @schema@.shards_ever() .. count - 1 LOOP
        EXECUTE format('CREATE SEQUENCE @schema@.stream_seq_%s CACHE 1', shard);
        FOR reader IN
            SELECT DISTINCT grantee::regrole::text FROM pg_class, aclexplode(relacl)
            WHERE oid = @schema@.sequence_of(0) AND grantee NOT IN (0, relowner)
        LOOP
            EXECUTE format('GRANT SELECT ON @schema@.stream_seq_%s TO %s', shard, reader);
        END LOOP;
        INSERT INTO @schema@.cursors (sink, shard, highest, holes)
        SELECT name, shard, 0, '{}' FROM @schema@.sinks WHERE source IS NULL;
    END LOOP;

    SET LOCAL lock_timeout = '40ms';
    LOCK TABLE ONLY @schema@.stream IN EXCLUSIVE MODE;
    PERFORM @schema@.list_sequences(@schema@.shards_ever());
    FOR shard IN 0 .. count - 1 LOOP
        -- Unlike setval, RESTART is undone if the transaction rolls back.
        EXECUTE format('ALTER SEQUENCE @schema@.stream_seq_%s RESTART %s', shard, @schema@.era_start(era));
        PERFORM nextval(@schema@.sequence_of(shard));
    END LOOP;
    EXECUTE format('CREATE OR REPLACE FUNCTION @schema@.shard_count() RETURNS integer LANGUAGE sql STABLE AS %L', 'SELECT ' || count);
    EXECUTE format('CREATE OR REPLACE FUNCTION @schema@.era() RETURNS integer LANGUAGE sql STABLE AS %L', 'SELECT ' || era);
END $$;
