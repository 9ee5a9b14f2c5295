//! A value as text, in the two ways that Kafka Connect has beside JSON.

use base64::prelude::{BASE64_STANDARD, Engine};

use super::json::{self, java_float};
use super::schema::{Datum, Kind, Schema};

/// What `StringConverter` writes, such as `Struct{id=42}`.
pub(super) fn string(schema: &Schema, datum: &Datum<'_>) -> String {
    match (datum, &schema.kind) {
        (Datum::Text(text), _) => text.to_string(),
        (Datum::List(values), Kind::Struct(fields)) => {
            let present = fields.iter().zip(values).filter(|(_, value)| **value != Datum::Null);
            let pairs = present
                .map(|(field, value)| format!("{}={}", field.name, string(&field.schema, value)));
            format!("Struct{{{}}}", Vec::from_iter(pairs).join(","))
        }
        (Datum::List(values), Kind::Array(element)) => {
            format!(
                "[{}]",
                Vec::from_iter(values.iter().map(|value| string(element, value))).join(", ")
            )
        }
        _ => scalar(schema, datum),
    }
}

/// What `SimpleHeaderConverter` writes. It is like JSON, but escapes only quotes and backslashes.
pub(super) fn header(schema: &Schema, datum: &Datum<'_>) -> String {
    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    match (datum, &schema.kind) {
        (Datum::Text(text), _) => quoted(text),
        (Datum::Bytes(_), _) => quoted(&scalar(schema, datum)),
        (Datum::List(values), Kind::Struct(fields)) => {
            let pairs = fields.iter().zip(values);
            let pairs = pairs.map(|(field, value)| {
                format!("{}:{}", quoted(&field.name), header(&field.schema, value))
            });
            format!("{{{}}}", Vec::from_iter(pairs).join(","))
        }
        (Datum::List(values), Kind::Array(element)) => {
            format!(
                "[{}]",
                Vec::from_iter(values.iter().map(|value| header(element, value))).join(",")
            )
        }
        _ => scalar(schema, datum),
    }
}

fn scalar(schema: &Schema, datum: &Datum<'_>) -> String {
    match datum {
        Datum::Decimal(text) => text.to_string(),
        Datum::Bytes(bytes) => BASE64_STANDARD.encode(bytes),
        Datum::Float(value) => java_float(*value),
        Datum::Double(value) => java_float(*value),
        _ => json::to_string(schema, datum),
    }
}
