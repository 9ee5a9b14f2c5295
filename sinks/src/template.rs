//! Templates that build a message's topic or record key.

use std::cell::OnceCell;
use std::fmt::Write;
use std::str::FromStr;

use crate::captured::SourceTable;
use crate::connect_json::write_connect_string;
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
    Schema,
    Table,
    /// The topic that the message's format has chosen.
    RecordTopic,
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
    pub const PLACEHOLDERS: &[&str] = &[
        "channel",
        "namespace",
        "id",
        "key",
        "key.json",
        "type",
        "shard",
        "header.NAME",
        "schema",
        "table",
    ];

    /// `{channel}`.
    pub fn channel() -> Self {
        Self(vec![Part::Channel])
    }

    /// `{namespace}`.
    pub fn namespace() -> Self {
        Self(vec![Part::Namespace])
    }

    /// The topic that Debezium's format has chosen for a message.
    #[doc(hidden)]
    pub fn record_topic() -> Self {
        Self(vec![Part::RecordTopic])
    }

    /// Fills in the placeholders. A message that lacks one of the values is rejected, except that a
    /// captured change without a key, such as a TRUNCATE, has its channel for `{key}`.
    pub fn render(&self, message: &Message) -> Result<String, Rejection> {
        self.render_with(message, |value, out| out.push_str(value))
    }

    /// Like [`render`](Self::render), for a Kafka record's key. That can be null or empty, if an outbox's
    /// `aggregateid` is.
    #[doc(hidden)]
    pub fn render_record_key(&self, message: &Message) -> Result<Option<String>, Rejection> {
        let key = match &message.notes {
            Some(notes) if notes.null_key && self.uses_key() => return Ok(None),
            Some(notes) if notes.empty_key => Some(""),
            _ => None,
        };
        self.fill(message, key, |value, out| out.push_str(value)).map(Some)
    }

    /// Like [`render`](Self::render), but each value that comes from the publisher is appended by
    /// `escape`.
    pub fn render_with(
        &self,
        message: &Message,
        escape: impl Fn(&str, &mut String),
    ) -> Result<String, Rejection> {
        self.fill(message, None, escape)
    }

    /// A `key` that is given takes the place of the message's.
    fn fill(
        &self,
        message: &Message,
        key: Option<&str>,
        escape: impl Fn(&str, &mut String),
    ) -> Result<String, Rejection> {
        let parsed = OnceCell::new();
        let source = || parsed.get_or_init(|| SourceTable::of(message)).as_ref();
        let own_key = || message.key.as_deref().or_else(|| source().map(|_| &*message.channel));
        let key = || key.map_or_else(|| required("key", own_key()), Ok);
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
                Part::Key => escape(key()?, &mut out),
                Part::KeyJson => {
                    let mut quoted = Vec::new();
                    write_connect_string(key()?, &mut quoted);
                    escape(&String::from_utf8_lossy(&quoted), &mut out)
                }
                Part::Type => escape(required("type", message.kind.as_deref())?, &mut out),
                Part::Header(name) => {
                    let value = message.headers.get(name).map(String::as_str);
                    escape(required(format_args!("header.{name}"), value)?, &mut out);
                }
                Part::Schema => {
                    escape(required("schema", source().map(|it| &*it.schema))?, &mut out)
                }
                Part::Table => escape(required("table", source().map(|it| &*it.table))?, &mut out),
                Part::RecordTopic => {
                    escape(required("topic", message.record().map(|it| &*it.topic))?, &mut out)
                }
            }
        }
        Ok(out)
    }

    /// Whether a captured change's table and type are all that the result depends on.
    #[doc(hidden)]
    pub fn depends_only_on_table(&self) -> bool {
        use Part::{Namespace, Schema, Table, Text, Type};
        self.0.iter().all(|part| matches!(part, Text(_) | Namespace | Schema | Table | Type))
    }

    /// Whether it takes a key, a type or a table that `message` does not have.
    #[doc(hidden)]
    pub fn needs_more_than(&self, message: &Message) -> bool {
        self.0.iter().any(|part| match part {
            Part::Key | Part::KeyJson => message.key.is_none(),
            Part::Type => message.kind.is_none(),
            Part::Schema | Part::Table => SourceTable::of(message).is_none(),
            _ => false,
        })
    }

    /// Whether two messages of one channel can give different results.
    #[cfg(feature = "nats")]
    pub(crate) fn varies_within_channel(&self) -> bool {
        !self.0.iter().all(|part| matches!(part, Part::Text(_) | Part::Channel | Part::Namespace))
    }

    /// Whether the template holds `{key}` or `{key.json}`.
    pub(crate) fn uses_key(&self) -> bool {
        self.0.iter().any(|part| matches!(part, Part::Key | Part::KeyJson))
    }

    /// Whether all changes of a captured row give one result, and other rows of its table give others.
    #[cfg(feature = "kafka")]
    pub(crate) fn identifies_row(&self) -> bool {
        (self.uses_key() || self.0.contains(&Part::Channel))
            && !self.0.iter().any(|part| matches!(part, Part::Id | Part::Type))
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
        "schema" => Part::Schema,
        "table" => Part::Table,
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
