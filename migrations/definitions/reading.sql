-- Reading a channel's state and history.
--
-- These functions are STABLE, so all their queries use one snapshot, the caller's. They write
-- nothing, and work on a standby.

-- Raises the error that tells a subscriber to load the state again.
CREATE OR REPLACE FUNCTION @schema@.cannot_resume(why text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    RAISE SQLSTATE 'CR001' USING MESSAGE = 'the position cannot be resumed: ' || why,
        HINT = 'Load the state again, and go on from its position.';
END $$;

-- A channel's top offset and epoch. Fails if `expected` is given and is not the channel's epoch. A
-- channel has a row as soon as any call has locked it, but shows no epoch until it has used an
-- offset.
CREATE OR REPLACE FUNCTION @schema@.position_of(
    name text, expected text, OUT top_offset bigint, OUT epoch text
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    SELECT c.top_offset, @schema@.epoch_of(c.epoch_seed) INTO top_offset, epoch
    FROM @schema@.channels c WHERE c.channel = name;
    IF expected IS NOT NULL AND expected IS DISTINCT FROM epoch THEN
        PERFORM @schema@.cannot_resume('the channel is in another epoch');
    END IF;
    top_offset := coalesce(top_offset, 0);
    epoch := CASE WHEN top_offset > 0 THEN epoch END;
END $$;

-- Checks a page size, and supplies the default.
CREATE OR REPLACE FUNCTION @schema@.checked_rows(max_rows integer) RETURNS integer LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF max_rows NOT BETWEEN 1 AND 100000 THEN
        PERFORM @schema@.refuse('max_rows must be 1 to 100000');
    END IF;
    RETURN coalesce(max_rows, 1000);
END $$;

-- A channel's top offset, its epoch and its number of keys.
CREATE OR REPLACE FUNCTION @schema@.top(channel text) RETURNS @schema@.channel_top
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT top_offset, epoch, (SELECT count(*) FROM @schema@.keys k WHERE k.channel = $1 COLLATE "C")
    FROM @schema@.position_of(@schema@.checked_channel($1) COLLATE "C", NULL)
$$;

-- The top offsets and epochs of many channels, which a subscriber's listener polls.
CREATE OR REPLACE FUNCTION @schema@.positions(names text[]) RETURNS TABLE (channel text, top_offset bigint, epoch text)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT c.channel, c.top_offset, @schema@.epoch_of(c.epoch_seed)
    FROM @schema@.channels c WHERE c.channel = ANY (names COLLATE "C")
$$;

-- A page of a channel's keys. An entry's `cursor` is its sort key, not a row number. So even if
-- other keys are added or removed between two pages, a key that did not change is neither skipped
-- nor repeated.
CREATE OR REPLACE FUNCTION @schema@.state(
    channel text, key text DEFAULT NULL, after text DEFAULT NULL, max_rows integer DEFAULT NULL,
    order_by text DEFAULT 'key', epoch text DEFAULT NULL
) RETURNS SETOF @schema@.state_entry
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_sort = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    name   text COLLATE "C" := @schema@.checked_channel(channel);
    size   integer := @schema@.checked_rows(max_rows);
    by_key boolean := coalesce(order_by, 'key') = 'key';
    place  text[] := regexp_match(after COLLATE "C", CASE WHEN by_key THEN '^(k):(.+)$' ELSE '^(-?\d{1,19}):(.+)$' END);
    at     record;
BEGIN
    IF order_by NOT IN ('key', 'score', 'score desc') THEN
        PERFORM @schema@.refuse('order_by must be ''key'', ''score'' or ''score desc''');
    ELSIF after IS NOT NULL AND (place IS NULL
        OR nullif(place[1], 'k')::numeric NOT BETWEEN -9223372036854775808 AND 9223372036854775807) THEN
        PERFORM @schema@.refuse('after must be the cursor of a page in the same order');
    END IF;
    at := @schema@.position_of(name, epoch);
    RETURN QUERY EXECUTE concat(
        'SELECT key, payload, headers, channel_offset, score, expires_at, ',
        CASE WHEN by_key THEN '''k:''' ELSE 'coalesce(score, 0) || '':''' END,
        ' || key, $5, $6, payload_bytes, type FROM @schema@.keys WHERE channel = $1',
        CASE WHEN key IS NOT NULL THEN ' AND key = $2' END,
        CASE WHEN after IS NULL THEN ''
             WHEN by_key THEN ' AND key > $4'
             WHEN order_by = 'score' THEN ' AND (coalesce(score, 0), key) > ($3::bigint, $4)'
             ELSE ' AND (coalesce(score, 0), key) < ($3::bigint, $4)' END,
        CASE WHEN by_key THEN ' ORDER BY key'
             WHEN order_by = 'score' THEN ' ORDER BY coalesce(score, 0), key'
             ELSE ' ORDER BY coalesce(score, 0) DESC, key DESC' END,
        ' LIMIT $7')
    USING name, key, place[1], place[2], at.top_offset, at.epoch, size;
END $$;

-- A page of a channel's messages.
--
-- Offsets have no gaps, so the page's range of offsets is known before reading. If fewer rows come
-- back than the range has, retention has removed some, and the call fails. Only a call without
-- after_offset may start later than offset 1, at the oldest row that is left.
CREATE OR REPLACE FUNCTION @schema@.history(
    channel text, after_offset bigint DEFAULT NULL, before_offset bigint DEFAULT NULL,
    epoch text DEFAULT NULL, max_rows integer DEFAULT NULL, newest_first boolean DEFAULT false
) RETURNS SETOF @schema@.history_entry
LANGUAGE plpgsql STABLE SECURITY DEFINER
SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off AS $$
DECLARE
    name     text COLLATE "C" := @schema@.checked_channel(channel);
    size     integer := @schema@.checked_rows(max_rows);
    top      bigint;
    low      bigint;
    high     bigint;
    returned bigint;
BEGIN
    IF after_offset < 0 THEN
        PERFORM @schema@.refuse('after_offset must not be negative');
    ELSIF before_offset < 1 THEN
        PERFORM @schema@.refuse('before_offset must be above 0');
    END IF;
    top := (@schema@.position_of(name, epoch)).top_offset;
    IF after_offset > top THEN
        PERFORM @schema@.cannot_resume('after_offset is beyond the channel''s top');
    END IF;
    high := least(before_offset - 1, top);
    low := coalesce(after_offset + 1, (
        SELECT min(s.channel_offset) FROM @schema@.stream s
        WHERE s.channel = name AND s.channel_offset <= high
    ), CASE WHEN before_offset IS NULL THEN high + 1 ELSE 1 END);
    IF newest_first THEN
        low := greatest(low, high - size + 1);
    ELSE
        high := least(high, low + size - 1);
    END IF;
    RETURN QUERY
        SELECT s.shard, s.seq, s.id, s.channel, s.channel_offset, s.epoch, s.key, s.type, s.headers,
               s.payload, s.payload_bytes, s.removed, s.created_at, s.previous, s.previous_bytes, s.size
        FROM @schema@.stream s WHERE s.channel = name AND s.channel_offset BETWEEN low AND high
        ORDER BY CASE WHEN newest_first THEN -s.channel_offset ELSE s.channel_offset END;
    GET DIAGNOSTICS returned = ROW_COUNT;
    IF returned <= high - low THEN
        PERFORM @schema@.cannot_resume('rows in that range are past retention');
    END IF;
END $$;
