//! `pgcourier publish`.

use std::collections::BTreeMap;
use std::io::{IsTerminal, Read};

use anyhow::{Result, ensure};
use serde::de::IgnoredAny;
use tokio_postgres::types::{Json, Type};

use super::output::print;
use crate::config::LARGEST_PAYLOAD;
use crate::{Config, ConfigError};

#[derive(clap::Args)]
pub(super) struct Options {
    channel: String,
    /// JSON, or - for standard input [default: what is piped in, or else {}]
    #[arg(allow_negative_numbers = true)]
    payload: Option<String>,
    /// Publish the payload as bytes, not as JSON
    #[arg(long)]
    bytes: bool,
    /// The publication's key
    #[arg(long)]
    key: Option<String>,
    /// The publication's type
    #[arg(long = "type", value_name = "TYPE")]
    kind: Option<String>,
    /// A header; may be repeated
    #[arg(long, value_name = "NAME=VALUE", value_parser = pair)]
    header: Vec<(String, String)>,
    /// Publish nothing if the channel has had this key
    #[arg(long, value_name = "KEY")]
    idempotency_key: Option<String>,
}

pub(super) fn pair(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it has no =")
}

pub(super) async fn run(config: &Config, options: Options) -> Result<()> {
    let mut payload = Vec::new();
    match options.payload.as_deref() {
        None if std::io::stdin().is_terminal() => {}
        None | Some("-") => {
            _ = std::io::stdin().take(LARGEST_PAYLOAD + 1).read_to_end(&mut payload)?
        }
        Some(text) => payload.extend(text.bytes()),
    }
    ensure!(payload.len() as u64 <= LARGEST_PAYLOAD, "the payload is over 256 MiB");
    if options.payload.is_none() && payload.is_empty() && !options.bytes {
        payload.extend(b"{}");
    }
    let call = if options.bytes {
        "publish_bytes($1, $2"
    } else {
        let problem = |cause| {
            ConfigError::new(
                format!("the payload is not JSON: {cause}"),
                "quote a string as '\"text\"', or pass --bytes",
            )
        };
        let text = crate::config::decode_text(&payload).map_err(problem)?;
        serde_json::from_str::<IgnoredAny>(&text).map_err(|error| problem(error.to_string()))?;
        payload = text.into_bytes();
        "publish($1, convert_from($2, 'UTF8')::jsonb"
    };
    let headers =
        Some(Json(BTreeMap::from_iter(options.header))).filter(|headers| !headers.0.is_empty());
    let sql = format!(
        "SELECT json_strip_nulls(json_build_object('id', id, 'offset', channel_offset, 'epoch', epoch, 'suppressed', suppressed))::text
         FROM @schema@.{call}, key => $3, type => $4, headers => $5, idempotency_key => $6)"
    );
    let params = [
        (&options.channel as _, Type::TEXT),
        (&payload as _, Type::BYTEA),
        (&options.key as _, Type::TEXT),
        (&options.kind as _, Type::TEXT),
        (&headers as _, Type::JSONB),
        (&options.idempotency_key as _, Type::TEXT),
    ];
    // A role that may only publish cannot check the schema's version.
    let client = super::primary(config).await?;
    match client.ask(&sql, &params).await {
        Ok(rows) => print(rows[0].get::<_, &str>(0)),
        Err(error) => match crate::postgres::migrate::installed(&client).await {
            Ok(0) => crate::postgres::migrate::check(&client).await.map(drop),
            _ => Err(error),
        },
    }
}
