//! Faults that stay in place while everything that they do not affect must still be delivered.

use anyhow::Result;
use fastrand::Rng;
use tokio_postgres::Client;

use super::ledger::Outcome;
use super::sinks::{DATABASE, SINKS};
use super::world::World;
use super::writers::{draft, finish, poison};
use crate::postgres;
use crate::process::{retry, sleep};
use crate::proxy::Fault;

/// A broker that is down, a transaction that stays open, or a message that every broker refuses.
pub enum Lingering {
    Outage(usize),
    Transaction(Client, usize),
    Poison,
}

impl Lingering {
    pub async fn begin(world: &World, random: &mut Rng) -> Result<Option<Self>> {
        let (kind, broker) = (random.u8(..6), random.usize(..DATABASE));
        let client = retry("connecting", || postgres::connect(world.database())).await?;
        let lingering = match kind {
            0 => {
                world.proxies.iter().for_each(|proxies| proxies[broker].set(Fault::Down));
                Self::Outage(broker)
            }
            1 => {
                let (transaction, sql) =
                    draft(&world.ledger, true, |draft| draft.publish("lingering"));
                client.batch_execute(&sql).await?;
                Self::Transaction(client, transaction)
            }
            2 => {
                let (transaction, sql) = draft(&world.ledger, true, poison);
                finish(&world.ledger, &client, transaction, &sql, Outcome::Committed).await?;
                Self::Poison
            }
            _ => return Ok(None),
        };
        // Let the writers commit some messages while the fault is in place.
        sleep(300).await;
        Ok(Some(lingering))
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Outage(_) => "lingering outage",
            Self::Transaction(..) => "lingering transaction",
            Self::Poison => "lingering poison",
        }
    }

    pub fn holds_poison(&self) -> bool {
        matches!(self, Self::Poison)
    }

    pub fn affects(&self, sink: usize, channel: &str) -> bool {
        match self {
            Self::Outage(broker) => SINKS[sink].broker == *broker,
            Self::Transaction(..) => false,
            Self::Poison => channel == "poison",
        }
    }

    pub async fn end(self, world: &World) -> Result<()> {
        match self {
            Self::Outage(broker) => {
                world.proxies.iter().for_each(|proxies| proxies[broker].set(Fault::None))
            }
            Self::Transaction(client, transaction) => {
                finish(&world.ledger, &client, transaction, "", Outcome::Committed).await?
            }
            Self::Poison => {}
        }
        Ok(())
    }
}
