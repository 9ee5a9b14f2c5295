//! `pgcourier capture add --backfill`.
//!
//! PostgreSQL reads and publishes the rows itself, one step at a time. This loop only chooses how
//! many rows each step takes: more while steps are fast, and fewer when a step is slow or meets a
//! row that the application has locked.

use std::time::{Duration, Instant};

use anyhow::Result;

use super::output::{Progress, print};
use crate::postgres::{Client, is_busy};
use crate::store::admin::backfill;
use crate::store::status::counted;

/// How long a step should take. Its rows are locked for that long, which can delay the application.
const TARGET_STEP_TIME: Duration = Duration::from_millis(40);
const MAX_STEP_ROWS: i32 = 2000;

pub(super) async fn run(client: &Client, name: &str) -> Result<()> {
    let mut progress = Progress::new(backfill::estimate_rows(client, name).await?)?;
    let (mut rows, mut done) = (1, 0);
    loop {
        let start = Instant::now();
        match backfill::step(client, name, rows).await {
            Ok(step) => {
                done = step.published;
                if step.finished {
                    break;
                }
                progress.show(done, "");
                rows = if start.elapsed() < TARGET_STEP_TIME {
                    MAX_STEP_ROWS.min(rows + rows / 2 + 1)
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
                    "the backfill stopped; fix the cause, then run the same command to resume it",
                ));
            }
        }
    }
    drop(progress);
    print(format_args!("backfilled {} of {name}", counted(done, "row")))
}
