-- The capture functions that only the first release's binary calls, during an upgrade or after a
-- rollback. They can go when a migration raises oldest_relay above 16.

-- That release's trigger may be about to call these two at the moment of an upgrade.
CREATE OR REPLACE FUNCTION @schema@.key_columns(relation oid)
RETURNS TABLE (place bigint, name text, type text, equals text) LANGUAGE sql STABLE AS $$
    SELECT place, name, type, format('OPERATOR(%s.=)', operators) FROM @schema@.key_columns('{}', relation)
$$;

CREATE OR REPLACE FUNCTION @schema@.current_row(relation oid, like_row jsonb) RETURNS jsonb LANGUAGE sql AS $$
    SELECT @schema@.current_row('{}', relation, like_row)
$$;

-- Like to_jsonb, but does not fail on bad data. A json value can hold escapes that jsonb rejects,
-- such as \u0000; these are kept as literal text. If that fails too, the whole value becomes a
-- string.
CREATE OR REPLACE FUNCTION @schema@.lenient_json(value anyelement) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN to_jsonb(value);
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    BEGIN
        RETURN regexp_replace(to_json(value)::text,
            E'(?<!\\\\)((?:\\\\\\\\)*)\\\\u(0000|d[89a-f]..)', E'\\1\\\\\\\\u\\2', 'gi')::jsonb;
    EXCEPTION WHEN data_exception OR statement_too_complex THEN
        RETURN to_jsonb(value::text);
    END;
END $$;

-- Converts a value from its text in the WAL to JSON. If the type no longer accepts the text, as
-- with an enum label that was renamed since, it becomes a JSON string.
CREATE OR REPLACE FUNCTION @schema@.json_of_text(value text, type text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    converted jsonb;
BEGIN
    EXECUTE format('SELECT @schema@.lenient_json($1::%s)', type) INTO converted USING value;
    RETURN converted;
EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error_or_access_rule_violation
        OR program_limit_exceeded THEN
    RETURN to_jsonb(value);
END $$;

-- Inserts one table's decoded changes into the stream.
--
-- Each change has `op` and `source`. A backfilled row comes as JSON in `row`. Any other change has
-- `old`, `new` or both, which are arrays with the text of each of `columns`. `partial` says that
-- `old` has only the key, and `unchanged` lists the columns that are missing from `new`.
CREATE OR REPLACE FUNCTION @schema@.append_decoded(capture @schema@.captures, columns jsonb, decoded jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    quick     text;
    careful   text;
    others    text[];
    generated text[];
    hidden    text[];
    changes   @schema@.change[];
    -- Whether `old` has every column. Each partition logs by its own replica identity, even if the WAL
    -- message, which goes by the parent table's, says that the row is complete.
    whole     boolean := NOT EXISTS (
        SELECT FROM pg_partition_tree(capture.relation) t JOIN pg_class c ON c.oid = t.relid
        WHERE t.isleaf AND c.relreplident <> 'f');
    query     text := $query$
        SELECT ARRAY(SELECT CASE WHEN cardinality(lacking) > 0 THEN @schema@.completed($7, $2, change, lacking) ELSE change END
        FROM jsonb_array_elements($1) AS d (item), LATERAL (
            SELECT ROW(d.item ->> 'op',
                       (SELECT to_jsonb(r.*) FROM (SELECT %1$s FROM (SELECT d.item -> 'old') AS v (v)) AS r
                        WHERE d.item ? 'old')
                           - CASE WHEN d.item ? 'partial' OR NOT $3 THEN $4 ELSE '{}' END,
                       coalesce(d.item -> 'row', (
                           SELECT to_jsonb(r.*) FROM (SELECT %1$s FROM (SELECT d.item -> 'new') AS v (v)) AS r
                           WHERE d.item ? 'new')
                           - ARRAY(SELECT jsonb_array_elements_text(d.item -> 'unchanged'))),
                       d.item -> 'source')::@schema@.change AS change,
                   ARRAY(SELECT name FROM (SELECT jsonb_array_elements_text(d.item -> 'unchanged')
                                           UNION ALL SELECT unnest($5)) AS l (name)
                         WHERE d.item ? 'new' AND name <> ALL ($6)) AS lacking
            OFFSET 0) AS converted)$query$;
BEGIN
    -- A domain is read as its base type. When only the key is logged the other columns are null, which
    -- a domain might not allow.
    SELECT string_agg(format('(v.v ->> %s)::%s AS %I', place - 1, type, name), ', ' ORDER BY place),
           string_agg(format('@schema@.json_of_text(v.v ->> %s, %L) AS %I', place - 1, type, name), ', ' ORDER BY place),
           coalesce(array_agg(name) FILTER (WHERE NOT capture.spec -> 'key' ? name
               AND name NOT IN (SELECT k.name FROM @schema@.key_columns(capture.spec, capture.relation) k)), '{}'),
           @schema@.excluded(capture.spec, capture.relation, jsonb_object_agg(name, 0))
    INTO quick, careful, others, hidden
    FROM (SELECT c.value ->> 'name' AS name, c.place,
                 coalesce(format_type(coalesce(nullif(t.typbasetype, 0), t.oid), -1), 'text') AS type
          FROM jsonb_array_elements(columns) WITH ORDINALITY AS c (value, place)
          LEFT JOIN pg_type t ON t.oid = (c.value ->> 'type')::oid) AS typed;
    generated := ARRAY(
        SELECT attname::text FROM pg_attribute
        WHERE attrelid = capture.relation AND attgenerated <> '' AND NOT attisdropped AND NOT capture.spec ? 'outbox'
          AND NOT columns @> jsonb_build_array(jsonb_build_object('name', attname)));

    PERFORM @schema@.await_commits(ARRAY(SELECT (d #> '{source,txid}')::bigint FROM jsonb_array_elements(decoded) AS d));
    IF NOT capture.spec ? 'outbox' THEN
        PERFORM @schema@.record_current_types(capture.spec, capture.relation);
    END IF;
    BEGIN
        EXECUTE format(query, quick) INTO changes USING decoded, capture.relation::oid, whole, others, generated, hidden, capture.spec;
    EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error_or_access_rule_violation
        OR program_limit_exceeded THEN
        EXECUTE format(query, careful) INTO changes USING decoded, capture.relation::oid, whole, others, generated, hidden, capture.spec;
    END;
    PERFORM @schema@.append_changes(capture.spec, capture.relation, changes);
EXCEPTION WHEN OTHERS THEN
    -- The original message may quote a value from the row. Put it in DETAIL, which the server logs and
    -- the relay does not.
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = format('cannot append the changes of %s (SQLSTATE %s)', capture.name, SQLSTATE),
        DETAIL = SQLERRM;
END $$;

-- Inserts the changes of several tables, and moves the saved position.
CREATE OR REPLACE FUNCTION @schema@.append_captured(
    slot text, from_lsn pg_lsn, from_number bigint, to_lsn pg_lsn, to_number bigint, tables jsonb
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
@row_text_settings@ AS $$
BEGIN
    PERFORM @schema@.advance_capture(slot, from_lsn, from_number, to_lsn, to_number, ARRAY(SELECT jsonb_object_keys(tables)::oid));
    PERFORM @schema@.append_decoded(c, t.value -> 'columns', t.value -> 'changes')
    FROM jsonb_each(tables) AS t JOIN @schema@.captures c ON c.relation = t.key::oid AND c.via = 'logical';
END $$;

-- Publishes the next existing rows of a table: up to `size` rows or 500 kB. Starts a backfill if
-- none is under way. Returns how many rows the backfill has published so far, and whether it is
-- finished.
--
-- The rows stay locked from the read until they are published. Otherwise the application could
-- update a row in between, and the stale copy would be published after the update. With logical
-- capture the rows are sent through the WAL, so that they are ordered with the changes.
--
-- A step of several rows fails at once if one is locked. Only a step of one row waits, and it holds
-- no other row, so the application can never be the victim of a deadlock with a backfill.
CREATE OR REPLACE FUNCTION @schema@.backfill_step(p_name text, size integer, OUT published bigint, OUT done boolean)
LANGUAGE plpgsql SET row_security = off SET lock_timeout = '200ms' SET jit = off SET enable_sort = off
@row_text_settings@ AS $$
DECLARE
    c        @schema@.captures;
    k        record;
    last     text[];
    contents jsonb[];
BEGIN
    SELECT * INTO STRICT c FROM @schema@.captures WHERE name = p_name FOR UPDATE;
    SELECT @schema@.rows_of(c.relation) AS rows,
           string_agg(format('t.%I::%s', name, type), ', ' ORDER BY place) AS columns,
           string_agg(format('t.%I::%s DESC', name, type), ', ' ORDER BY place) AS backwards,
           string_agg(format('t.%I::text', name), ', ' ORDER BY place) AS texts,
           string_agg(format('$1[%s]::%s', place, type), ', ' ORDER BY place) AS low,
           string_agg(format('$2[%s]::%s', place, type), ', ' ORDER BY place) AS high
    INTO k FROM @schema@.key_columns(c.spec, c.relation);
    IF k.columns IS NULL THEN
        PERFORM @schema@.refuse(format('cannot backfill %s: it has no primary key to go by', c.relation));
    ELSIF c.backfill_until IS NULL THEN
        EXECUTE format('SELECT ARRAY[%s] FROM %s t ORDER BY %s LIMIT 1', k.texts, k.rows, k.backwards) INTO c.backfill_until;
        c.backfill_after := NULL;
        c.backfilled := 0;
        DELETE FROM @schema@.backfill_ranges WHERE capture = p_name;
    END IF;
    k.low := CASE WHEN c.backfill_after IS NULL THEN 'true' ELSE format('(%s) > (%s)', k.columns, k.low) END;
    EXECUTE format(
        'SELECT key FROM (
             SELECT *, row_number() OVER () AS place, sum(bytes) OVER (ROWS UNBOUNDED PRECEDING) AS total
             FROM (SELECT ARRAY[%s] AS key, octet_length(t.*::text) AS bytes FROM %3$s t
                   WHERE %4$s AND (%2$s) <= (%5$s) ORDER BY %2$s LIMIT %6$s) AS next
         ) AS sized WHERE total - bytes < 500000 ORDER BY place DESC LIMIT 1',
        k.texts, k.columns, k.rows, k.low, k.high, size) INTO last USING c.backfill_after, c.backfill_until;
    EXECUTE format(
        'SELECT ARRAY(SELECT @schema@.json_of(t.*) FROM %s t WHERE %s AND (%s) %s (%s) ORDER BY %3$s FOR SHARE %6$s)',
        k.rows, k.low, k.columns, CASE WHEN size = 1 THEN '=' ELSE '<=' END, k.high, CASE WHEN size > 1 THEN 'NOWAIT' END)
    INTO contents USING c.backfill_after, last;

    IF c.via = 'logical' THEN
        PERFORM pg_logical_emit_message(true, concat((SELECT secret FROM @schema@.capture_slot), ' ', c.relation::oid),
                                        convert_to((content - @schema@.excluded(c.spec, c.relation, content))::text, 'UTF8'))
        FROM unnest(contents) AS content;
    ELSE
        PERFORM @schema@.append_changes(c.spec, c.relation, ARRAY(
            SELECT ROW('r', NULL, content, @schema@.this_transaction())::@schema@.change FROM unnest(contents) AS content));
    END IF;
    published := c.backfilled + cardinality(contents);
    done := last IS NULL;
    UPDATE @schema@.captures
    SET backfilled = published, backfill_after = last, gap = gap AND NOT done,
        backfill_until = CASE WHEN NOT done THEN c.backfill_until END
    WHERE name = p_name;
END $$;
