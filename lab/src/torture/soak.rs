//! The soak test: steady load with no faults. The relays' memory, file descriptors and database
//! connections must not grow.

use std::time::Instant;

use anyhow::{Result, ensure};

use super::progress::{RECOVERY_TIMEOUT, wait_for_delivery};
use super::world::World;
use crate::postgres;
use crate::process::sleep;

const FIGURES: [&str; 3] = ["MB resident", "descriptors", "database connections"];

pub async fn run(world: &World, end: Instant) -> Result<()> {
    let (client, mut samples) = (postgres::connect(world.database()).await?, Vec::new());
    while Instant::now() < end {
        sleep(5000).await;
        world.ledger.next_round();
        wait_for_delivery(world, None, RECOVERY_TIMEOUT).await?;
        let sql =
            "SELECT count(*)::float8 FROM pg_stat_activity WHERE application_name = 'pgcourier'";
        let mut sample = [0.0, 0.0, client.query_one(sql, &[]).await?.get(0)];
        for relay in &world.relays {
            let relay = relay.lock().await;
            sample[0] += relay.memory("VmRSS")?;
            sample[1] += relay.descriptors()? as f64;
        }
        samples.push(sample);
    }
    ensure!(samples.len() >= 6, "a soak needs a minute or more");
    for (index, figure) in FIGURES.iter().enumerate() {
        let thirds = samples.chunks(samples.len().div_ceil(3)).map(|third| {
            let mut values = Vec::from_iter(third.iter().map(|sample| sample[index]));
            values.sort_by(f64::total_cmp);
            values[values.len() / 2]
        });
        let thirds = Vec::from_iter(thirds);
        println!("{figure} of the three relays, the median of each third: {thirds:.0?}");
        ensure!(thirds[thirds.len() - 1] <= 1.1 * thirds[1], "{figure} grew");
    }
    Ok(())
}
