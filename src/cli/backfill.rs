//! `pgcourier capture add --backfill`. The rows never leave the server; this only sets the pace.

use std::time::{Duration, Instant};

use anyhow::Result;
use tokio_postgres::types::Type;

use super::output::{Progress, print};
use crate::postgres::{Client, is_busy};

/// A step's rows are locked for about this long.
const STEP: Duration = Duration::from_millis(40);
const MOST_ROWS: i32 = 2000;

const ESTIMATE: &str = "
    SELECT coalesce(sum(greatest(reltuples, pg_stat_get_live_tuples(t.oid))), 0)::bigint
    FROM @schema@.captures c, pg_class t
    WHERE c.name = $1 AND t.relkind = 'r' AND (t.oid = c.relation OR t.oid IN (SELECT relid FROM pg_partition_tree(c.relation)))";

pub(super) async fn run(client: &Client, name: &str) -> Result<()> {
    let estimate: i64 = client.ask(ESTIMATE, &[(&name, Type::TEXT)]).await?[0].get(0);
    let (mut progress, mut rows, mut done) = (Progress::new(estimate as u64)?, 1, 0);
    loop {
        let start = Instant::now();
        match client
            .query_one("SELECT * FROM @schema@.backfill_step($1, $2)", &[&name, &rows])
            .await
        {
            Ok(step) => {
                done = step.get::<_, i64>(0) as u64;
                if step.get(1) {
                    break;
                }
                progress.show(done, "");
                rows = if start.elapsed() < STEP {
                    MOST_ROWS.min(rows + rows / 2 + 1)
                } else {
                    (rows * 2 / 3).max(1)
                };
            }
            Err(error) if is_busy(&error) => {
                progress.show(done, if rows == 1 { "(waiting for a locked row)" } else { "" });
                rows = (rows / 2).max(1);
            }
            Err(error) => {
                return Err(error.context(
                    "the backfill stopped, and the same command resumes it once this is mended",
                ));
            }
        }
    }
    drop(progress);
    print(format_args!("backfilled {done} rows of {name}"))
}
