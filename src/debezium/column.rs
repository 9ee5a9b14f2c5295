//! Each PostgreSQL type's schema in Debezium, and how its values are converted.

use std::borrow::Cow;

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::value::RawValue;

use super::catalog::Column;
use super::decimal::{Decimal, plain_money};
use super::default_value;
use super::options::{BinaryMode, Options};
use super::schema::{Datum, Kind, Schema};
use super::time::Temporal;
use crate::capture::array_as_json;

/// A value that is not null, as a change has it.
#[derive(Clone, Copy)]
pub(super) enum Stored<'a> {
    /// As `to_jsonb` gives it.
    Json(&'a str),
    /// As PostgreSQL prints it.
    Text(&'a str),
}

/// How a value is converted, or each element if the column is an array.
#[derive(Clone, Copy)]
pub(super) enum Scalar {
    Boolean,
    Integer,
    Float,
    Double,
    String,
    Json,
    Hstore,
    Decimal(Decimal),
    Money(Decimal),
    Temporal(Temporal),
    Bit,
    Bits,
    Bytea(BinaryMode),
    Point,
    Geometry,
    /// A type that Debezium does not know, sent as the bytes of its text.
    Unknown(BinaryMode),
}

#[derive(Clone, Copy)]
pub(super) struct ColumnType {
    pub(super) scalar: Scalar,
    pub(super) is_array: bool,
}

/// The types that are plain strings.
const STRINGS: &str = "text varchar bpchar char name citext inet cidr macaddr macaddr8 int4range int8range \
    numrange tsrange tstzrange daterange isbn";
/// The types that Debezium knows, but not as an array's elements.
const NEVER_IN_ARRAYS: &str = "money name interval bit varbit xml point";

impl ColumnType {
    /// A column's type and its schema. `None` if Debezium leaves such a column out.
    pub(super) fn of(column: &Column, options: &Options) -> Option<(Self, Schema)> {
        let is_known = !column.is_array
            || !(column.has_domain_elements || is_among(NEVER_IN_ARRAYS, &column.base));
        let unknown = || {
            options
                .includes_unknown_types
                .then(|| (Scalar::Unknown(options.binary), binary_schema(options.binary)))
        };
        let (scalar, mut schema) = known(column, options).filter(|_| is_known).or_else(unknown)?;
        if column.is_array {
            schema.is_optional = column.labels.is_none() && column.base != "tsvector";
            schema = Schema::of(Kind::Array(schema.into()));
        }
        let kind = Self { scalar, is_array: column.is_array };
        schema.is_optional |= column.nullable;
        Some((kind, Schema { default: default_value::of(column, kind), ..schema }))
    }

    /// `None` if the schema cannot hold the value. An array's element that it cannot hold becomes null, and
    /// sets `is_lossy`.
    pub(super) fn convert<'a>(self, stored: Stored<'a>, is_lossy: &mut bool) -> Option<Datum<'a>> {
        match stored {
            Stored::Json(json) if self.is_array => {
                self.elements(json, self.scalar.takes_json(), is_lossy)
            }
            Stored::Text(text) if self.is_array => {
                let is_geometry = matches!(self.scalar, Scalar::Geometry);
                let json = array_as_json(&if is_geometry {
                    text.replace(':', ",").into()
                } else {
                    Cow::from(text)
                })?;
                self.elements(&json, false, is_lossy).map(Datum::into_owned)
            }
            Stored::Json(json) if !self.scalar.takes_json() => self.scalar.convert(text_of(json)?),
            Stored::Json(text) | Stored::Text(text) => self.scalar.convert(text.into()),
        }
    }

    fn elements<'a>(self, json: &'a str, as_json: bool, is_lossy: &mut bool) -> Option<Datum<'a>> {
        let elements: Vec<&RawValue> = serde_json::from_str(json).ok()?;
        let convert = |element: &'a RawValue| {
            let converted = match element.get() {
                "null" => Some(Datum::Null),
                json if as_json => self.scalar.convert(json.into()),
                // A Connect array has one dimension.
                json if json.starts_with('[') => None,
                json => text_of(json).and_then(|text| self.scalar.convert(text)),
            };
            *is_lossy |= converted.is_none();
            converted.unwrap_or(Datum::Null)
        };
        Some(Datum::List(elements.into_iter().map(convert).collect()))
    }

    /// What Debezium sends for a `NOT NULL` column that an old row does not have.
    pub(super) fn zero(self) -> Datum<'static> {
        let text = match self.scalar {
            _ if self.is_array => return Datum::List(Vec::new()),
            Scalar::Temporal(Temporal::ZonedTimestamp(_)) => {
                return Datum::Text("1970-01-01T00:00:00Z".into());
            }
            Scalar::Temporal(temporal) => temporal.zero(),
            Scalar::String | Scalar::Json | Scalar::Bits | Scalar::Unknown(_) => "",
            Scalar::Hstore => "{}",
            Scalar::Bytea(_) => "\\x",
            Scalar::Point => "(0,0)",
            // An empty collection.
            Scalar::Geometry => "010700000000000000",
            _ => "0",
        };
        self.scalar.convert(text.into()).unwrap_or(Datum::Null)
    }

    /// What stands for a value that a change does not have, if Debezium has something for this type.
    pub(super) fn placeholder(self, schema: &Schema, text: &str) -> Option<Datum<'static>> {
        let element = if let Kind::Array(element) = &schema.kind { element } else { schema };
        let scalar = match (self.scalar, &element.kind) {
            (Scalar::Hstore, _) => Datum::Text(serde_json::json!({text: text}).to_string().into()),
            (Scalar::String | Scalar::Json | Scalar::Bytea(_), Kind::String) => {
                Datum::Text(text.to_owned().into())
            }
            (Scalar::Bytea(_), _) => Datum::Bytes(text.into()),
            (Scalar::Integer, Kind::Int32 | Kind::Int64) if self.is_array => {
                return Some(Datum::List(
                    text.bytes().map(|byte| Datum::Integer(byte.into())).collect(),
                ));
            }
            _ => return None,
        };
        Some(if self.is_array { Datum::List(vec![scalar]) } else { scalar })
    }
}

fn is_among(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
}

fn known(column: &Column, options: &Options) -> Option<(Scalar, Schema)> {
    let named = |kind, name| Schema::named(kind, format!("io.debezium.data.{name}"));
    let temporal = |temporal: Temporal| (Scalar::Temporal(temporal), temporal.schema());
    let geometry = |name, doc, fields: Vec<_>| {
        let fields = [fields, vec![Schema::of(Kind::Int32).optional().field("srid")]].concat();
        Schema { doc: Some(doc), ..named(Kind::Struct(fields), name) }
    };
    let wkb = Schema::of(Kind::Bytes);
    if let Some(labels) = &column.labels {
        return Some((
            Scalar::String,
            named(Kind::String, "Enum").with("allowed", labels.join(",")),
        ));
    }
    Some(match &*column.base {
        "bool" => (Scalar::Boolean, Schema::of(Kind::Boolean)),
        "int2" => (Scalar::Integer, Schema::of(Kind::Int16)),
        "int4" => (Scalar::Integer, Schema::of(Kind::Int32)),
        "int8" | "oid" => (Scalar::Integer, Schema::of(Kind::Int64)),
        "float4" => (Scalar::Float, Schema::of(Kind::Float)),
        "float8" => (Scalar::Double, Schema::of(Kind::Double)),
        "numeric" => {
            let decimal = Decimal::numeric(options.decimal, column.modifier);
            (Scalar::Decimal(decimal), decimal.schema())
        }
        "money" => {
            let decimal = Decimal { mode: options.decimal, precision: None, scale: Some(2) };
            (Scalar::Money(decimal), decimal.schema())
        }
        "bit" | "varbit" => match column.modifier.unwrap_or(i32::MAX) {
            1 => (Scalar::Bit, Schema::of(Kind::Boolean)),
            length => (Scalar::Bits, named(Kind::Bytes, "Bits").with("length", length)),
        },
        "bytea" => (Scalar::Bytea(options.binary), binary_schema(options.binary)),
        "json" | "jsonb" => (Scalar::Json, named(Kind::String, "Json")),
        "hstore" => (Scalar::Hstore, named(Kind::String, "Json")),
        "uuid" => (Scalar::String, named(Kind::String, "Uuid")),
        "xml" => (Scalar::String, named(Kind::String, "Xml")),
        "ltree" => (Scalar::String, named(Kind::String, "Ltree")),
        "tsvector" => (Scalar::String, named(Kind::String, "Tsvector")),
        "interval" => temporal(Temporal::Interval { as_string: options.has_string_intervals }),
        "point" => {
            let [x, y] = ["x", "y"].map(|name| Schema::of(Kind::Double).field(name));
            (
                Scalar::Point,
                geometry(
                    "geometry.Point",
                    "Geometry (POINT)",
                    vec![x, y, wkb.optional().field("wkb")],
                ),
            )
        }
        "geometry" => (
            Scalar::Geometry,
            geometry("geometry.Geometry", "Geometry", vec![wkb.field("wkb")]).optional(),
        ),
        "geography" => (
            Scalar::Geometry,
            geometry("geometry.Geography", "Geography", vec![wkb.field("wkb")]).optional(),
        ),
        base if is_among(STRINGS, base) => (Scalar::String, Schema::of(Kind::String)),
        base => temporal(Temporal::of(base, column.modifier, options.time)?),
    })
}

fn binary_schema(mode: BinaryMode) -> Schema {
    Schema::of(if mode == BinaryMode::Bytes { Kind::Bytes } else { Kind::String })
}

/// A JSON string's content, or else the JSON itself.
pub(super) fn text_of(json: &str) -> Option<Cow<'_, str>> {
    Some(match json.strip_prefix('"') {
        Some(_) if json.contains('\\') => Cow::Owned(serde_json::from_str(json).ok()?),
        Some(content) => content.strip_suffix('"')?.into(),
        None => json.into(),
    })
}

impl Scalar {
    /// Whether a value's JSON is its text, even if that is a JSON string.
    fn takes_json(self) -> bool {
        matches!(self, Self::Json)
    }

    pub(super) fn convert(self, text: Cow<'_, str>) -> Option<Datum<'_>> {
        Some(match self {
            Self::Boolean => Datum::Boolean(matches!(&*text, "true" | "t")),
            Self::Integer => Datum::Integer(text.parse().ok()?),
            Self::Float => Datum::Float(text.parse().ok()?),
            Self::Double => Datum::Double(text.parse().ok()?),
            Self::String | Self::Json => Datum::Text(text),
            Self::Hstore => Datum::Text(
                serde_json::from_str::<serde_json::Value>(&text).ok()?.to_string().into(),
            ),
            Self::Decimal(decimal) => decimal.convert(text)?,
            Self::Money(decimal) => decimal.convert(plain_money(&text).into())?,
            Self::Temporal(temporal) => temporal.convert(&text)?,
            Self::Bit => Datum::Boolean(text == "1"),
            Self::Bits => {
                // The last bit is the lowest, the lowest byte is first, and leading zeros are dropped.
                let bytes = text.trim_start_matches('0').as_bytes().rchunks(8);
                Datum::Bytes(
                    bytes
                        .map(|bits| bits.iter().fold(0, |byte, bit| byte << 1 | bit & 1))
                        .collect(),
                )
            }
            Self::Bytea(mode) => binary(mode, hex::decode(text.strip_prefix("\\x")?).ok()?),
            Self::Unknown(mode) => binary(mode, text.into_owned().into()),
            Self::Point => {
                let (x, y) = text.trim_matches(['(', ')']).split_once(',')?;
                let (x, y): (f64, f64) = (x.parse().ok()?, y.parse().ok()?);
                let wkb = [&[1, 1, 0, 0, 0][..], &x.to_le_bytes(), &y.to_le_bytes()].concat();
                Datum::List(vec![
                    Datum::Double(x),
                    Datum::Double(y),
                    Datum::Bytes(wkb),
                    Datum::Null,
                ])
            }
            Self::Geometry => {
                // Little-endian EWKB: one byte, a type with a flag for the SRID, and then the SRID.
                let wkb = hex::decode(&*text).ok()?;
                let srid = match wkb[..] {
                    [1, _, _, _, flags, a, b, c, d, ..] if flags & 0x20 != 0 => {
                        Datum::Integer(i32::from_le_bytes([a, b, c, d]).into())
                    }
                    _ => Datum::Null,
                };
                Datum::List(vec![Datum::Bytes(wkb), srid])
            }
        })
    }
}

fn binary(mode: BinaryMode, bytes: Vec<u8>) -> Datum<'static> {
    Datum::Text(Cow::Owned(match mode {
        BinaryMode::Bytes => return Datum::Bytes(bytes),
        BinaryMode::Base64 => BASE64_STANDARD.encode(bytes),
        BinaryMode::Base64UrlSafe => BASE64_URL_SAFE.encode(bytes),
        BinaryMode::Hex => hex::encode(bytes),
    }))
}
