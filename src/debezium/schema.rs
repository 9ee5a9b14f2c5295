//! Kafka Connect's data model: schemas, and the values that they describe.

use std::borrow::Cow;

use pgcourier_sinks::internal::write_connect_string;

/// Connect's own logical types, which converters treat specially.
pub(super) const DECIMAL: &str = "org.apache.kafka.connect.data.Decimal";
pub(super) const DATE: &str = "org.apache.kafka.connect.data.Date";
pub(super) const TIME: &str = "org.apache.kafka.connect.data.Time";
pub(super) const TIMESTAMP: &str = "org.apache.kafka.connect.data.Timestamp";

#[derive(Clone)]
pub(super) struct Schema {
    pub(super) kind: Kind,
    pub(super) is_optional: bool,
    pub(super) name: Option<String>,
    pub(super) version: Option<u32>,
    pub(super) doc: Option<&'static str>,
    pub(super) parameters: Vec<(&'static str, String)>,
    pub(super) default: Option<Datum<'static>>,
}

#[derive(Clone)]
pub(super) enum Kind {
    Boolean,
    Int16,
    Int32,
    Int64,
    Float,
    Double,
    String,
    Bytes,
    Array(Box<Schema>),
    Struct(Vec<Field>),
}

#[derive(Clone)]
pub(super) struct Field {
    pub(super) name: String,
    /// The name as JSON, followed by a colon.
    pub(super) label: Vec<u8>,
    pub(super) schema: Schema,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Datum<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Float(f32),
    Double(f64),
    Text(Cow<'a, str>),
    Bytes(Vec<u8>),
    /// Plain digits, with as many after the point as the schema's scale.
    Decimal(Cow<'a, str>),
    /// An array's elements, or a struct's fields in their order.
    List(Vec<Datum<'a>>),
}

impl Schema {
    pub(super) fn of(kind: Kind) -> Self {
        Self {
            kind,
            is_optional: false,
            name: None,
            version: None,
            doc: None,
            parameters: Vec::new(),
            default: None,
        }
    }

    /// Version 1 of a logical type.
    pub(super) fn named(kind: Kind, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), version: Some(1), ..Self::of(kind) }
    }

    pub(super) fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    pub(super) fn with(mut self, parameter: &'static str, value: impl ToString) -> Self {
        self.parameters.push((parameter, value.to_string()));
        self
    }

    pub(super) fn parameter(&self, name: &str) -> Option<&str> {
        self.parameters.iter().find(|(found, _)| *found == name).map(|(_, value)| value.as_str())
    }

    pub(super) fn field(self, name: impl Into<String>) -> Field {
        let (name, mut label) = (name.into(), Vec::new());
        write_connect_string(&name, &mut label);
        label.push(b':');
        Field { name, label, schema: self }
    }
}

impl Datum<'_> {
    pub(super) fn into_owned(self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Boolean(value) => Datum::Boolean(value),
            Self::Integer(value) => Datum::Integer(value),
            Self::Float(value) => Datum::Float(value),
            Self::Double(value) => Datum::Double(value),
            Self::Text(text) => Datum::Text(text.into_owned().into()),
            Self::Bytes(bytes) => Datum::Bytes(bytes),
            Self::Decimal(text) => Datum::Decimal(text.into_owned().into()),
            Self::List(items) => Datum::List(items.into_iter().map(Self::into_owned).collect()),
        }
    }
}

/// `name` with `_` in place of each character that Avro does not allow, and before a leading digit.
pub(super) fn avro_name(name: &str) -> String {
    let prefix = name.starts_with(|c: char| c.is_ascii_digit()).then_some('_');
    prefix.into_iter().chain(with_underscores(name, "")).collect()
}

/// The same for each part of a name with dots.
pub(super) fn avro_full_name(name: &str) -> String {
    Vec::from_iter(name.split('.').map(avro_name)).join(".")
}

/// `name` as Debezium makes it into a Kafka topic.
pub(super) fn topic_name(name: &str) -> String {
    with_underscores(name, ".-").take(249).collect()
}

/// Java counts in UTF-16, so an emoji becomes two underscores.
fn with_underscores(name: &str, allowed: &str) -> impl Iterator<Item = char> {
    name.encode_utf16().map(move |unit| {
        let kept = |c: &char| c.is_ascii_alphanumeric() || allowed.contains(*c);
        char::from_u32(unit.into()).filter(kept).unwrap_or('_')
    })
}

/// A JSON object with these fields in this order, each already JSON. Those that are `None` are left out.
pub(super) fn object<'a>(fields: impl IntoIterator<Item = (&'a str, Option<String>)>) -> String {
    let present =
        fields.into_iter().filter_map(|(name, json)| Some(format!("{}:{}", quoted(name), json?)));
    format!("{{{}}}", Vec::from_iter(present).join(","))
}

pub(super) fn quoted(text: &str) -> String {
    let mut out = Vec::new();
    write_connect_string(text, &mut out);
    String::from_utf8_lossy(&out).into()
}

/// A schema's parameters as a JSON object, if it has any.
pub(super) fn parameters_json(schema: &Schema) -> Option<String> {
    let pairs = schema.parameters.iter().map(|(name, value)| (*name, Some(quoted(value))));
    (!schema.parameters.is_empty()).then(|| object(pairs))
}
