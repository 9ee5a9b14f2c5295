//! Templates that build a message's topic or record key.

use std::fmt::Write;
use std::str::FromStr;

use crate::{Message, Rejection};

/// Text with placeholders, such as `events.{namespace}`. `{{` and `}}` are literal braces.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Template(Vec<Part>);

#[derive(Clone, Debug, PartialEq, Eq)]
enum Part {
    Text(String),
    Channel,
    Namespace,
    Id,
    Key,
    KeyJson,
    Type,
    Shard,
    Header(String),
}

/// Why some text is not a template.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TemplateError {
    /// The text is empty.
    #[error("the template is empty")]
    Empty,
    /// A brace is opened and not closed, or closed and not opened.
    #[error("a brace is not matched")]
    UnmatchedBrace,
    /// The name between braces is not among [`Template::PLACEHOLDERS`].
    #[error("unknown placeholder {{{0}}}")]
    UnknownPlaceholder(String),
}

impl Template {
    /// The names that are allowed between braces.
    pub const PLACEHOLDERS: &[&str] =
        &["channel", "namespace", "id", "key", "key.json", "type", "shard", "header.NAME"];

    /// `{channel}`.
    pub fn channel() -> Self {
        Self(vec![Part::Channel])
    }

    /// `{namespace}`.
    pub fn namespace() -> Self {
        Self(vec![Part::Namespace])
    }

    /// Fills in the placeholders. A message that lacks one of the values is rejected.
    pub fn render(&self, message: &Message) -> Result<String, Rejection> {
        self.render_with(message, |value, out| out.push_str(value))
    }

    /// Like [`render`](Self::render), but each value that comes from the publisher is appended by
    /// `escape`.
    pub(crate) fn render_with(
        &self,
        message: &Message,
        escape: impl Fn(&str, &mut String),
    ) -> Result<String, Rejection> {
        let mut out = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => out.push_str(text),
                Part::Id => drop(write!(out, "{}", message.id)),
                Part::Shard => drop(write!(out, "{}", message.shard)),
                Part::Channel => escape(&message.channel, &mut out),
                Part::Namespace => {
                    escape(required("namespace", Some(message.namespace()))?, &mut out)
                }
                Part::Key => escape(required("key", message.key.as_deref())?, &mut out),
                Part::KeyJson => {
                    escape(&json_string(required("key", message.key.as_deref())?), &mut out)
                }
                Part::Type => escape(required("type", message.kind.as_deref())?, &mut out),
                Part::Header(name) => {
                    let value = message.headers.get(name).map(String::as_str);
                    escape(required(format_args!("header.{name}"), value)?, &mut out);
                }
            }
        }
        Ok(out)
    }

    /// Whether two messages of one channel can give different results.
    #[cfg(feature = "nats")]
    pub(crate) fn varies_within_channel(&self) -> bool {
        !self.0.iter().all(|part| matches!(part, Part::Text(_) | Part::Channel | Part::Namespace))
    }

    /// Whether the template holds `{key}` or `{key.json}`.
    #[cfg(feature = "kafka")]
    pub(crate) fn uses_key(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Key | Part::KeyJson))
    }

    /// The prefix that all results on `shard` have in common: everything before the first
    /// placeholder that depends on the message.
    pub fn fixed_prefix(&self, shard: u16) -> String {
        let fixed = self.0.iter().map_while(|part| match part {
            Part::Text(text) => Some(text.clone()),
            Part::Shard => Some(shard.to_string()),
            _ => None,
        });
        fixed.collect()
    }

    /// The template with `filler` in place of every placeholder. Used to validate its literal text.
    #[cfg(any(feature = "kafka", feature = "nats"))]
    pub(crate) fn with_placeholders_as(&self, filler: &str) -> String {
        let parts = self.0.iter().map(|part| match part {
            Part::Text(text) => text,
            _ => filler,
        });
        parts.collect()
    }
}

/// Quotes `text` exactly as Kafka Connect's JSON converter does. A record key's bytes choose its
/// partition, and `serde_json` would escape some characters differently.
fn json_string(text: &str) -> String {
    let mut out = String::from('"');
    for c in text.chars() {
        match ["\"\"", "\\\\", "\x08b", "\x0cf", "\nn", "\rr", "\tt"]
            .iter()
            .find_map(|pair| pair.strip_prefix(c))
        {
            Some(letter) => out.extend(["\\", letter]),
            None if c < ' ' || c.len_utf16() > 1 => {
                c.encode_utf16(&mut [0; 2]).iter().for_each(|unit| _ = write!(out, "\\u{unit:04X}"))
            }
            None => out.push(c),
        }
    }
    out + "\""
}

fn required(name: impl std::fmt::Display, value: Option<&str>) -> Result<&str, Rejection> {
    value.filter(|value| !value.is_empty()).ok_or_else(|| {
        Rejection::permanent(format!("the template needs {{{name}}}, which the message lacks"))
    })
}

impl FromStr for Template {
    type Err = TemplateError;

    fn from_str(mut rest: &str) -> Result<Self, TemplateError> {
        if rest.is_empty() {
            return Err(TemplateError::Empty);
        }
        let mut parts = Vec::new();
        while !rest.is_empty() {
            let (part, length) = next_part(rest)?;
            parts.push(part);
            rest = &rest[length..];
        }
        Ok(Self(parts))
    }
}

/// The part at the start of `text`, and how many bytes it takes.
fn next_part(text: &str) -> Result<(Part, usize), TemplateError> {
    if text.starts_with("{{") || text.starts_with("}}") {
        return Ok((Part::Text(text[..1].into()), 2));
    }
    let Some(inner) = text.strip_prefix('{') else {
        return match text.find(['{', '}']).unwrap_or(text.len()) {
            0 => Err(TemplateError::UnmatchedBrace),
            length => Ok((Part::Text(text[..length].into()), length)),
        };
    };
    let (name, _) = inner.split_once('}').ok_or(TemplateError::UnmatchedBrace)?;
    let part = match name {
        "channel" => Part::Channel,
        "namespace" => Part::Namespace,
        "id" => Part::Id,
        "key" => Part::Key,
        "key.json" => Part::KeyJson,
        "type" => Part::Type,
        "shard" => Part::Shard,
        _ => match name.strip_prefix("header.") {
            Some(header) if !header.is_empty() => Part::Header(header.into()),
            _ => return Err(TemplateError::UnknownPlaceholder(name.into())),
        },
    };
    Ok((part, name.len() + 2))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn render(template: &str) -> Result<String, Rejection> {
        let message = Message {
            channel: "orders:{key}".into(),
            key: Some("42".into()),
            headers: [("tenant".into(), "eu".into())].into(),
            shard: 3,
            ..Message::default()
        };
        template.parse::<Template>().unwrap().render(&message)
    }

    #[test]
    fn values_are_filled_in_once() {
        let rendered = render("{{s{shard}}}.{namespace}.{header.tenant}.{key}.{channel}");
        assert_eq!(rendered.unwrap(), "{s3}.orders.eu.42.orders:{key}");
    }

    #[test]
    fn a_missing_value_rejects_the_message() {
        assert!(render("{type}").unwrap_err().reason.contains("{type}"));
        assert!(render("{header.x}").unwrap_err().reason.contains("{header.x}"));
    }

    #[test]
    fn mistakes_are_named() {
        let error = |text: &str| text.parse::<Template>().unwrap_err();
        assert_eq!(error("{chanel}"), TemplateError::UnknownPlaceholder("chanel".into()));
        assert_eq!(error("a{channel"), TemplateError::UnmatchedBrace);
        assert_eq!(error("a}"), TemplateError::UnmatchedBrace);
        assert_eq!(error(""), TemplateError::Empty);
    }

    proptest! {
        #[test]
        fn any_text_with_doubled_braces_is_literal(text in "[{}aé.]{1,12}") {
            let template = text.replace('{', "{{").replace('}', "}}");
            prop_assert_eq!(render(&template).unwrap(), text);
        }
    }
}
