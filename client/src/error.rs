//! The error of every call, and how SQLSTATE codes map to it.

use crate::reply::Suppressed;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is invalid. The text says which.
    #[error("{0}")]
    Invalid(String),
    /// Reading cannot continue from the position: it is in another epoch or beyond the channel's
    /// end, or retention has deleted messages after it. Load the state again. SQLSTATE `CR001`.
    #[error("{0}")]
    CannotResume(String),
    /// The call published nothing, and `or_fail` was set. SQLSTATE `CR002`.
    #[error("suppressed: {0:?}")]
    Suppressed(Suppressed),
    /// One of the store's own connections could not be opened or did not answer, or the task that
    /// wakes its subscribers has stopped.
    #[error("{0}")]
    Unreachable(String),
    /// Anything else from PostgreSQL, such as a deadlock or a lost connection.
    #[error("{}", .0.as_db_error().map_or_else(|| .0.to_string(), |error| error.message().into()))]
    Database(#[source] tokio_postgres::Error),
}

impl Error {
    pub(crate) fn bytes_in_batch() -> Self {
        Self::Invalid("payload must be JSON in a batch".into())
    }

    /// Whether the connection or the server failed, so that the same call may work later.
    #[doc(hidden)]
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Unreachable(_) => true,
            Self::Database(error) => match error.code() {
                // Connection exception, insufficient resources, operator intervention.
                Some(code) => ["08", "53", "57"].iter().any(|class| code.code().starts_with(class)),
                None => {
                    error.is_closed()
                        || std::error::Error::source(error)
                            .is_some_and(|cause| cause.is::<std::io::Error>())
                }
            },
            _ => false,
        }
    }
}

impl From<tokio_postgres::Error> for Error {
    fn from(error: tokio_postgres::Error) -> Self {
        let known = error.as_db_error().and_then(|found| match found.code().code() {
            "CR001" => Some(Self::CannotResume(found.message().into())),
            "CR002" => Suppressed::named(found.message().rsplit(' ').next()?).map(Self::Suppressed),
            code => code.starts_with("22").then(|| Self::Invalid(found.message().into())),
        });
        known.unwrap_or(Self::Database(error))
    }
}
