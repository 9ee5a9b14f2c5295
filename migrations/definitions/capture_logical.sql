-- Capture from the WAL. A relay decodes the changes and passes them to append_captured, which
-- inserts them into the stream and saves the WAL position in one transaction.

-- The capture's replication slot, and whether it is lost: missing, invalidated by the server, or
-- unreadable.
CREATE OR REPLACE VIEW @schema@.capture_slot_state AS
    SELECT c.name, c.last_error, s.active_pid, s.confirmed_flush_lsn, s.restart_lsn,
           c.unreadable OR coalesce(s.wal_status = 'lost', s.slot_name IS NULL) AS lost
    FROM @schema@.capture_slot c
    LEFT JOIN pg_replication_slots s ON s.slot_name = c.name AND s.database = current_database();

-- The name of the PostgreSQL publication for outboxes or for other tables. The one for outboxes
-- publishes inserts only, so an outbox needs no replica identity.
CREATE OR REPLACE FUNCTION @schema@.capture_publication(outbox boolean) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'pgcourier_' || btrim('@schema@', '"') || CASE WHEN outbox THEN ' outboxes' ELSE ' tables' END
$$;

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

-- Fills in the columns that the WAL does not have: large (TOASTed) values that an update did not
-- change, and generated columns. They are read from the table, so they may be newer than this
-- change, but then a later change follows. If the row is gone they are left out, and its delete
-- follows.
CREATE OR REPLACE FUNCTION @schema@.completed(relation oid, change @schema@.change, lacking text[])
RETURNS @schema@.change LANGUAGE plpgsql AS $$
DECLARE
    stored jsonb := nullif(@schema@.current_row(relation, change.after), 'null');
BEGIN
    change.after := change.after || coalesce((
        SELECT jsonb_object_agg(key, value) FROM jsonb_each(stored) WHERE key = ANY (lacking) OR key = ''), '{}');
    change.source := change.source || jsonb_build_object('not_in_wal', lacking);
    RETURN change;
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
        SELECT ARRAY(SELECT CASE WHEN cardinality(lacking) > 0 THEN @schema@.completed($2, change, lacking) ELSE change END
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
               AND name NOT IN (SELECT k.name FROM @schema@.key_columns(capture.relation) k)), '{}'),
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

    -- A commit is in the WAL a moment before other sessions can see its rows. If columns must be read
    -- from the table, wait for that, or they would be older than the change.
    WHILE (generated <> '{}' OR decoded @? '$[*].unchanged') AND EXISTS (
        SELECT FROM pg_locks WHERE locktype = 'transactionid' AND mode = 'ExclusiveLock' AND transactionid::text IN (
            SELECT d #>> '{source,txid}' FROM jsonb_array_elements(decoded) AS d)
    ) LOOP
        PERFORM pg_sleep(0.005);
    END LOOP;

    BEGIN
        EXECUTE format(query, quick) INTO changes USING decoded, capture.relation::oid, whole, others, generated, hidden;
    EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error_or_access_rule_violation
        OR program_limit_exceeded THEN
        EXECUTE format(query, careful) INTO changes USING decoded, capture.relation::oid, whole, others, generated, hidden;
    END;
    PERFORM @schema@.append_changes(capture.spec, capture.relation, changes);
EXCEPTION WHEN OTHERS THEN
    -- The original message may quote a value from the row. Put it in DETAIL, which the server logs and
    -- the relay does not.
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = format('cannot append the changes of %s (SQLSTATE %s)', capture.name, SQLSTATE),
        DETAIL = SQLERRM;
END $$;

-- Inserts the changes of several tables, and moves the saved position. Fails unless the position is
-- still where the caller last saw it, so that two relays cannot both insert the same changes.
CREATE OR REPLACE FUNCTION @schema@.append_captured(
    slot text, from_lsn pg_lsn, from_number bigint, to_lsn pg_lsn, to_number bigint, tables jsonb
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
@row_text_settings@ AS $$
BEGIN
    -- The commit must be as durable as the application's, and at least on disk, because the relay then
    -- lets the slot discard these changes.
    SET LOCAL synchronous_commit TO DEFAULT;
    IF current_setting('synchronous_commit') = 'off' THEN
        SET LOCAL synchronous_commit = local;
    END IF;
    UPDATE @schema@.capture_slot SET commit_lsn = to_lsn, number = to_number
    WHERE (name, commit_lsn, number) = (slot, from_lsn, from_number);
    IF NOT FOUND THEN
        RAISE EXCEPTION 'the capture''s position was moved by someone else';
    END IF;
    PERFORM @schema@.append_decoded(c, t.value -> 'columns', t.value -> 'changes')
    FROM jsonb_each(tables) AS t JOIN @schema@.captures c ON c.relation = t.key::oid AND c.via = 'logical';
    -- Waiting for a row could deadlock with check_captures.
    UPDATE @schema@.capture_checks SET quiet_since = now(), misses = 0 WHERE name = ANY (ARRAY(
        SELECT name FROM @schema@.capture_checks
        WHERE name IN (SELECT name FROM @schema@.captures WHERE tables ? relation::oid::text) FOR UPDATE SKIP LOCKED));
END $$;
