//! The relays' share of the server's lock table. If they filled it, the application's statements would
//! fail with "out of shared memory".

use anyhow::{Result, bail};
use tokio_postgres::types::Type;

use crate::postgres::{Client, Fatal};

/// Fails if a relay for `sinks`, which have `shards` shards, would take the relays past their share.
/// Otherwise describes how much of it they would use.
pub(crate) async fn require_room(
    client: &Client,
    sinks: &[String],
    shards: usize,
) -> Result<String> {
    let sql = "SELECT * FROM @schema@.lock_table($1, $2, NULL)";
    let params = [(&sinks as _, Type::TEXT_ARRAY), (&i32::try_from(shards)? as _, Type::INT4)];
    let row = client.ask(sql, &params).await?.remove(0);
    let [needed, allowed, setting] = [0, 1, 2].map(|column| row.get::<_, i64>(column));
    if needed > allowed {
        bail!(Fatal::new(
            format!(
                "the relays would need {needed} locks, one for each shard of each sink, and they may \
                 take only {allowed}, which is half of the server's lock table"
            ),
            format!(
                "set max_locks_per_transaction = {setting} and restart PostgreSQL, or run fewer sinks"
            )
        ));
    }
    Ok(format!("the relays need {needed} of the {allowed} locks that they may take"))
}
