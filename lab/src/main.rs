use clap::Parser;
use pgcourier_lab::{bench, torture};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Parser)]
enum Experiment {
    Torture(torture::Options),
    Bench(bench::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    let experiment = async {
        match Experiment::parse() {
            Experiment::Torture(options) => torture::run(options).await,
            Experiment::Bench(options) => bench::run(options).await,
        }
    };
    // Dropping the experiment stops its servers.
    let mut terminate = signal(SignalKind::terminate())?;
    tokio::select! {
        result = experiment => result,
        _ = tokio::signal::ctrl_c() => anyhow::bail!("interrupted"),
        _ = terminate.recv() => anyhow::bail!("terminated"),
    }
}
