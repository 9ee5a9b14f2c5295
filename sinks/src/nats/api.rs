//! Requests to JetStream's API, and its replies.

use std::time::Duration;

use async_nats::Request;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::connection::Connection;

/// How long to wait for the reply to a request or the acknowledgement of a message.
pub(super) const ACK_TIMEOUT: Duration = Duration::from_secs(5);

/// The fields that the sink reads, from any of JetStream's replies.
#[derive(Deserialize)]
pub(super) struct Reply {
    pub(super) error: Option<ApiError>,
    /// Present when the reply acknowledges a message.
    pub(super) stream: Option<IgnoredAny>,
    /// How many streams a `STREAM.NAMES` request matched.
    pub(super) total: Option<u64>,
}

#[derive(Deserialize)]
pub(super) struct ApiError {
    #[serde(default)]
    pub(super) err_code: u32,
    #[serde(default)]
    pub(super) description: String,
}

/// Sends `body` to the subject `$JS.API.{call}`.
pub(super) async fn request(
    connection: &Connection,
    call: &str,
    body: serde_json::Value,
) -> Result<Reply, String> {
    let request = Request::new().payload(body.to_string().into()).timeout(Some(ACK_TIMEOUT));
    let reply = connection.client.send_request(format!("$JS.API.{call}"), request).await;
    let reply = reply.map_err(|error| format!("JetStream does not answer: {error}"))?;
    serde_json::from_slice(&reply.payload).map_err(|_| "JetStream's answer is not JSON".into())
}
