//! `pgcourier migrate`.

use anyhow::Result;

use super::output::print;
use crate::Config;
use crate::postgres::migrate::{self, LATEST};
use crate::store::status::publications;

#[derive(clap::Args)]
pub(super) struct Options {
    /// Print the SQL for your own migration tool, without connecting to the database
    #[arg(long, conflicts_with = "check")]
    print: bool,
    /// With --print, print the upgrade of a schema that is at this version
    #[arg(long, value_name = "VERSION", requires = "print", default_value_t = 0)]
    after: u32,
    /// Change nothing, and exit with status 1 unless the schema is ready for this relay
    #[arg(long)]
    check: bool,
}

pub(super) async fn run(config: &Config, options: Options) -> Result<()> {
    let database = &config.database;
    if options.print {
        return print(migrate::script(&database.schema, database.shards, options.after));
    }
    let client = super::database::primary(config).await?;
    let name = database.schema.name();
    let found = match options.check {
        true => migrate::check(&client).await?,
        false => {
            let found = migrate::apply(&client, database.shards).await?;
            crate::store::settings::store(&client, config).await?;
            found
        }
    };
    let mut at_risk = publications::of_partitions(&client).await?;
    if found < LATEST {
        // `apply` has warned of these.
        let warned = publications::of_all_tables(&client).await?;
        at_risk.retain(|name| !warned.contains(name));
    }
    migrate::warn_of_publications(&client, &at_risk);
    client.close().await;
    print(match found {
        0 => format!("installed schema {name:?} at version {LATEST}"),
        1..LATEST => format!("upgraded schema {name:?} from version {found} to {LATEST}"),
        _ => format!("schema {name:?} is up to date at version {found}"),
    })
}
