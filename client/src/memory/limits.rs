//! The checks that the SQL functions make on their arguments. `max_payload` has its default value.

use std::time::Duration;

use crate::error::Error;
use crate::payload::{Data, Headers};
use crate::request::{KeyMode, Publish, Put};

const MAX_TTL: Duration = Duration::from_secs(100 * 360 * 86_400);

pub(super) fn require(condition: bool, problem: &str) -> Result<(), Error> {
    if condition { Ok(()) } else { Err(Error::Invalid(problem.into())) }
}

pub(super) fn names<const N: usize>(arguments: [(&str, Option<&str>); N]) -> Result<(), Error> {
    for (name, value) in arguments.into_iter().filter_map(|(name, value)| Some((name, value?))) {
        require((1..=1024).contains(&value.len()), &format!("{name} must be 1 to 1024 bytes"))?;
        require(!value.contains('\0'), &format!("{name} must not contain a NUL character"))?;
    }
    Ok(())
}

/// The size of `value` as JSON. PostgreSQL counts a little more, because it prints a space after each
/// `:` and `,`.
fn json_size(name: &str, value: &impl serde::Serialize) -> Result<usize, Error> {
    let text = serde_json::to_string(value).unwrap_or_default();
    require(
        !text.replace("\\\\", "").contains("\\u0000"),
        &format!("{name} must not contain a NUL character"),
    )?;
    Ok(text.len())
}

pub(super) fn headers(headers: Option<&Headers>) -> Result<(), Error> {
    require(json_size("headers", &headers)? <= 64 << 10, "headers must be at most 64 KiB")
}

fn payload(payload: &Data) -> Result<(), Error> {
    let size = match payload {
        Data::Json(value) => json_size("payload", value)?,
        Data::Bytes(bytes) => bytes.len(),
    };
    require(
        size <= 16 << 20,
        &format!("payload is {size} bytes, and database.max_payload is 16777216"),
    )
}

pub(super) fn page_size(max_rows: Option<i32>) -> Result<usize, Error> {
    let rows = max_rows.unwrap_or(1000);
    require((1..=100_000).contains(&rows), "max_rows must be 1 to 100000").map(|()| rows as usize)
}

pub(super) fn publish(request: &Publish) -> Result<(), Error> {
    let Publish { channel, key, kind, idempotency_key, .. } = request;
    names([
        ("channel", Some(channel)),
        ("key", key.as_deref()),
        ("type", kind.as_deref()),
        ("idempotency_key", idempotency_key.as_deref()),
    ])?;
    payload(&request.payload)?;
    headers(request.headers.as_ref())
}

pub(super) fn put(request: &Put) -> Result<(), Error> {
    let Put { key, kind, idempotency_key, ttl, version, version_epoch, .. } = request;
    names([
        ("key", Some(key)),
        ("type", kind.as_deref()),
        ("idempotency_key", idempotency_key.as_deref()),
    ])?;
    payload(&request.payload)?;
    headers(request.headers.as_ref())?;
    let (sequenced, keeps_alive) = (
        request.sequenced != Some(false),
        ttl.is_some() && request.key_mode == Some(KeyMode::IfNew),
    );
    require(
        ttl.is_none_or(|ttl| !ttl.is_zero() && ttl <= MAX_TTL),
        "ttl must be above 0 and at most 100 years",
    )?;
    require(
        request.refresh_ttl != Some(true) || keeps_alive,
        "refresh_ttl needs a ttl and key_mode 'if_new'",
    )?;
    require(sequenced || version.is_none(), "version needs a sequenced put")?;
    require(sequenced || request.expected.is_none(), "expected_offset needs a sequenced put")?;
    require(version_epoch.is_none() || version.is_some(), "version_epoch needs version")?;
    require(
        version_epoch.as_ref().is_none_or(|epoch| epoch.len() <= 1024),
        "version_epoch must be at most 1024 bytes",
    )
}
