//! Recognising the server errors that callers act on.

/// Whether the server refused for want of a privilege.
pub(crate) fn is_denied(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
    code == Some(&tokio_postgres::error::SqlState::INSUFFICIENT_PRIVILEGE)
}

/// Whether another session was in the way, so that the same statement may work a moment later.
pub(crate) fn is_busy(error: &anyhow::Error) -> bool {
    let code = error.downcast_ref().and_then(tokio_postgres::Error::code);
    code.is_some_and(|code| ["55P03", "55006", "40001", "40P01"].contains(&code.code()))
}
