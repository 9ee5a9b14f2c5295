//! Restoring the database under the running relays, and running a copy of it beside them.

use anyhow::{Result, ensure};
use nix::sys::signal::Signal;

use super::ledger::Outcome;
use super::progress::{RECOVERY_TIMEOUT, wait_for_delivery};
use super::world::World;
use super::writers::{draft, finish};
use crate::postgres;
use crate::process::{Process, output, retry, sleep};

/// Dumps the database, lets the writers go on for a while, and restores the dump in place. The
/// relays' cursors are then ahead of the tables, and `seq` values are given out a second time.
pub async fn restore(world: &World) -> Result<()> {
    let (url, file) = (postgres::url(world.database()), world.directory.join("dump"));
    let run = |program, arguments: &'static [&str]| {
        let (url, file) = (&url, &file);
        retry(program, move || async move {
            let mut command = postgres::program(program)?;
            command.args(["-d", url]).args(arguments).arg(file);
            output(command).await
        })
    };
    {
        let ledger = &mut *world.ledger.lock();
        ledger.restores.insert(ledger.round);
        ledger.slot_losses.insert(ledger.round);
    }
    // A replication slot is not in a dump, and cannot read past a restore.
    retry("removing a capture", || world.command("capture remove by_slot")).await?;
    run("pg_dump", &["-Fc", "-Z0", "-f"]).await?;
    sleep(1500).await;
    let paused = world.writing.write().await;
    run("pg_restore", &["--clean", "--if-exists", "--single-transaction"]).await?;
    drop(paused);
    retry("adding a capture", || world.command("capture add by_slot --via logical")).await?;
    Ok(())
}

/// A database made with `CREATE DATABASE … TEMPLATE`, and its relay. That relay has the same sinks
/// and brokers as the original's, so the two must not share their cursors in the brokers.
pub struct Copy {
    url: String,
    relay: Process,
}

impl Copy {
    pub async fn start(world: &World) -> Result<Self> {
        // Whatever was undelivered would be in both databases, and both would rightly deliver it.
        let paused = world.writing.write().await;
        wait_for_delivery(world, None, RECOVERY_TIMEOUT).await?;
        let is_idle = "
            SELECT NOT courier.status() @? '$.sinks[*] ? (@.backlog > 0 || @.replay_left > 0)'
               AND NOT EXISTS (SELECT FROM courier.dead_letters WHERE channel LIKE 'app:%')";
        retry("the last checkpoints", || async {
            let row = postgres::connect(world.database()).await?.query_one(is_idle, &[]).await?;
            ensure!(row.get::<_, bool>(0), "status shows a backlog");
            Ok(())
        })
        .await?;
        let admin = postgres::connect_to(&postgres::url_of(world.database(), "template1")).await?;
        admin.batch_execute("ALTER DATABASE postgres ALLOW_CONNECTIONS false").await?;
        retry("copying the database", || async {
            let disconnect =
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = 'postgres'";
            admin.batch_execute(disconnect).await?;
            Ok(admin.batch_execute("CREATE DATABASE copy TEMPLATE postgres").await?)
        })
        .await?;
        admin.batch_execute("ALTER DATABASE postgres ALLOW_CONNECTIONS true").await?;
        drop(paused);
        let url = postgres::url_of(world.database(), "copy");
        Ok(Self { relay: world.spawn_relay("copy", &world.config(0, &url, false))?, url })
    }

    /// Publishes in the copy, on channels that the original does not use.
    pub async fn publish(&mut self, world: &World) -> Result<()> {
        ensure!(self.relay.is_running(), "the copy's relay ended by itself");
        let (client, round) = (postgres::connect_to(&self.url).await?, world.ledger.lock().round);
        let (transaction, sql) = draft(&world.ledger, true, |draft| {
            draft.batch((0..200).map(|n| format!("app:copy:{round}:{}", n % 40)))
        });
        finish(&world.ledger, &client, transaction, &sql, Outcome::Committed).await?;
        world.ledger.confirm_commits(&self.url).await
    }

    pub async fn remove(mut self, world: &World) -> Result<()> {
        self.relay.end(Signal::SIGTERM).await?;
        let remove = || postgres::run(world.database(), "DROP DATABASE copy WITH (FORCE)");
        retry("dropping the copy", remove).await
    }
}
