//! The size of a backlog, and loading one into the database.

use anyhow::Result;

use super::testbed::Testbed;

pub const PUBLISH_BATCH: &str = "PERFORM courier.publish_batch((
    SELECT jsonb_agg(jsonb_build_object('channel', 'orders:' || c, 'payload', payload)) FROM @rows))";

#[derive(Clone, Copy)]
pub struct Shape {
    /// The prefix of this backlog's rows in the report.
    pub name: &'static str,
    pub rows: u64,
    pub channels: u64,
    pub bytes: usize,
}

impl Shape {
    pub fn usual(rows: u64) -> Self {
        Self { name: "", rows, channels: 10_000, bytes: 250 }
    }

    /// Runs `statement` once for each thousand rows, each time in its own transaction. In the
    /// statement, `@rows` stands for a table with the columns `n` (the row's number), `c` (its
    /// channel's number) and `payload`.
    pub async fn load(&self, testbed: &Testbed, statement: &str) -> Result<()> {
        let Self { rows, channels, bytes, .. } = *self;
        // Large payloads get text that does not compress.
        let note = match bytes {
            ..1000 => format!("repeat(md5(n::text), {})", bytes / 40),
            _ => format!(
                "(SELECT string_agg(md5((n + part)::text), '') FROM generate_series(1, {}) part)",
                bytes / 32
            ),
        };
        let table = format!(
            "(SELECT n, n % {channels} AS c, jsonb_build_object('order', n, 'status', 'paid', 'total', n % 997, 'note', {note}) AS payload
              FROM generate_series(begun, least(begun + 999, {rows})) n) AS rows"
        );
        let statement = statement.replace("@rows", &table);
        testbed.sql(&format!("DO $$ BEGIN FOR begun IN 1 .. {rows} BY 1000 LOOP {statement}; COMMIT; END LOOP; END $$")).await
    }

    pub async fn publish(&self, testbed: &Testbed) -> Result<()> {
        self.load(testbed, PUBLISH_BATCH).await
    }

    pub async fn prepare(&self, testbed: &Testbed) -> Result<()> {
        testbed.reset(8).await?;
        self.publish(testbed).await?;
        testbed.sql("VACUUM courier.stream").await?;
        testbed.sql("CHECKPOINT").await
    }
}
