//! Errors as people should read them.

/// A fault that no retry can mend. It ends the relay, where any other error is waited out.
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

/// The error and its causes. Of a server's error only the message is shown: tokio-postgres calls
/// it "db error", and its detail can quote a whole row.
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
