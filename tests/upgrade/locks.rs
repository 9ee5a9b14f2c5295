//! An upgrade beside other sessions.

use super::release;
use crate::support::Db;

/// Locks are held until the commit, so a write that does not wait now would not have waited earlier.
#[tokio::test]
async fn an_upgrade_and_writers_never_wait_for_each_other() {
    let db = release::install_with_captures("").await;
    let earlier_writer = db.begin(&release::writes(1)).await;
    let upgrade = db.begin(&release::upgrade_script(&db).await).await;
    earlier_writer.batch_execute("COMMIT").await.unwrap();
    db.exec(&format!("SET lock_timeout = '1ms'; {}", release::writes(2))).await;
    db.exec("SELECT courier.history('batch'), courier.state('state')").await;
    // One transaction uses both the old definitions and the new.
    db.exec(&format!("BEGIN ISOLATION LEVEL REPEATABLE READ; {}", release::writes(3))).await;
    upgrade.batch_execute("COMMIT").await.unwrap();
    db.exec(&format!("{} COMMIT", release::writes(4))).await;
    assert_eq!(db.value::<i64>("SELECT (courier.top('batch')).channel_offset").await, 4);
    let captured = "SELECT count(*) FROM courier.stream WHERE channel LIKE 'public.by_trigger:%'";
    assert_eq!(db.value::<i64>(captured).await, 4);
    db.run("migrate --check").await;
}

#[tokio::test]
async fn an_upgrade_tries_again_until_a_reader_of_a_view_has_finished() {
    let db = release::install(Db::empty().await, "").await;
    let reader = db.begin("SELECT courier.status()").await;
    let finish_reading = async {
        db.until("SELECT bool_or(query = 'ROLLBACK') FROM pg_stat_activity WHERE datname = current_database()").await;
        reader.batch_execute("COMMIT").await.unwrap();
    };
    tokio::join!(release::upgrade(&db), finish_reading);
}
