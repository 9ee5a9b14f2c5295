//! The command line. Data goes to standard output and everything else to standard error.

mod dead_letters;
mod demo;
mod migrate;
mod rotate_epoch;
mod run;
mod scratch_server;

use std::io::{IsTerminal, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, Parser, Subcommand};
use tracing_subscriber::EnvFilter;

use crate::postgres::{Client, Connector, explain};
use crate::{Config, ConfigError, Loader, RunError};

/// Delivers what you publish in PostgreSQL transactions to Redis, NATS and Kafka.
#[derive(Parser)]
#[command(version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    origin: Origin,
}

#[derive(Args)]
struct Origin {
    /// The configuration file
    #[arg(long, global = true, env = "PGCOURIER_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The database, as psql takes it [default: the file's, then DATABASE_URL, then PG* variables]
    #[arg(long, global = true, value_name = "URL")]
    database: Option<String>,
}

#[derive(Subcommand)]
enum Command {
    /// Run the relay
    #[command(
        after_help = "Example:\n  pgcourier run --database postgres://localhost/shop --sink redis://localhost"
    )]
    Run(run::Options),
    /// Watch a small shop's orders arrive, on a throwaway PostgreSQL
    Demo(demo::Options),
    /// Install or upgrade the schema
    Migrate(migrate::Options),
    /// See, retry and discard the messages that sinks rejected
    DeadLetters(dead_letters::Options),
    /// Give every channel a new epoch, as a failover does
    RotateEpoch,
}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    let cli = match Cli::try_parse() {
        Ok(cli) => cli,
        Err(error) => return usage_error(&error),
    };
    let default_level = if matches!(cli.command, Command::Demo(_)) { "warn" } else { "info" };
    // Libraries are silent: at their own levels they log what they send, payloads included.
    let level = std::env::var("PGCOURIER_LOG").unwrap_or_else(|_| default_level.into());
    tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!(
            "off,pgcourier={}",
            level.split(',').next().unwrap_or_default()
        )))
        .with_writer(std::io::stderr)
        .with_ansi(std::io::stderr().is_terminal())
        .with_target(false)
        .init();
    let result = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let result = runtime.block_on(dispatch(cli));
        // A write to a full pipe, or a call into librdkafka, may never return.
        runtime.shutdown_background();
        result
    });
    let Err(error) = result else { return ExitCode::SUCCESS };
    let _ = writeln!(std::io::stderr(), "error: {}", explain(&error));
    let misconfigured =
        error.is::<ConfigError>() || matches!(error.downcast_ref(), Some(RunError::Config(_)));
    ExitCode::from(if misconfigured { 2 } else { 1 })
}

/// clap quotes the argument that it stumbled on, which may be a URL with its password.
fn usage_error(error: &clap::Error) -> ExitCode {
    if !error.use_stderr() {
        error.exit();
    }
    let arguments =
        std::env::args_os().skip(1).map(|argument| argument.to_string_lossy().into_owned());
    let secrets =
        arguments.filter(|argument| argument.contains('@') || argument.contains("password"));
    let text = secrets.fold(error.to_string(), |text, secret| text.replace(&secret, "…"));
    let _ = write!(std::io::stderr(), "{text}");
    ExitCode::from(2)
}

async fn dispatch(Cli { command, origin }: Cli) -> Result<()> {
    let mut loader = Loader::new();
    if let Some(path) = origin.config {
        loader = loader.file(path);
    }
    if let Some(url) = origin.database {
        loader = loader.database(url);
    }
    match command {
        Command::Run(options) => run::run(loader, options).await,
        Command::Demo(options) => demo::run(options).await,
        Command::Migrate(options) => migrate::run(&loader.load()?, options).await,
        Command::DeadLetters(options) => {
            dead_letters::run(&connect(&loader.load()?).await?, options).await
        }
        Command::RotateEpoch => rotate_epoch::run(&connect(&loader.load()?).await?).await,
    }
}

/// A connection to an installed schema. Commands use unnamed statements, so a pooler's will do.
async fn connect(config: &Config) -> Result<Client> {
    let (_, client) =
        Connector::find_primary(config.database.target()?, &config.database.schema).await?;
    crate::postgres::migrate::check(&client).await?;
    Ok(client)
}

/// Like `println!`, without its panic when the reader has gone.
fn print(text: impl std::fmt::Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{text}") {
        Err(error) if error.kind() != std::io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(()),
    }
}
