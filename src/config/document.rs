//! The file's text, and errors that point into it without showing a secret.

use std::io::Read;
use std::ops::Range;
use std::path::Path;

use toml::de::DeTable;

const MAX_FILE: u64 = 1 << 20;

/// Keys whose values are never secret. Any other value is hidden, a misspelt key's included.
const HARMLESS: &str = "type topic record_key format start on_reject channels exclude types mode \
    layout poll_interval batch_size notify lease drain_timeout keep max idempotency idle_channels \
    dead_letters schema shards migrate max_connections max_payload rotate_epoch_on_failover \
    exactly_once cursor_topic cluster max_len max_age duplicate_window listen subjects";

/// A mistake in the configuration, with the line that holds it and a suggested fix.
#[derive(Debug, thiserror::Error)]
#[error("{problem}{place}\nhint: {hint}")]
pub struct ConfigError {
    problem: String,
    place: String,
    hint: String,
}

impl ConfigError {
    pub(crate) fn new(problem: impl Into<String>, hint: impl Into<String>) -> Self {
        Self { problem: problem.into(), place: String::new(), hint: hint.into() }
    }
}

#[derive(Default)]
pub(super) struct Document {
    /// Absent for text that we made ourselves, whose lines mean nothing to the user.
    path: Option<String>,
    text: String,
}

impl Document {
    pub(super) fn made_of(text: String) -> Self {
        Self { path: None, text }
    }

    pub(super) fn read(path: &Path) -> Result<Self, ConfigError> {
        let unusable = |cause: String, hint| {
            ConfigError::new(format!("cannot read {}: {cause}", path.display()), hint)
        };
        let mut bytes = Vec::new();
        std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes))
            .map_err(|error| unusable(error.to_string(), "check --config and PGCOURIER_CONFIG"))?;
        if bytes.len() as u64 > MAX_FILE {
            return Err(unusable(
                "it is over 1 MiB".into(),
                "check that this is the configuration file",
            ));
        }
        let text = decode_text(bytes).map_err(|cause| unusable(cause, "save it as UTF-8"))?;
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        Ok(Self { path: Some(path.display().to_string()), text })
    }

    pub(super) fn parse(&self) -> Result<DeTable<'_>, ConfigError> {
        DeTable::parse(&self.text).map(toml::Spanned::into_inner).map_err(|error| {
            let hint = "write key = \"value\" in straight quotes, each key once; put a Windows path in 'single quotes'";
            self.error(error.span(), format!("not valid TOML: {}", error.message()), hint)
        })
    }

    pub(super) fn error(
        &self,
        span: Option<Range<usize>>,
        problem: String,
        hint: impl Into<String>,
    ) -> ConfigError {
        let before = span.and_then(|span| self.text.get(..span.start));
        let place = self.path.as_ref().zip(before).map(|(path, before)| {
            let number = before.matches('\n').count() + 1;
            let line = self.text.lines().nth(number - 1).unwrap_or_default();
            format!("\n  --> {path}:{number}\n{number:>4} | {}", redact(line.trim()))
        });
        ConfigError { problem, place: place.unwrap_or_default(), hint: hint.into() }
    }
}

/// The text of a file as editors save it, without a byte order mark.
pub(crate) fn decode_text(bytes: Vec<u8>) -> Result<String, String> {
    decode(bytes).map(|text| text.trim_start_matches('\u{feff}').into())
}

/// Windows PowerShell and Notepad's "Unicode" write UTF-16.
fn decode(bytes: Vec<u8>) -> Result<String, String> {
    let unit = match bytes[..] {
        [0xff, 0xfe, ..] => u16::from_le_bytes,
        [0xfe, 0xff, ..] => u16::from_be_bytes,
        _ => {
            return String::from_utf8(bytes).map_err(|error| {
                let before = &error.as_bytes()[..error.utf8_error().valid_up_to()];
                format!("line {} is not UTF-8", before.split(|byte| *byte == b'\n').count())
            });
        }
    };
    let units: Vec<_> = bytes.as_chunks().0.iter().map(|pair| unit(*pair)).collect();
    String::from_utf16(&units).map_err(|_| "it is not valid UTF-16".into())
}

fn redact(line: &str) -> String {
    let line = line.split(" #").next().unwrap_or_default();
    let is_key = |text: &str| text.chars().all(|c| c.is_alphanumeric() || "_-.\"' ".contains(c));
    let is_variable = |value: &str| {
        let name = value.trim().strip_prefix("\"${").and_then(|rest| rest.strip_suffix("}\""));
        name.is_some_and(|name| name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_'))
    };
    match line.split_once('=') {
        Some((key, value)) if is_key(key) => {
            let harmless =
                HARMLESS.split(' ').any(|name| name == key.trim()) && !value.contains(['@', '=']);
            if harmless || is_variable(value) { line.into() } else { format!("{key}= …") }
        }
        None if line.starts_with('[') && is_key(line.trim_matches(['[', ']'])) => line.into(),
        _ => "…".into(),
    }
}
