//! `pgcourier publish`.

use std::io::{IsTerminal, Read};

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;

use super::output::print;
use crate::config::{LARGEST_PAYLOAD, decode_text};
use crate::postgres::migrate;
use crate::store::admin::publish::{NewMessage, Payload, publish};
use crate::{Config, ConfigError};

#[derive(clap::Args)]
pub(super) struct Options {
    /// The channel to publish on
    channel: String,
    /// JSON, or - for standard input [default: what is piped in, or else {}]
    #[arg(allow_negative_numbers = true)]
    payload: Option<String>,
    /// Publish the payload as bytes, not as JSON
    #[arg(long)]
    bytes: bool,
    /// The message's key
    #[arg(long)]
    key: Option<String>,
    /// The message's type
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// A header; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    header: Vec<(String, String)>,
    /// Publish nothing if this key was already used on the channel
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

pub(super) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no =")
}

pub(super) async fn run(config: &Config, options: Options) -> Result<()> {
    let message = NewMessage {
        payload: read_payload(&options)?,
        channel: options.channel,
        key: options.key,
        kind: options.kind,
        headers: options.header.into_iter().collect(),
        idempotency_key: options.idempotency_key,
    };
    // The schema is checked only after a failure, because a role that may only publish is not
    // allowed to read the schema's version.
    let client = super::database::primary(config).await?;
    match publish(&client, &message).await {
        Ok(result) => print(result),
        Err(error) => match migrate::installed(&client).await {
            Ok(0) => migrate::check(&client).await.map(drop),
            _ => Err(error),
        },
    }
}

fn read_payload(options: &Options) -> Result<Payload> {
    let mut bytes = Vec::new();
    match options.payload.as_deref() {
        None if std::io::stdin().is_terminal() => {}
        None | Some("-") => {
            _ = std::io::stdin().take(LARGEST_PAYLOAD + 1).read_to_end(&mut bytes)?
        }
        Some(text) => bytes.extend(text.bytes()),
    }
    ensure!(bytes.len() as u64 <= LARGEST_PAYLOAD, "the payload is over 256 MiB");
    if options.bytes {
        return Ok(Payload::Bytes(bytes));
    }
    if options.payload.is_none() && bytes.is_empty() {
        return Ok(Payload::Json("{}".into()));
    }
    let not_json = |cause| {
        ConfigError::new(
            format!("the payload is not JSON: {cause}"),
            "quote a string as '\"text\"', or pass --bytes",
        )
    };
    let text = decode_text(&bytes).map_err(not_json)?;
    serde_json::from_str::<IgnoredAny>(&text).map_err(|error| not_json(error.to_string()))?;
    Ok(Payload::Json(text))
}
