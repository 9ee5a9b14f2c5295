//! A program that embeds the relay, with a custom sink that appends each message to a file.
//!
//! Run it with a configuration file that has such a sink:
//!
//! ```toml
//! [sinks.audit]
//! type = "file"
//! path = "audit.jsonl"
//! ```

use pgcourier::Loader;
use pgcourier::sinks::{Failure, Format, Message, Report, Sink, async_trait};
use tokio::io::AsyncWriteExt;
use tokio::sync::Mutex;

/// Shards send concurrently, so a lock keeps their writes to the file apart.
struct FileSink(Mutex<String>);

async fn append(path: &str, lines: &[u8]) -> std::io::Result<()> {
    let mut file = tokio::fs::OpenOptions::new().create(true).append(true).open(path).await?;
    file.write_all(lines).await?;
    file.flush().await?;
    file.sync_data().await
}

#[async_trait]
impl Sink for FileSink {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let mut lines = Vec::new();
        for message in messages {
            Format::Envelope.write(message, &mut lines);
            lines.push(b'\n');
        }
        // On an error nothing is acknowledged, and the relay offers the batch again.
        append(&self.0.lock().await, &lines).await.map_err(Failure::unavailable)?;
        report.acknowledge_all();
        Ok(())
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let config = Loader::new()
        .file(std::env::args().nth(1).unwrap_or_else(|| "pgcourier.toml".into()))
        .sink_type("file", |table| Ok(FileSink(Mutex::new(table.required_text("path")?))))
        .load()?;
    let ctrl_c = async { drop(tokio::signal::ctrl_c().await) };
    Ok(pgcourier::run(config, ctrl_c).await?)
}
