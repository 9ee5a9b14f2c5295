-- Sealing past days, so that a read costs the same with a year of partitions as with a week.
--
-- The relay reads by seq, but the stream is partitioned by time, so a plain read would lock and search
-- every partition. Guessing a time from the clock would lose a row as soon as the clock went back.
-- Instead, a past day's partition is sealed: each shard's highest seq in it is noted in sealed_seqs,
-- and a trigger notes any row that is added later. So in every snapshot, no sealed partition has a
-- row above its shard's highest entry in sealed_seqs.
--
-- Say that shard 3 has the entry 900. A read from 950 leaves out the sealed partitions. A read from
-- 800, by a sink that is catching up, finds the entry and searches all of them.

CREATE OR REPLACE FUNCTION @schema@.note_late_row() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    -- An INSERT, unlike an UPDATE, never makes one writer wait for another.
    INSERT INTO @schema@.sealed_seqs (shard, seq) VALUES (NEW.shard, NEW.seq);
    RETURN NULL;
END $$;

-- The sealed partitions. One that was restored, or dropped and created again, is sealed anew.
CREATE OR REPLACE VIEW @schema@.sealed AS
    SELECT day, partition FROM @schema@.sealed_partitions
    WHERE to_regclass('@schema@.stream_' || to_char(day::timestamp, 'YYYYMMDD')) = partition
      AND (partition IN (SELECT inhrelid FROM pg_inherits WHERE inhparent = '@schema@.stream'::regclass)) IS true;

-- The start and the end of each of the four longest unbroken runs of sealed days. A day without a
-- partition ends a run, because its rows are in DEFAULT.
--
-- It is declared IMMUTABLE so that the planner calls it, and leaves those partitions out of the plan.
-- That is safe: adding, dropping or sealing a partition invalidates the plan.
CREATE OR REPLACE FUNCTION @schema@.sealed_days() RETURNS timestamptz[] LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN ARRAY(
        SELECT unnest(ARRAY[lower(run), upper(run)])::timestamp AT TIME ZONE 'UTC' FROM (
            SELECT run FROM unnest((SELECT range_agg(daterange(day, day + 1)) FROM @schema@.sealed)) AS run
            ORDER BY upper(run) - lower(run) DESC LIMIT 4) AS longest);
END $$;

-- Whether a time is outside `days`, which is a result of sealed_days(). The planner inlines it.
CREATE OR REPLACE FUNCTION @schema@.is_outside(at timestamptz, days timestamptz[]) RETURNS boolean
LANGUAGE sql IMMUTABLE AS $$
    SELECT (days[1] IS NULL OR at < days[1] OR at >= days[2]) AND (days[3] IS NULL OR at < days[3] OR at >= days[4])
       AND (days[5] IS NULL OR at < days[5] OR at >= days[6]) AND (days[7] IS NULL OR at < days[7] OR at >= days[8])
$$;

-- Seals up to 16 partitions whose day ended over an hour ago, and returns whether there may be more.
-- One that a writer or autovacuum is using is left for a later call.
CREATE OR REPLACE FUNCTION @schema@.seal_partitions() RETURNS boolean
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET jit = off AS $$
DECLARE
    past   record;
    shards integer := @schema@.shards_ever();
    count  integer := 0;
BEGIN
    DELETE FROM @schema@.sealed_partitions WHERE (day IN (SELECT day FROM @schema@.sealed)) IS false;
    FOR past IN
        SELECT partition, (starts AT TIME ZONE 'UTC')::date AS day FROM @schema@.partitions
        WHERE ends < now() - interval '1 hour' AND partition::oid NOT IN (SELECT partition FROM @schema@.sealed_partitions)
        ORDER BY ends DESC
    LOOP
        BEGIN
            EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE NOWAIT', past.partition);
        EXCEPTION WHEN lock_not_available THEN
            CONTINUE;
        END;
        EXECUTE format('CREATE OR REPLACE TRIGGER note_late_row AFTER INSERT OR UPDATE OF shard, seq ON %1$s
                            FOR EACH ROW EXECUTE FUNCTION @schema@.note_late_row();
                        ALTER TABLE %1$s ENABLE ALWAYS TRIGGER note_late_row', past.partition);
        EXECUTE format('INSERT INTO @schema@.sealed_seqs (shard, seq)
                        SELECT n, seq FROM generate_series(0, $1 - 1) AS n,
                             LATERAL (SELECT seq FROM %s WHERE shard = n ORDER BY seq DESC LIMIT 1) AS top', past.partition)
        USING shards;
        INSERT INTO @schema@.sealed_partitions (day, partition) VALUES (past.day, past.partition) ON CONFLICT DO NOTHING;
        count := count + 1;
        EXIT WHEN count = 16;
    END LOOP;
    -- Only each shard's highest entry matters.
    DELETE FROM @schema@.sealed_seqs WHERE entry = ANY (ARRAY(
        SELECT entry FROM @schema@.sealed_seqs s
        WHERE seq < (SELECT max(seq) FROM @schema@.sealed_seqs WHERE shard = s.shard) LIMIT 50000));
    RETURN count = 16;
END $$;
