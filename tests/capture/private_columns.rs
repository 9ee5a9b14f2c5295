//! Columns that are left out or masked never reach the stream in clear.

use openssl::hash::MessageDigest;
use openssl::pkey::PKey;
use openssl::sign::Signer;
use serde_json::{Value, json};

use crate::support::{Db, Mode, by_both_routes};

by_both_routes!(
    every_way_into_the_stream_masks_alike,
    a_hashed_key_is_hashed_in_the_channel_too,
    a_column_can_be_named_before_it_exists,
    only_included_columns_are_published,
);

fn hmac(key: &str, text: &str) -> String {
    let key = PKey::hmac(key.as_bytes()).unwrap();
    hex::encode(
        Signer::new(MessageDigest::sha256(), &key)
            .unwrap()
            .sign_oneshot_to_vec(text.as_bytes())
            .unwrap(),
    )
}

async fn assert_no_secret_is_stored(db: &Db) {
    let sql = "SELECT coalesce(string_agg(row, E'\\n'), '') FROM (
                   SELECT s::text FROM courier.stream s UNION ALL SELECT c::text FROM courier.capture_columns c
                   UNION ALL SELECT prosrc FROM pg_proc WHERE pronamespace = 'courier'::regnamespace AND proname LIKE 'capture_change%'
                   UNION ALL SELECT encode(tgargs, 'escape') FROM pg_trigger) AS stored (row) WHERE row LIKE '%SECRET%'";
    assert_eq!(db.value::<String>(sql).await, "");
}

async fn every_way_into_the_stream_masks_alike(via: &str) {
    let (db, key) = (Db::alone("").await, "SECRET key ".repeat(8).replace(' ', "-"));
    db.exec(
        "CREATE TYPE pair AS (a integer, b text);
         CREATE TABLE t (id serial PRIMARY KEY, email text DEFAULT 'é SECRET', card text NOT NULL DEFAULT 'SECRET', name text,
                         born date DEFAULT '2001-02-03', doc jsonb DEFAULT '{\"b\":1,\"a\":\"SECRET\"}', raw json, p pair, big text);
         ALTER TABLE t ALTER big SET STORAGE EXTERNAL",
    )
    .await;
    // With `raw` and `p`, the server has to finish the message.
    let insert = "INSERT INTO t (name, raw, p, big) VALUES (NULL, NULL, NULL, NULL), ('SECRET', '[ \"SECRET\"]', (1, 'x'), repeat('SECRET', 500))";
    db.exec(insert).await;
    let masks = "email=hash,card=null,name=redact,born=hash,doc=hash,raw=null,big=hash";
    db.run(&format!("capture add t --via {via} --mask {masks} --mask-key {key} --backfill")).await;
    db.exec(&format!("{insert}; UPDATE t SET p = p WHERE id = 4")).await;
    db.exec(&format!("ALTER TABLE t ADD extra integer; ALTER TABLE t DROP extra; ALTER TABLE t REPLICA IDENTITY FULL; {insert}")).await;
    db.exec("DELETE FROM t WHERE id = 6").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    assert_eq!(captured.len(), 8);
    for row in captured
        .iter()
        .flat_map(|(_, change)| [&change["before"], &change["after"]])
        .filter(|row| !row.is_null())
    {
        let is_full = row["id"].as_i64().unwrap() % 2 == 0;
        let expected = json!({
            "id": row["id"], "email": hmac(&key, "é SECRET"), "card": null, "name": is_full.then_some("********"),
            "born": hmac(&key, "2001-02-03"), "doc": hmac(&key, r#"{"a": "SECRET", "b": 1}"#), "raw": null,
            "p": is_full.then(|| json!({"a": 1, "b": "x"})), "big": is_full.then(|| hmac(&key, &"SECRET".repeat(500))),
        });
        assert_eq!(*row, expected);
    }
    assert_no_secret_is_stored(&db).await;
    let types: Value = db
        .value("SELECT columns FROM courier.capture_versions ORDER BY version DESC LIMIT 1")
        .await;
    assert!(types[2]["nullable"] == true && types[4]["type"] == "text", "{types}");
}

async fn a_hashed_key_is_hashed_in_the_channel_too(via: &str) {
    let db = Db::alone("").await;
    db.exec(
        "CREATE TABLE t (email text PRIMARY KEY, n integer); INSERT INTO t VALUES ('SECRET1', 0)",
    )
    .await;
    assert!(
        db.refusal("capture add t --mask email=redact")
            .await
            .contains("can be masked only by hash")
    );
    db.run(&format!("capture add t --via {via} --mask email=hash --mask-key k --backfill")).await;
    db.exec("UPDATE t SET email = 'SECRET2'").await;
    db.exec("ALTER TABLE t RENAME email TO login; UPDATE t SET n = 1").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    let captured = db.captured().await;
    let [first, second] = ["SECRET1", "SECRET2"].map(|email| hmac("k", email));
    let channels = [&first, &first, &second, &second].map(|hash| format!("public.t:{hash}"));
    assert_eq!(Vec::from_iter(captured.iter().map(|(channel, _)| channel.clone())), channels);
    assert_eq!(
        [&captured[1].1["source"]["new_key"], &captured[3].1["after"]["login"]],
        [&json!(second); 2]
    );
    assert_no_secret_is_stored(&db).await;
}

async fn a_column_can_be_named_before_it_exists(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id serial PRIMARY KEY, ssn text, phone text)").await;
    db.run(&format!("capture add t --via {via} --exclude ssn")).await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.exec("INSERT INTO t (ssn, phone) VALUES ('SECRET', 'public')").await;
    db.slot_is_read().await;
    let update = [
        "capture",
        "add",
        "t",
        "--exclude",
        "ssn, ssn_v2",
        "--mask",
        "phone=redact,later=hash",
        "--update",
    ];
    assert!(db.command(&update[..7]).ends_with(1).await.log().contains("add --update"));
    assert!(db.command(&update).ends_with(0).await.log().contains("there is no column ssn_v2 yet"));
    db.exec("UPDATE t SET phone = 'SECRET'").await;
    db.exec("ALTER TABLE t ADD ssn_v2 text, ADD later text, ADD harmless text; UPDATE t SET ssn_v2 = ssn, later = ssn, harmless = 'ok'").await;
    db.until("SELECT spec -> 'columns' ? 'ssn_v2' FROM courier.captures").await;
    db.slot_is_read().await;
    db.exec("ALTER TABLE t DROP ssn; ALTER TABLE t RENAME ssn_v2 TO tax_id; ALTER TABLE t RENAME phone TO mobile; UPDATE t SET id = id").await;
    let captured = db.captured().await;
    let columns = captured.iter().map(|(_, change)| {
        Vec::from_iter(change["after"].as_object().unwrap().keys().cloned()).join(" ")
    });
    assert_eq!(
        Vec::from_iter(columns),
        ["id phone", "id phone", "harmless id later phone", "harmless id later"]
    );
    assert_eq!(captured[3].1["source"]["withheld"], json!(["mobile", "tax_id"]));
    assert_no_secret_is_stored(&db).await;
    assert_eq!(db.status().await["captures"][0]["state"], "ok");
}

async fn only_included_columns_are_published(via: &str) {
    let db = Db::alone("").await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, status text, doc json); INSERT INTO t VALUES (1, 'a', '[ \"SECRET\"]')").await;
    assert!(
        db.refusal("capture add t --include status")
            .await
            .contains("a column of its key cannot be left out")
    );
    db.run(&format!("capture add t --via {via} --include id,status,note --backfill")).await;
    db.exec("UPDATE t SET status = 'b'").await;
    db.exec("ALTER TABLE t ADD note text DEFAULT 'n', ADD card text DEFAULT 'SECRET'; UPDATE t SET status = 'c'").await;
    let _relay = db.relay(&Mode::Polling.to_stdout());
    db.until("SELECT count(*) = 3 FROM courier.stream").await;
    db.exec("ALTER TABLE t RENAME status TO old; ALTER TABLE t RENAME doc TO status; UPDATE t SET note = 'm'").await;
    let rows = Vec::from_iter(
        db.captured().await.into_iter().map(|(_, mut change)| change["after"].take()),
    );
    assert_eq!(
        json!(rows),
        json!([{"id": 1, "status": "a"}, {"id": 1, "status": "b"}, {"id": 1, "status": "c", "note": "n"}, {"id": 1, "note": "m"}])
    );
    assert_no_secret_is_stored(&db).await;
}

#[tokio::test]
async fn a_snapshot_that_is_older_than_the_key_withholds_the_value() {
    let db = Db::new().await;
    db.exec("CREATE TABLE t (id integer PRIMARY KEY, email text)").await;
    let old = db.begin("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1").await;
    db.run("capture add t --mask email=hash").await;
    old.batch_execute("INSERT INTO t VALUES (1, 'SECRET'); COMMIT").await.unwrap();
    let (_, change) = db.captured().await.remove(0);
    assert_eq!(
        [&change["after"], &change["source"]["withheld"]],
        [&json!({"id": 1}), &json!(["email"])]
    );
}
