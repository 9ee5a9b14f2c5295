-- Backfill: publishing the rows that a captured table already has. src/capture/backfill.rs drives it.
--
-- What is left to publish is a set of key ranges, in backfill_ranges. Several connections each cut a small
-- range off, read its rows without a lock, build their messages and append them. The append deletes the
-- range, so an interrupted backfill neither repeats nor skips a row.
--
-- A backfilled row must not be delivered after a newer change of that row. So the append looks at the
-- range again, and leaves out every row that has been updated or deleted since it was read. Such a row
-- has a message of its own. What keeps a change from slipping in after that look depends on the route:
--
--   * By trigger, the look locks the rows until the append commits.
--   * With logical capture no row is locked. Every append of changes calls advance_capture, and an
--     advisory lock keeps that waiting until the append commits.
--
-- With logical capture, a row must not overtake older changes either. Say it is read with n = 5 while the
-- relay has appended the updates only up to n = 3. Consumers would see 5, 4, 5. So between reading and
-- appending, the backfill writes a watermark to the WAL and waits until the relay has passed it.
--
-- These functions run with the caller's privileges, in a session that src/store/admin/backfill.rs prepares.

-- The SQL for the order in which a backfill reads the table `t`: by key, or else by place in its file.
--
-- `key_order` changes when ranges stop meaning what they did: if a key column gets another type or
-- collation, or a table without a key is rewritten.
CREATE OR REPLACE FUNCTION @schema@.backfill_key(
    c @schema@.captures, OUT columns text[], OUT types text[], OUT key_order text
) LANGUAGE plpgsql STABLE AS $$
BEGIN
    IF c.spec -> 'key' = '[]' THEN
        SELECT '{t.ctid}', '{tid}', string_agg(pg_relation_filenode(relid)::text, ' ' ORDER BY relid)
        INTO columns, types, key_order FROM @schema@.tables_of(c.relation) AS relid;
        key_order := concat('ctid ', @schema@.tables_version(), ' ', key_order);
        RETURN;
    END IF;
    SELECT array_agg(format('t.%I::%s', name, type) ORDER BY place), array_agg(type ORDER BY place),
           string_agg(concat_ws(' ', attnum, atttypid, attcollation), ', ' ORDER BY place)
    INTO columns, types, key_order
    FROM @schema@.key_columns(c.spec, c.relation) JOIN pg_attribute ON (attrelid, attname) = (c.relation::oid, name);
    IF columns IS NULL THEN
        PERFORM @schema@.refuse(format('cannot backfill %s: it no longer has the key that it was captured by', c.relation));
    END IF;
END $$;

-- The text with these bytes. Unlike convert_from, whose result has the collation "C", it leaves the
-- collation of a comparison to the column that it is compared with.
CREATE OR REPLACE FUNCTION @schema@.text_from_hex(hex text) RETURNS text LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN convert_from(decode(hex, 'hex'), getdatabaseencoding());
END $$;

-- The SQL condition for the keys above `after`, up to and including `until`. A key is written as bytes,
-- because the command could not be sent one that has no UTF-8 form.
CREATE OR REPLACE FUNCTION @schema@.key_range(columns text[], types text[], after text[], until text[]) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT string_agg(format('(%s) %s (%s)', array_to_string(columns, ', '), operator, (
               SELECT string_agg(format('@schema@.text_from_hex(%L)::%s', encode(convert_to(part, getdatabaseencoding()), 'hex'), type), ', ')
               FROM unnest(CASE operator WHEN '>' THEN after ELSE until END, types) AS k (part, type))), ' AND ')
    FROM unnest('{>,<=}'::text[]) AS operator WHERE operator = '<=' OR after IS NOT NULL
$$;

-- The search_path on which the comparison operators of a capture's key are found. Without its
-- extension's schema, a citext key would be compared as text, but sorted as citext.
CREATE OR REPLACE FUNCTION @schema@.backfill_search_path(p_name text) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat_ws(', ', 'pg_catalog', string_agg(DISTINCT operators::text, ', '), 'pg_temp')
    FROM @schema@.captures c, @schema@.key_columns(c.spec, c.relation) WHERE c.name = p_name
$$;

-- The SQL for a number that identifies one version of the row `t`.
CREATE OR REPLACE FUNCTION @schema@.row_version_expression() RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'hashtidextended(t.ctid, t.tableoid::bigint << 32 | t.xmin::text::bigint)'
$$;

-- Text that changes whenever rows may have changed, or got new versions, without a message, or the capture's
-- columns have changed.
CREATE OR REPLACE FUNCTION @schema@.storage_of(relation oid) RETURNS text LANGUAGE sql STABLE AS $$
    SELECT concat_ws(' ', @schema@.columns_digest(relation),
                     (SELECT jsonb_hash_extended(spec, 0) FROM @schema@.captures c WHERE c.relation = $1),
                     sum(hashoidextended(pg_relation_filenode(relid), 0)))
    FROM @schema@.tables_of(relation) AS relid
$$;

-- Whether a declared capture is due for its one backfill. A table that was created after its section always is,
-- or the rows that it got before a relay saw it would be missed. An outbox without a key cannot be backfilled.
CREATE OR REPLACE FUNCTION @schema@.awaits_backfill(c @schema@.captures) RETURNS boolean LANGUAGE sql STABLE AS $$
    SELECT NOT c.is_backfilled AND NOT (c.spec ? 'outbox' AND c.spec -> 'key' = '[]') AND EXISTS (
        SELECT FROM @schema@.capture_sections s, pg_class t
        WHERE s.name = c.section AND t.oid = c.relation AND (s.settings -> 'backfill' = 'true' OR c.relation <> ALL (s.older_tables)))
$$;

-- Starts a backfill unless one is under way. Returns the ranges that are left, with the first in key order
-- first if only one connection has been working on them.
CREATE OR REPLACE FUNCTION @schema@.begin_backfill(p_name text) RETURNS SETOF bigint LANGUAGE plpgsql AS $$
DECLARE
    c @schema@.captures;
    k record;
BEGIN
    -- The connections of an interrupted backfill hold this until their last statements have ended.
    PERFORM pg_advisory_xact_lock(@schema@.lock_key('backfill ranges ' || p_name));
    SELECT * INTO STRICT c FROM @schema@.captures WHERE name = p_name FOR NO KEY UPDATE;
    k := @schema@.backfill_key(c);
    -- What was missed so far is no reason for an alarm after this backfill.
    IF c.backfill_until IS NULL OR EXISTS (SELECT FROM @schema@.backfill_ranges WHERE capture = p_name AND key_order <> k.key_order) THEN
        DELETE FROM @schema@.backfill_ranges WHERE capture = p_name;
        IF c.spec -> 'key' = '[]' THEN
            SELECT ARRAY[format('(%s,0)', max(pg_relation_size(relid)) / current_setting('block_size')::integer)]
            INTO c.backfill_until FROM @schema@.tables_of(c.relation) AS relid;
        ELSE
            EXECUTE format('SELECT ARRAY[%s::text] FROM %s t ORDER BY %s DESC LIMIT 1', array_to_string(k.columns, '::text, '),
                           @schema@.rows_of(c.relation), array_to_string(k.columns, ' DESC, ')) INTO c.backfill_until;
        END IF;
        UPDATE @schema@.captures
        SET backfill_until = c.backfill_until, backfill_after = NULL, backfilled = 0, gap = false, gap_cause = NULL,
            is_backfilled = is_backfilled OR c.backfill_until IS NULL,
            watched = @schema@.watched_state(c)
        WHERE name = p_name RETURNING * INTO c;
    END IF;
    -- A backfill that the first release began has no ranges, and has come as far as backfill_after.
    INSERT INTO @schema@.backfill_ranges (capture, key_order, after, until)
    SELECT p_name, k.key_order, c.backfill_after, c.backfill_until
    WHERE c.backfill_until IS NOT NULL AND NOT EXISTS (SELECT FROM @schema@.backfill_ranges WHERE capture = p_name);
    RETURN QUERY SELECT range_id FROM @schema@.backfill_ranges WHERE capture = p_name ORDER BY range_id DESC;
END $$;

-- A range and its capture. Fails if the backfill cannot go on.
CREATE OR REPLACE FUNCTION @schema@.open_range(
    p_range bigint, OUT r @schema@.backfill_ranges, OUT c @schema@.captures, OUT columns text[], OUT types text[]
) LANGUAGE plpgsql AS $$
DECLARE
    k record;
BEGIN
    SELECT * INTO r FROM @schema@.backfill_ranges WHERE range_id = p_range FOR UPDATE;
    SELECT * INTO c FROM @schema@.captures WHERE name = r.capture AND backfill_until IS NOT NULL;
    IF NOT FOUND THEN
        PERFORM @schema@.refuse('the capture was removed, or its replication slot was replaced');
    END IF;
    k := @schema@.backfill_key(c);
    IF k.key_order <> r.key_order THEN
        PERFORM @schema@.refuse(format('the rows of %s are now in another order, so the backfill must start again', c.relation));
    END IF;
    columns := k.columns;
    types := k.types;
END $$;

-- Cuts about `size` rows off the start of a range, as a new range. If it has no more than that, it is
-- returned itself.
CREATE OR REPLACE FUNCTION @schema@.cut_range(p_range bigint, size integer) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    o     record := @schema@.open_range(p_range);
    r     @schema@.backfill_ranges := o.r;
    bound text[] := r.until;
    last  text[];
    piece bigint;
BEGIN
    -- The append that follows is what has to be durable.
    SET LOCAL synchronous_commit = off;
    -- Places in a file have no index, so the search for the last one is limited to some pages.
    IF o.columns = '{t.ctid}' THEN
        bound := ARRAY[least(r.until[1]::tid, format('(%s,0)', coalesce((r.after[1]::point)[0], 0) + size / 32 + 1)::tid)::text];
    END IF;
    EXECUTE format('SELECT ARRAY[%s::text] FROM (SELECT t.ctid, t.* FROM %s t WHERE %s ORDER BY %s OFFSET %s LIMIT 1) t',
                   array_to_string(o.columns, '::text, '), @schema@.rows_of((o.c).relation),
                   @schema@.key_range(o.columns, o.types, r.after, bound), array_to_string(o.columns, ', '), size - 1) INTO last;
    last := coalesce(last, bound);
    IF last = r.until THEN
        RETURN p_range;
    END IF;
    INSERT INTO @schema@.backfill_ranges (capture, key_order, after, until) VALUES (r.capture, r.key_order, r.after, last)
    RETURNING range_id INTO piece;
    UPDATE @schema@.backfill_ranges SET after = last WHERE range_id = p_range;
    RETURN piece;
END $$;

-- How to read a capture's rows, for as long as `storage` is current. `columns` is a select list of the row's
-- version and then the columns in `description`. In `as_json`, one JSON object takes the columns' place, which
-- works for any value.
CREATE OR REPLACE FUNCTION @schema@.describe_backfill(
    p_name text, OUT relation oid, OUT storage text, OUT description jsonb, OUT columns text, OUT as_json text
) LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    c @schema@.captures;
BEGIN
    SELECT * INTO STRICT c FROM @schema@.captures WHERE name = p_name;
    relation := c.relation;
    storage := @schema@.storage_of(c.relation);
    SELECT @schema@.describe_columns(c.relation, array_agg(convert_to(attname, getdatabaseencoding()) ORDER BY attnum),
                                     array_agg(atttypid ORDER BY attnum), array_agg(atttypmod ORDER BY attnum), '{}')
    INTO description FROM pg_attribute WHERE attrelid = c.relation AND attnum > 0 AND NOT attisdropped;
    SELECT concat_ws(', ', @schema@.row_version_expression(), string_agg(CASE WHEN is_hidden THEN 'NULL' ELSE format('t.%I', name) END, ', ')),
           format('%s, (@schema@.read_row(%L, %s, %s)).content - %L::text[]', @schema@.row_version_expression(), c.spec, relation,
                  @schema@.whole_row(relation), coalesce(array_agg(name) FILTER (WHERE is_hidden), '{}'))
    INTO columns, as_json FROM jsonb_to_recordset(description -> 'columns') AS item (name text, is_hidden boolean);
END $$;

-- The rest of a query for a range's rows after its select list, and the `source` for their messages.
CREATE OR REPLACE FUNCTION @schema@.describe_range(p_range bigint, OUT clauses text, OUT source jsonb) LANGUAGE plpgsql AS $$
DECLARE
    o record := @schema@.open_range(p_range);
BEGIN
    SET LOCAL synchronous_commit = off;
    clauses := format('FROM %s t WHERE %s ORDER BY %s', @schema@.rows_of((o.c).relation),
                      @schema@.key_range(o.columns, o.types, (o.r).after, (o.r).until), array_to_string(o.columns, ', '));
    source := @schema@.this_transaction();
    -- Logical capture writes UTC as Z. Every change that has yet to be read has a higher `lsn` than this.
    IF (o.c).via = 'logical' THEN
        source := source || jsonb_build_object(
            'time', replace(source ->> 'time', '+00:00', 'Z'), 'lsn', (SELECT restart_lsn - '0/0' FROM @schema@.capture_slot_state));
    END IF;
END $$;

-- The versions of the rows that are in a range now, or of those among them that are `wanted`. No change of
-- these rows can reach the stream until this transaction ends. `held` is null for an outbox, whose updates are
-- not published, so that all of its rows are to be appended. `is_current` is false if `storage` is out of date.
--
-- By trigger, it fails at once if one of several rows is locked. It waits only for a single row, and then
-- holds no other, so the application can never be the victim of a deadlock with a backfill.
CREATE OR REPLACE FUNCTION @schema@.hold_rows(
    p_range bigint, storage text, wanted bigint[], OUT held bigint[], OUT is_current boolean
) LANGUAGE plpgsql AS $$
DECLARE
    o record := @schema@.open_range(p_range);
    c @schema@.captures := o.c;
BEGIN
    IF NOT c.spec ? 'outbox' THEN
        IF c.via = 'logical' THEN
            PERFORM pg_advisory_xact_lock_shared(@schema@.lock_key('append from slot'));
        END IF;
        EXECUTE format('SELECT ARRAY(SELECT %1$s FROM %2$s t WHERE %3$s AND ($1 IS NULL OR %1$s IN (SELECT unnest($1))) %4$s)',
                       @schema@.row_version_expression(), @schema@.rows_of(c.relation),
                       @schema@.key_range(o.columns, o.types, (o.r).after, (o.r).until),
                       CASE WHEN c.via = 'logical' THEN '' WHEN cardinality(wanted) = 1 THEN 'FOR SHARE' ELSE 'FOR SHARE NOWAIT' END)
        INTO held USING wanted;
    END IF;
    is_current := storage = @schema@.storage_of(c.relation);
END $$;

-- Deletes a range of which `count` rows were published. Returns how many the backfill has published so far.
CREATE OR REPLACE FUNCTION @schema@.close_range(p_range bigint, count bigint, OUT published bigint) LANGUAGE plpgsql AS $$
DECLARE
    owner text;
BEGIN
    DELETE FROM @schema@.backfill_ranges WHERE range_id = p_range RETURNING capture INTO STRICT owner;
    UPDATE @schema@.captures SET backfilled = backfilled + count WHERE name = owner RETURNING backfilled INTO published;
    UPDATE @schema@.captures
    SET backfill_until = NULL, backfill_after = NULL, is_backfilled = true,
        backfill_end_lsn = CASE via WHEN 'logical' THEN pg_current_wal_insert_lsn() END
    WHERE name = owner AND NOT EXISTS (SELECT FROM @schema@.backfill_ranges WHERE capture = owner);
END $$;

-- Appends the messages for those of a range's rows that have not changed, and closes the range. Returns
-- null, and does nothing, if `storage` is out of date and the range must be read again.
CREATE OR REPLACE FUNCTION @schema@.append_range(
    p_range bigint, storage text, row_versions bigint[], messages @schema@.built_message[], has_drafts boolean, column_types jsonb
) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    h record := @schema@.hold_rows(p_range, storage, row_versions);
BEGIN
    IF NOT h.is_current THEN
        RETURN NULL;
    END IF;
    RETURN @schema@.close_range(p_range, @schema@.append_built(messages, h.held, has_drafts, column_types));
END $$;

-- The last statement of an append with COPY; see capture_append.sql. It fails if any of the range's `count`
-- rows has changed, which `digest`, the XOR of their versions, shows.
CREATE OR REPLACE FUNCTION @schema@.end_copy_of_range(p_range bigint, storage text, count bigint, digest bigint) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    h record := @schema@.hold_rows(p_range, storage, NULL);
BEGIN
    IF NOT h.is_current OR (h.held IS NOT NULL AND digest IS DISTINCT FROM (SELECT bit_xor(version) FROM unnest(h.held) AS version)) THEN
        RAISE serialization_failure USING MESSAGE = 'rows have changed since the backfill read them, so it will read them again';
    END IF;
    PERFORM @schema@.end_copy();
    RETURN @schema@.close_range(p_range, count);
END $$;
