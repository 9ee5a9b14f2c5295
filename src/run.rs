//! Running the relay from a program.

use crate::config::{Config, ConfigError};
use crate::postgres::explain;

/// Why the relay could not go on. An outage of the database or a broker is never such a reason.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RunError {
    /// The configuration names no database or no sink.
    #[error(transparent)]
    Config(#[from] ConfigError),
    /// Someone has to act first, as when the schema is too new. The text says how.
    #[error("{0}")]
    Failed(String),
}

/// Runs the relay until `stop` completes, then drains, checkpoints and unlocks.
///
/// It needs a Tokio runtime, and logs through `tracing`.
pub async fn run(config: Config, stop: impl Future<Output = ()>) -> Result<(), RunError> {
    config.database.target()?;
    if config.sinks.is_empty() {
        let hint = "pass --sink stdout, or add a [sinks.NAME] table to the file";
        return Err(ConfigError::new("no sink is configured", hint).into());
    }
    let served = crate::relay::serve(&config, &config.sinks, stop).await;
    served.map_err(|error| RunError::Failed(explain(&error)))
}
