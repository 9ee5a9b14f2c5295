//! What Confluent's `AvroConverter` makes of a schema and of a value.

use std::collections::HashSet;

use apache_avro::types::Value;
use apache_avro::writer::datum::GenericDatumWriter;

use super::schema::{
    self, Datum, Kind, Schema, avro_full_name, avro_name, object, parameters_json, quoted,
};
use super::{decimal, json};

pub(super) struct Avro {
    /// The schema to register.
    pub(super) text: String,
    /// The same without annotations, under which the crate takes plain bytes and numbers for logical types.
    plain: apache_avro::Schema,
}

impl Avro {
    pub(super) fn new(schema: &Schema) -> Result<Self, String> {
        let describe =
            |is_annotated| Description { is_annotated, defined: HashSet::new() }.of(schema);
        let plain = apache_avro::Schema::parse_str(&describe(false));
        Ok(Self {
            text: describe(true),
            plain: plain.map_err(|error| format!("Avro does not allow its schema: {error}"))?,
        })
    }

    /// Appends a zero, the schema's `id` in the registry, and the value.
    pub(super) fn write(
        &self,
        id: u32,
        schema: &Schema,
        datum: &Datum<'_>,
        out: &mut Vec<u8>,
    ) -> Result<(), String> {
        out.push(0);
        out.extend(id.to_be_bytes());
        let writer = GenericDatumWriter::builder(&self.plain).validate(false).build();
        let written = writer.and_then(|writer| writer.write_value_ref(out, &value(schema, datum)));
        // The crate's error would quote the value.
        written.map(drop).map_err(|_| "a value does not fit its Avro schema".into())
    }
}

fn value(schema: &Schema, datum: &Datum<'_>) -> Value {
    let plain = match (datum, &schema.kind) {
        (Datum::Null, _) => Value::Null,
        (Datum::Boolean(value), _) => Value::Boolean(*value),
        (Datum::Integer(value), Kind::Int64) => Value::Long(*value),
        (Datum::Integer(value), _) => Value::Int(*value as i32),
        (Datum::Float(value), _) => Value::Float(*value),
        (Datum::Double(value), _) => Value::Double(*value),
        (Datum::Text(text), _) => Value::String(text.to_string()),
        (Datum::Bytes(bytes), _) => Value::Bytes(bytes.clone()),
        (Datum::Decimal(text), _) => Value::Bytes(decimal::unscaled(text)),
        (Datum::List(values), Kind::Struct(fields)) => {
            let fields = fields.iter().zip(values);
            Value::Record(
                fields
                    .map(|(field, datum)| (avro_name(&field.name), value(&field.schema, datum)))
                    .collect(),
            )
        }
        (Datum::List(values), kind) => {
            let element = if let Kind::Array(element) = kind { element } else { schema };
            Value::Array(values.iter().map(|datum| value(element, datum)).collect())
        }
    };
    if !schema.is_optional {
        return plain;
    }
    // A union starts with the type of its default.
    let is_second = (*datum == Datum::Null) == schema.default.is_some();
    Value::Union(is_second.into(), plain.into())
}

/// Writes a schema with its attributes in Confluent's order. A registry may take another order for
/// another schema, and give it a new id.
struct Description {
    is_annotated: bool,
    /// The records so far. A second use of one gives only its name.
    defined: HashSet<String>,
}

impl Description {
    fn of(&mut self, schema: &Schema) -> String {
        let required = self.of_required(schema);
        match (schema.is_optional, &schema.default) {
            (false, _) => required,
            (true, None) => format!(r#"["null",{required}]"#),
            (true, Some(_)) => format!(r#"[{required},"null"]"#),
        }
    }

    fn of_required(&mut self, schema: &Schema) -> String {
        let mut attributes = Vec::new();
        let kind = match &schema.kind {
            Kind::Boolean => "boolean",
            Kind::Int16 | Kind::Int32 => "int",
            Kind::Int64 => "long",
            Kind::Float => "float",
            Kind::Double => "double",
            Kind::String => "string",
            Kind::Bytes => "bytes",
            Kind::Array(element) => {
                attributes.push(("items", Some(self.of(element))));
                "array"
            }
            Kind::Struct(fields) => {
                let full = avro_full_name(schema.name.as_deref().unwrap_or_default());
                if !self.defined.insert(full.clone()) {
                    return quoted(&full);
                }
                let (namespace, name) = full.rsplit_once('.').unwrap_or_default();
                let fields = Vec::from_iter(fields.iter().map(|field| {
                    let default = default_of(&field.schema)
                        .or(field.schema.is_optional.then(|| "null".into()));
                    object([
                        ("name", Some(quoted(&avro_name(&field.name)))),
                        ("type", Some(self.of(&field.schema))),
                        ("default", default.filter(|_| self.is_annotated)),
                    ])
                }));
                let fields = format!("[{}]", fields.join(","));
                attributes.extend(
                    [("name", quoted(name)), ("namespace", quoted(namespace)), ("fields", fields)]
                        .map(|(name, json)| (name, Some(json))),
                );
                "record"
            }
        };
        if self.is_annotated {
            attributes.extend(annotations(schema));
        }
        match attributes.iter().all(|(_, json)| json.is_none()) {
            true => quoted(kind),
            false => object([("type", Some(quoted(kind)))].into_iter().chain(attributes)),
        }
    }
}

fn annotations(schema: &Schema) -> [(&'static str, Option<String>); 9] {
    let logical = match schema.name.as_deref() {
        Some(schema::DECIMAL) => Some("decimal"),
        Some(schema::DATE) => Some("date"),
        Some(schema::TIME) => Some("time-millis"),
        Some(schema::TIMESTAMP) => Some("timestamp-millis"),
        _ => None,
    };
    let scale = schema.parameter("scale");
    let precision = scale.map(|_| schema.parameter("connect.decimal.precision").unwrap_or("64"));
    [
        ("scale", scale.map(Into::into)),
        ("precision", precision.map(Into::into)),
        ("connect.doc", schema.doc.map(quoted)),
        ("connect.version", schema.version.map(|version| version.to_string())),
        ("connect.parameters", parameters_json(schema)),
        ("connect.default", default_of(schema)),
        ("connect.name", schema.name.as_deref().map(|name| quoted(&avro_full_name(name)))),
        ("connect.type", matches!(schema.kind, Kind::Int16).then(|| quoted("int16"))),
        ("logicalType", logical.map(quoted)),
    ]
}

/// Avro gives bytes as the characters with those numbers.
fn default_of(schema: &Schema) -> Option<String> {
    let characters =
        |bytes: &[u8]| quoted(&String::from_iter(bytes.iter().copied().map(char::from)));
    Some(match schema.default.as_ref()? {
        Datum::Bytes(bytes) => characters(bytes),
        Datum::Decimal(text) => characters(&decimal::unscaled(text)),
        other => json::to_string(schema, other),
    })
}

/// Whether two schemas give the same meaning to the same bytes. Their defaults, versions and docs may differ.
pub(super) fn are_equivalent(one: &str, other: &str) -> bool {
    let [one, other] = [one, other].map(|text| serde_json::from_str(text).ok().map(essence));
    one.is_some() && one == other
}

fn essence(schema: serde_json::Value) -> serde_json::Value {
    const IGNORED: [&str; 5] =
        ["default", "doc", "connect.default", "connect.doc", "connect.version"];
    match schema {
        serde_json::Value::Array(items) => items.into_iter().map(essence).collect(),
        serde_json::Value::Object(mut attributes) => {
            attributes.retain(|name, _| !IGNORED.contains(&name.as_str()));
            match attributes.get("type").filter(|_| attributes.len() == 1) {
                Some(kind) => kind.clone(),
                None => {
                    attributes.into_iter().map(|(name, value)| (name, essence(value))).collect()
                }
            }
        }
        other => other,
    }
}
