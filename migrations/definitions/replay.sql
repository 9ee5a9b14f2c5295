-- Replay: sending messages that were already delivered again.
--
-- The command only records a request. Between two batches, the shard's leader adds the requested
-- range to its cursor's gaps (`holes`). The rows then count as undelivered again, so they are
-- ordered, checkpointed and protected from retention like any others.
--
-- A replay of some channels or times leaves out the other rows of its range, but only as it passes
-- them. Say that a replay of channel A has passed row 7, which is on channel B, and the broker then
-- loses that message. Row 7 becomes a gap again, and this time it must be sent. So the selection
-- applies only to the `remaining` rows, which shrink with every checkpoint.

-- A FROM item with the `shard`, `seq` and `created_at` of a source's rows. A null source is the
-- stream. A Centrifugo table that has been dropped has no rows.
CREATE OR REPLACE FUNCTION @schema@.source_rows(source text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT CASE WHEN source IS NULL THEN '@schema@.stream'
                WHEN to_regclass(source) IS NULL THEN '(SELECT shard, seq, created_at FROM @schema@.stream WHERE false)'
                ELSE format('(SELECT shard_id AS shard, id AS seq, created_at FROM %s)', to_regclass(source)) END
$$;

-- A trigger does this, so that `remaining` changes in the same commit as the cursor, whoever writes that.
CREATE OR REPLACE FUNCTION @schema@.advance_replay() RETURNS trigger
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    UPDATE @schema@.replays SET remaining = remaining * NEW.holes
    WHERE (sink, shard) = (NEW.sink, NEW.shard) AND NOT remaining <@ NEW.holes;
    RETURN NULL;
END $$;

CREATE OR REPLACE TRIGGER advance_replay AFTER UPDATE OF holes ON @schema@.cursors
    FOR EACH ROW WHEN (NEW.generation > 0 AND OLD.holes <> NEW.holes) EXECUTE FUNCTION @schema@.advance_replay();

-- Deletes the replay of each shard that has passed all of its range.
CREATE OR REPLACE FUNCTION @schema@.forget_finished_replay(p_sink text) RETURNS void LANGUAGE sql AS $$
    DELETE FROM @schema@.replays WHERE sink = p_sink AND state <> 'asked' AND isempty(remaining)
$$;

-- Requests a replay of the rows published at or after `p_since` and before `p_until`. Either may be
-- null.
CREATE OR REPLACE FUNCTION @schema@.ask_replay(p_sink text, p_since timestamptz, p_until timestamptz, p_pattern text)
RETURNS void LANGUAGE plpgsql SET jit = off AS $$
BEGIN
    PERFORM @schema@.forget_finished_replay(p_sink);
    IF EXISTS (SELECT FROM @schema@.replays WHERE sink = p_sink) THEN
        PERFORM @schema@.refuse(format(
            E'an earlier replay to %s is not finished\nhint: wait for it, or run pgcourier replay %1$s --cancel', p_sink));
    END IF;
    EXECUTE format(
        'INSERT INTO @schema@.replays (sink, shard, span, since, until, pattern)
         SELECT $1, shard, int8multirange(int8range(min(seq), max(seq) + 1)), $2, $3, $4 FROM %s AS s
         WHERE created_at >= coalesce($2, ''-infinity'') AND created_at < coalesce($3, ''infinity'')
           AND shard IN (SELECT shard FROM @schema@.cursors WHERE sink = $1)
         GROUP BY shard', @schema@.source_rows((SELECT source FROM @schema@.sinks WHERE name = p_sink)))
    USING p_sink, p_since, p_until, p_pattern;
END $$;

-- Called by a shard's leader to start or cancel a replay, if that was requested. Returns whether it
-- did. It raises the term, so that a checkpoint that was sent earlier and arrives later cannot
-- overwrite the changed cursor.
CREATE OR REPLACE FUNCTION @schema@.turn_replay(p_sink text, p_shard smallint, p_term bigint) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    c @schema@.cursors;
    r @schema@.replays;
BEGIN
    SELECT * INTO c FROM @schema@.cursors WHERE (sink, shard, term) = (p_sink, p_shard, p_term) FOR NO KEY UPDATE;
    SELECT * INTO r FROM @schema@.replays WHERE (sink, shard) = (c.sink, c.shard) AND state <> 'begun' FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF r.state = 'asked' THEN
        r.span := r.span * int8multirange(int8range(0, c.highest + 1)) - c.holes;
        c.holes := c.holes + r.span;
        UPDATE @schema@.replays SET state = 'begun', span = r.span, remaining = r.span
        WHERE (sink, shard) = (p_sink, p_shard);
    ELSE
        c.holes := c.holes - r.remaining;
        DELETE FROM @schema@.replays WHERE (sink, shard) = (p_sink, p_shard);
    END IF;
    UPDATE @schema@.cursors SET holes = c.holes, term = term + 1, generation = generation + 1
    WHERE (sink, shard) = (p_sink, p_shard);
    RETURN true;
END $$;

-- Deletes the requests that no leader has started, and asks the leaders to cancel the others.
CREATE OR REPLACE FUNCTION @schema@.cancel_replay(p_sink text) RETURNS void LANGUAGE sql AS $$
    SELECT @schema@.forget_finished_replay(p_sink);
    DELETE FROM @schema@.replays WHERE sink = p_sink AND state = 'asked';
    UPDATE @schema@.replays SET state = 'cancelled' WHERE sink = p_sink;
$$;
