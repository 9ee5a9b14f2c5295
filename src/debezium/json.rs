//! What Connect's `JsonConverter` writes. The bytes must be the same, since those of a key choose its partition.

use std::fmt::{Debug, LowerExp};

use base64::prelude::{BASE64_STANDARD, Engine};
use pgcourier_sinks::internal::write_connect_string;

use super::decimal;
use super::schema::{Datum, Kind, Schema, object, parameters_json, quoted};

pub(super) fn write(schema: &Schema, datum: &Datum<'_>, out: &mut Vec<u8>) {
    match (datum, &schema.kind) {
        (Datum::Null, _) => out.extend_from_slice(b"null"),
        (Datum::Boolean(value), _) => {
            out.extend_from_slice(if *value { b"true" } else { b"false" })
        }
        (Datum::Integer(value), _) => {
            out.extend_from_slice(itoa::Buffer::new().format(*value).as_bytes())
        }
        (Datum::Float(value), _) => write_float(*value, out),
        (Datum::Double(value), _) => write_float(*value, out),
        (Datum::Text(text), _) => write_connect_string(text, out),
        (Datum::Bytes(bytes), _) => write_connect_string(&BASE64_STANDARD.encode(bytes), out),
        (Datum::Decimal(text), _) => write(schema, &Datum::Bytes(decimal::unscaled(text)), out),
        (Datum::List(values), Kind::Struct(fields)) => {
            out.push(b'{');
            for (at, (field, value)) in fields.iter().zip(values).enumerate() {
                out.extend((at > 0).then_some(b','));
                out.extend_from_slice(&field.label);
                write(&field.schema, value, out);
            }
            out.push(b'}');
        }
        (Datum::List(values), kind) => {
            out.push(b'[');
            for (at, value) in values.iter().enumerate() {
                out.extend((at > 0).then_some(b','));
                write(if let Kind::Array(element) = kind { element } else { schema }, value, out);
            }
            out.push(b']');
        }
    }
}

fn write_float<F: Into<f64> + Copy + Debug + LowerExp>(value: F, out: &mut Vec<u8>) {
    match value.into().is_finite() {
        true => out.extend(java_float(value).bytes()),
        false => write_connect_string(&java_float(value), out),
    }
}

/// As Java's `toString` gives it: `1.0`, `1.5E-7` or `-Infinity`.
pub(super) fn java_float<F: Into<f64> + Copy + Debug + LowerExp>(value: F) -> String {
    let size = value.into().abs();
    if size == 0.0 || (1e-3..1e7).contains(&size) {
        return format!("{value:?}");
    }
    let text = format!("{value:e}");
    match text.split_once('e') {
        Some((digits, exponent)) if digits.contains('.') => format!("{digits}E{exponent}"),
        Some((digits, exponent)) => format!("{digits}.0E{exponent}"),
        None => text.replace("inf", "Infinity"),
    }
}

/// The `schema` that goes beside a `payload`. `field` is its name in the struct that has it.
pub(super) fn describe(schema: &Schema, field: Option<&str>) -> String {
    let (kind, items, fields) = match &schema.kind {
        Kind::Boolean => ("boolean", None, None),
        Kind::Int16 => ("int16", None, None),
        Kind::Int32 => ("int32", None, None),
        Kind::Int64 => ("int64", None, None),
        Kind::Float => ("float", None, None),
        Kind::Double => ("double", None, None),
        Kind::String => ("string", None, None),
        Kind::Bytes => ("bytes", None, None),
        Kind::Array(element) => ("array", Some(describe(element, None)), None),
        Kind::Struct(fields) => {
            let fields = fields.iter().map(|field| describe(&field.schema, Some(&field.name)));
            ("struct", None, Some(format!("[{}]", Vec::from_iter(fields).join(","))))
        }
    };
    object([
        ("type", Some(quoted(kind))),
        ("items", items),
        ("fields", fields),
        ("optional", Some(schema.is_optional.to_string())),
        ("name", schema.name.as_deref().map(quoted)),
        ("version", schema.version.map(|version| version.to_string())),
        ("doc", schema.doc.map(quoted)),
        ("parameters", parameters_json(schema)),
        ("default", schema.default.as_ref().map(|default| to_string(schema, default))),
        ("field", field.map(quoted)),
    ])
}

pub(super) fn to_string(schema: &Schema, datum: &Datum<'_>) -> String {
    let mut out = Vec::new();
    write(schema, datum, &mut out);
    String::from_utf8_lossy(&out).into()
}

#[cfg(test)]
mod tests {
    use super::java_float;

    #[test]
    fn floats_are_written_as_java_writes_them() {
        let values =
            [0.0, 1.0, 0.001, 0.0001, 9_999_999.5, 1e7, -1.5e300, f64::NAN, f64::NEG_INFINITY];
        assert_eq!(
            values.map(java_float).join(" "),
            "0.0 1.0 0.001 1.0E-4 9999999.5 1.0E7 -1.5E300 NaN -Infinity"
        );
        assert_eq!(java_float(1.1e-7f32), "1.1E-7");
    }
}
