//! Other people's PostgreSQL publications that include our tables.
//!
//! Logical replication carries no DDL. A subscriber stops at the first row of a table that it lacks, and
//! then replicates none of its own tables either. We create a table every day.

use anyhow::Result;

use super::report::{Kind, Problem};
use crate::postgres::Client;

/// The publications that send each partition's rows under that partition's name, and have not been accepted.
pub(crate) async fn of_partitions(client: &Client) -> Result<Vec<String>> {
    let sql = "
        SELECT pubname::text FROM pg_publication
        WHERE pubinsert AND NOT pubviaroot
          AND NOT EXISTS (SELECT FROM @schema@.installation WHERE pubname::text = ANY (accepted_publications))
          AND CASE WHEN puballtables THEN true ELSE EXISTS (
              SELECT FROM pg_get_publication_tables(pubname::text) WHERE relid = '@schema@.stream_default'::regclass) END
        ORDER BY 1";
    Ok(client.ask(sql, &[]).await?.iter().map(|row| row.get(0)).collect())
}

/// The publications that will include any table that we create. It needs no schema.
pub(crate) async fn of_all_tables(client: &Client) -> Result<Vec<String>> {
    let sql =
        "SELECT pubname::text FROM pg_publication WHERE puballtables AND pubinsert ORDER BY 1";
    Ok(client.ask(sql, &[]).await?.iter().map(|row| row.get(0)).collect())
}

pub(crate) fn problem(schema: &str, name: &str) -> Problem {
    let (identifier, literal) = (name.replace('"', "\"\""), name.replace('\'', "''"));
    Kind::Publication.problem(
        format!(
            "PostgreSQL publication {name:?} includes pgcourier's tables, as FOR ALL TABLES does; a \
             subscriber stops replicating when a row goes to one that it lacks, such as each day's \
             new partition"
        ),
        format!(
            "publish only your own tables; or give the subscriber pgcourier's tables and run: ALTER \
             PUBLICATION \"{identifier}\" SET (publish_via_partition_root = true); if no PostgreSQL \
             server subscribes to it, run: SELECT {schema}.accept_publication('{literal}'); see \
             \"Logical replication of the database\" in the manual"
        ),
    )
}
