//! Permanent errors, and the formatting of errors for people.

/// A permanent error, which no retry can fix. It stops the relay; other errors are retried.
#[derive(Debug, thiserror::Error)]
#[error("{problem}\nhint: {hint}")]
pub struct Fatal {
    problem: String,
    hint: String,
}

impl Fatal {
    /// `hint` tells the user what to do about `problem`.
    pub fn new(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { problem: problem.into(), hint: hint.into() }
    }
}

/// Formats an error and its causes as `outer: inner`.
///
/// For an error from PostgreSQL it shows only the message. tokio-postgres's own text is just "db
/// error", and the server's DETAIL can quote a whole row, payload included.
pub fn explain(error: &anyhow::Error) -> String {
    let mut parts = Vec::<String>::new();
    for cause in error.chain() {
        let from_server = cause.downcast_ref().and_then(tokio_postgres::Error::as_db_error);
        let text = from_server.map_or_else(|| cause.to_string(), |error| error.message().into());
        if !parts.last().is_some_and(|last| last.contains(&text)) {
            parts.push(text);
        }
        if from_server.is_some() {
            break;
        }
    }
    parts.join(": ")
}
