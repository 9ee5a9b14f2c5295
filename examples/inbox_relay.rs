//! The whole `pgcourier` command line, with one more type of sink: `inbox`, which stores each
//! message exactly once in a table of another PostgreSQL database.
//!
//! ```toml
//! [sinks.billing]
//! type = "inbox"
//! url = "${BILLING_DATABASE_URL}"
//! ```
//!
//! Create the two tables in that database, and then run `inbox_relay run --config FILE`:
//!
//! ```sql
//! CREATE TABLE inbox (n bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, message text NOT NULL);
//! CREATE TABLE inbox_cursors (key text PRIMARY KEY, term bigint NOT NULL DEFAULT 0, position text);
//! ```

use std::time::Duration;

use pgcourier::sinks::{
    CheckpointKey, Claim, Commit, Failure, Format, Message, OnceSink, Stored, async_trait,
};
use pgcourier::{ConfigError, Registry, Table};
use tokio_postgres::{Client, NoTls};

fn main() -> std::process::ExitCode {
    pgcourier::cli::main_with(Registry::new().once_sink_type("inbox", Inbox::new))
}

struct Inbox(tokio_postgres::Config);

impl Inbox {
    /// Only reads the settings. Connecting is left to `claim`, whose failures the relay retries.
    fn new(table: &mut Table<'_>) -> Result<Self, ConfigError> {
        let address = table.required_text("url")?.parse().map_err(|_| {
            table.error("url", "not a PostgreSQL URL", "write postgres://user@host/database")
        })?;
        Ok(Self(address))
    }

    async fn connect(&self) -> Result<Client, tokio_postgres::Error> {
        let (client, connection) = self.0.connect(NoTls).await?;
        // The task ends when the client is dropped. If it ends earlier, the client's calls fail.
        tokio::spawn(connection);
        Ok(client)
    }
}

#[async_trait]
impl OnceSink for Inbox {
    async fn claim(
        &self,
        key: &CheckpointKey,
        term: i64,
    ) -> Result<(Box<dyn Claim>, Stored), Failure> {
        let key = key.to_string();
        with_timeout(async move {
            let mut client = self.connect().await?;
            let transaction = client.transaction().await?;
            // This locks the row. So an earlier leader's commit either finishes first, and we read
            // its position, or it runs after us and finds that the term is no longer its own.
            let lock = "INSERT INTO inbox_cursors (key) VALUES ($1)
                        ON CONFLICT (key) DO UPDATE SET key = excluded.key RETURNING term, position";
            let row = transaction.query_one(lock, &[&key]).await?;
            let raise = "UPDATE inbox_cursors SET term = greatest(term, $2) WHERE key = $1";
            transaction.execute(raise, &[&key, &term]).await?;
            transaction.commit().await?;
            let mut stored = Stored::default();
            (stored.term, stored.position) = (row.get(0), row.get(1));
            Ok((Box::new(InboxClaim { client, key, term }) as Box<dyn Claim>, stored))
        })
        .await
    }

    async fn check(&self) -> Result<(), Failure> {
        let sql = "SELECT FROM inbox, inbox_cursors LIMIT 0";
        with_timeout(async { self.connect().await?.batch_execute(sql).await }).await
    }
}

struct InboxClaim {
    client: Client,
    key: String,
    term: i64,
}

#[async_trait]
impl Claim for InboxClaim {
    async fn commit(&mut self, messages: &[Message], position: &str) -> Result<Commit, Failure> {
        // One statement, so the messages and the position are stored together or not at all.
        let sql = "
            WITH ours AS (UPDATE inbox_cursors SET position = $3 WHERE key = $1 AND term = $2 RETURNING key),
                 stored AS (INSERT INTO inbox (message)
                            SELECT message FROM ours, unnest($4::text[]) WITH ORDINALITY AS batch (message, n)
                            ORDER BY n)
            SELECT FROM ours";
        let envelope = |message| String::from_utf8_lossy(&Format::Envelope.body(message)).into();
        let envelopes: Vec<String> = messages.iter().map(envelope).collect();
        let Self { client, key, term } = &*self;
        match with_timeout(client.execute(sql, &[key, term, &position, &envelopes])).await? {
            0 => Err(Failure::unavailable("a newer leader has claimed this shard")),
            _ => Ok(Commit::Stored),
        }
    }
}

/// A sink must give up on a destination that does not answer.
async fn with_timeout<T>(
    work: impl Future<Output = Result<T, tokio_postgres::Error>>,
) -> Result<T, Failure> {
    let result = tokio::time::timeout(Duration::from_secs(30), work).await;
    // Failures are logged, and the detail of a server's error can quote a payload.
    result.map_err(Failure::unavailable)?.map_err(|error| match error.as_db_error() {
        Some(refusal) => Failure::unavailable(refusal.message()),
        None => Failure::unavailable(error),
    })
}
