//! What JetStream's reply to a published message means.

use serde::Deserialize;

use super::api::ApiError;
use crate::Rejection;

/// The message, or its headers, are larger than the stream allows.
const TOO_LARGE: [u32; 2] = [10054, 10097];
/// The account, the server's memory or its disk is full.
const NO_ROOM: [u32; 4] = [10002, 10023, 10028, 10047];
/// The stream or the cluster has no leader, or is offline, out of step, sealed or overloaded.
const OUT_OF_SERVICE: [u32; 7] = [10008, 10009, 10063, 10109, 10118, 10167, 10194];
/// The stream's storage refused the message. Only the description says why.
const STORE_FAILED: u32 = 10077;
/// What servers from 2.11 on say where 2.10 acknowledges a duplicate with sequence number 0.
const ID_IN_USE: u32 = 10158;

#[derive(Debug, PartialEq)]
pub(super) enum Ack {
    Stored(Place),
    /// The stream says that it stored the message earlier.
    Duplicate(Place),
    Refused(Rejection),
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Place {
    pub(super) stream: String,
    /// The JetStream domain that the stream is in.
    pub(super) domain: Option<String>,
    pub(super) seq: u64,
}

#[derive(Deserialize)]
struct Fields {
    stream: String,
    domain: Option<String>,
    #[serde(default)]
    seq: u64,
    #[serde(default)]
    duplicate: bool,
    error: Option<ApiError>,
}

impl Ack {
    /// Returns `None` if the reply is not from a stream. Any subscriber to the subject may reply.
    pub(super) fn parse(reply: &[u8]) -> Option<Self> {
        let Fields { stream, domain, seq, duplicate, error } =
            serde_json::from_slice(reply).ok()?;
        Some(match (error, seq, duplicate) {
            (Some(error), ..) => Self::Refused(classify(&stream, &error)),
            (None, 0, true) => Self::Refused(id_in_use(&stream)),
            (None, 0, false) => return None,
            (None, _, true) => Self::Duplicate(Place { stream, domain, seq }),
            (None, _, false) => Self::Stored(Place { stream, domain, seq }),
        })
    }
}

/// The leader of a replicated stream records a message's id before it stores the message, and some
/// versions keep the id if storing fails. Sending the message under another id would get it past that,
/// but the next relay would not know that id, and could store the message a second time.
pub(super) fn id_in_use(stream: &str) -> Rejection {
    Rejection::unavailable(format!(
        "stream {stream:?} has recorded the message's id without storing the message, as some \
         servers do when a stream is full; it can be stored when the stream has room, and either \
         its duplicate window has passed or its leader has changed"
    ))
}

fn classify(stream: &str, error: &ApiError) -> Rejection {
    let ApiError { code, err_code, description } = error;
    let reason = format!("stream {stream:?} refused the message: {description}");
    let too_large = || Rejection::permanent(format!("too large: {description}"));
    match (*err_code, description.as_str()) {
        (known, _) if TOO_LARGE.contains(&known) => too_large(),
        // Older servers have the spelling mistake.
        (STORE_FAILED, "message too large" | "message to large") => too_large(),
        (STORE_FAILED, "maximum messages per subject exceeded") => Rejection::transient(reason),
        (
            STORE_FAILED,
            "maximum messages exceeded" | "maximum bytes exceeded" | "store is closed",
        ) => Rejection::unavailable(reason),
        (ID_IN_USE, _) => id_in_use(stream),
        (known, _) if NO_ROOM.contains(&known) || OUT_OF_SERVICE.contains(&known) => {
            Rejection::unavailable(reason)
        }
        // A failure to replicate has no code of its own.
        (0, _) if *code == 503 => Rejection::unavailable(reason),
        _ => Rejection::unexplained(format!("{reason} (error {err_code})")),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::Blame;

    fn blame(reply: serde_json::Value) -> Blame {
        match Ack::parse(reply.to_string().as_bytes()) {
            Some(Ack::Refused(rejection)) => rejection.blame,
            other => panic!("{reply} means {other:?}"),
        }
    }

    #[test]
    fn only_a_streams_reply_with_a_sequence_number_is_an_acknowledgement() {
        for reply in ["", "+OK", "{}", r#"{"seq":1}"#, r#"{"stream":"S"}"#, r#"{"error":{}}"#] {
            assert_eq!(Ack::parse(reply.as_bytes()), None, "{reply}");
        }
        assert_eq!(blame(json!({"stream": "S", "seq": 0, "duplicate": true})), Blame::Destination);
        let place = Place { stream: "S".into(), domain: None, seq: 7 };
        assert_eq!(Ack::parse(br#"{"stream":"S", "seq":7}"#), Some(Ack::Stored(place)));
    }

    #[test]
    fn an_error_is_blamed_on_the_message_or_the_stream_only_if_it_is_known() {
        for (code, err_code, description, expected) in [
            (400, 10054, "message size exceeds maximum allowed", Blame::Message),
            (503, 10077, "maximum messages per subject exceeded", Blame::Message),
            (503, 10077, "maximum bytes exceeded", Blame::Destination),
            (400, 10002, "resource limits exceeded for account", Blame::Destination),
            (409, 10158, "duplicate message id is in process", Blame::Destination),
            (503, 0, "raft: not leader", Blame::Destination),
            (503, 10077, "something new", Blame::Unknown),
            (400, 19999, "something new", Blame::Unknown),
        ] {
            let error = json!({"code": code, "err_code": err_code, "description": description});
            assert_eq!(blame(json!({"stream": "S", "seq": 0, "error": error})), expected);
        }
    }
}
