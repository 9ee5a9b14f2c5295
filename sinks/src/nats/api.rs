//! Requests to JetStream's API, and its replies.

use std::time::Duration;

use async_nats::Request;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::connection::Connection;
use super::link::TICK;

/// How long JetStream may take over a request or a message that has reached the server, and how
/// long the connection may make no progress.
pub(super) const ACK_TIMEOUT: Duration = Duration::from_secs(5);

/// Any of JetStream's replies. `T` has the fields that the caller reads.
#[derive(Deserialize)]
#[serde(untagged)]
pub(super) enum Reply<T = Empty> {
    Error { error: ApiError },
    Ok(T),
}

#[derive(Deserialize)]
pub(super) struct Empty {}

#[derive(Deserialize)]
pub(super) struct ApiError {
    /// Like an HTTP status.
    #[serde(default)]
    pub(super) code: u16,
    #[serde(default)]
    pub(super) err_code: u32,
    #[serde(default)]
    pub(super) description: String,
}

fn subject(call: &str) -> String {
    format!("$JS.API.{call}")
}

/// Whether the user has been denied this call on this connection.
pub(super) fn is_denied(connection: &Connection, call: &str) -> bool {
    connection.events.borrow().denied.contains_key(&subject(call))
}

/// Sends `body` to the subject `$JS.API.{call}`.
pub(super) async fn request<T: DeserializeOwned>(
    connection: &Connection,
    call: &str,
    body: serde_json::Value,
) -> Result<Reply<T>, String> {
    const NO_ANSWER: &str = "JetStream does not answer";
    let (subject, link, mut events) =
        (subject(call), &connection.link, connection.events.subscribe());
    let (ticket, denials_before) = (link.ticket(0), events.borrow().denials);
    let request = Request::new().payload(body.to_string().into()).timeout(None);
    let denied = async {
        let _ = events.wait_for(|events| events.is_denied_since(&subject, denials_before)).await;
    };
    let ignored = async {
        while !link.has_arrived(ticket.number) {
            tokio::time::sleep(TICK).await;
        }
        tokio::time::sleep(ACK_TIMEOUT).await;
    };
    let reply = tokio::select! {
        biased;
        reply = connection.client.send_request(subject.clone(), request) => {
            reply.map_err(|error| format!("{NO_ANSWER}: {error}"))
        }
        () = denied => Err(format!("the NATS user may not publish to {subject:?}")),
        () = ignored => return Err(NO_ANSWER.into()),
        () = link.stalled(ACK_TIMEOUT) => return Err(NO_ANSWER.into()),
    };
    link.record_answer(&ticket);
    serde_json::from_slice(&reply?.payload).map_err(|_| "JetStream's answer is malformed".into())
}
