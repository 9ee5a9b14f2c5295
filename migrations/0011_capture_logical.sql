-- Capture from the WAL. A relay decodes the changes and hands them back here, where they are
-- appended to the stream together with their position.

-- A row exactly while the installation is meant to have its permanent slot.
CREATE TABLE @schema@.capture_slot (
    name       text PRIMARY KEY,
    -- Marks a backfill's rows in the WAL, where any role may write a message.
    secret     uuid NOT NULL DEFAULT gen_random_uuid(),
    -- The last change appended: its transaction's commit, and its number in that transaction. A
    -- change's own LSN will not do, since COPY gives many rows the same.
    commit_lsn pg_lsn NOT NULL DEFAULT '0/0',
    number     bigint NOT NULL DEFAULT 0,
    last_error text
);

CREATE VIEW @schema@.capture_slot_state AS
    SELECT c.name, c.last_error, s.active_pid, s.confirmed_flush_lsn, s.restart_lsn,
           coalesce(s.wal_status = 'lost', s.slot_name IS NULL) AS lost
    FROM @schema@.capture_slot c
    LEFT JOIN pg_replication_slots s ON s.slot_name = c.name AND s.database = current_database();

-- An outbox publishes inserts only, so that it needs no replica identity.
CREATE FUNCTION @schema@.capture_publication(outbox boolean) RETURNS text LANGUAGE sql IMMUTABLE AS $$
    SELECT 'pgcourier_' || btrim('@schema@', '"') || CASE WHEN outbox THEN ' outboxes' ELSE ' tables' END
$$;

-- A value that its type no longer takes, such as a renamed enum label, stays text.
CREATE FUNCTION @schema@.json_of_text(value text, type text) RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    converted jsonb;
BEGIN
    EXECUTE format('SELECT @schema@.lenient_json($1::%s)', type) INTO converted USING value;
    RETURN converted;
EXCEPTION WHEN data_exception OR integrity_constraint_violation OR syntax_error_or_access_rule_violation
        OR program_limit_exceeded THEN
    RETURN to_jsonb(value);
END $$;

-- The WAL lacks large values that an update left alone, and generated columns. They are read from
-- the table, where they may be newer than this change; a later change then follows. If the row is
-- gone they are left out, and its deletion follows.
CREATE FUNCTION @schema@.completed(relation oid, change @schema@.change, lacking text[])
RETURNS @schema@.change LANGUAGE plpgsql AS $$
DECLARE
    stored jsonb := nullif(@schema@.current_row(relation, change.after), 'null');
BEGIN
    change.after := change.after || coalesce((
        SELECT jsonb_object_agg(key, value) FROM jsonb_each(stored) WHERE key = ANY (lacking) OR key = ''), '{}');
    change.source := change.source || jsonb_build_object('not_in_wal', lacking);
    RETURN change;
END $$;

-- One table's changes. Each has `op` and `source`, and either `row` as JSON or the texts of
-- `columns` in `old` and `new`; `partial` says that `old` has the key alone, and `unchanged` lists
-- the columns that `new` lacks.
CREATE FUNCTION @schema@.append_decoded(capture @schema@.captures, columns jsonb, decoded jsonb)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    quick     text;
    careful   text;
    others    text[];
    generated text[];
    hidden    text[];
    changes   @schema@.change[];
    -- A partition logs what its own replica identity says, whatever the message calls it.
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
    -- A domain is read as its base type, since a row's other columns are null in a key.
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

    -- A commit is in the WAL a moment before other sessions see its rows.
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
    -- The server's own message may quote a value, so it goes only to the server's log.
    RAISE USING ERRCODE = SQLSTATE, MESSAGE = format('cannot append the changes of %s (SQLSTATE %s)', capture.name, SQLSTATE),
        DETAIL = SQLERRM;
END $$;

-- Appends the changes of several tables, and moves the position from where the caller found it.
CREATE FUNCTION @schema@.append_captured(
    slot text, from_lsn pg_lsn, from_number bigint, to_lsn pg_lsn, to_number bigint, tables jsonb
) RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp SET jit = off
@row_text_settings@ AS $$
BEGIN
    -- As durable as the application's commits, and at least on disk: the slot is told to forget them.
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
END $$;
