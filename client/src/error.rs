//! The error of every call, and how SQLSTATE codes map to it.

use crate::reply::Suppressed;

/// Why a call failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An argument is bad, and is named.
    #[error("{0}")]
    Invalid(String),
    /// The position is of another epoch, or rows after it are past retention: SQLSTATE `CR001`.
    #[error("{0}")]
    CannotResume(String),
    /// The call was suppressed, and `or_fail` was set: SQLSTATE `CR002`.
    #[error("suppressed: {0:?}")]
    Suppressed(Suppressed),
    /// One of the store's own connections could not be made, or did not answer.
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

    /// Whether the connection or the server is at fault, rather than the call.
    #[doc(hidden)]
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Unreachable(_) => true,
            Self::Database(error) => match error.code() {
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
