//! Turning a record's key or value into bytes.

use std::sync::Arc;

use bytes::Bytes;
use pgcourier_sinks::Rejection;

use super::avro::Avro;
use super::encoder::Unsent;
use super::registry::{Ids, Registry};
use super::schema::{Datum, Schema};
use super::{json, text};
use crate::config::Converter;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Role {
    Key,
    Value,
}

impl Role {
    pub(super) fn name(self) -> &'static str {
        if self == Self::Key { "key" } else { "value" }
    }
}

/// The sink's converters.
pub(super) struct Converters {
    pub(super) key: Converter,
    pub(super) value: Converter,
    pub(super) registry: Option<Arc<Registry>>,
}

/// A converter that has been prepared for one schema.
pub(super) struct Serializer {
    pub(super) schema: Schema,
    role: Role,
    way: Way,
}

enum Way {
    Json,
    /// With all that comes before the payload.
    JsonSchemas(String),
    Avro(Box<Avro>, Arc<Registry>, Ids),
    String,
}

impl Converters {
    pub(super) fn serializer(&self, role: Role, schema: Schema) -> Result<Serializer, Rejection> {
        let way = match (if role == Role::Key { self.key } else { self.value }, &self.registry) {
            (Converter::Json, _) => Way::Json,
            (Converter::JsonSchemas, _) => Way::JsonSchemas(format!(
                r#"{{"schema":{},"payload":"#,
                json::describe(&schema, None)
            )),
            (Converter::Avro, Some(registry)) => {
                let avro = Avro::new(&schema).map_err(Rejection::permanent)?;
                Way::Avro(avro.into(), registry.clone(), Ids::default())
            }
            (Converter::Avro, None) => {
                return Err(Rejection::permanent("Avro needs a schema_registry"));
            }
            (Converter::String, _) => Way::String,
        };
        Ok(Serializer { schema, role, way })
    }
}

impl Serializer {
    pub(super) fn content_type(&self) -> &'static str {
        match self.way {
            Way::Json | Way::JsonSchemas(_) => "application/json",
            Way::Avro(..) => "application/avro",
            Way::String => "text/plain; charset=utf-8",
        }
    }

    /// `size` is about how many bytes the datum takes as JSON.
    pub(super) async fn serialize(
        &self,
        topic: &Arc<str>,
        datum: &Datum<'_>,
        size: usize,
    ) -> Result<Bytes, Unsent> {
        let start = if let Way::JsonSchemas(start) = &self.way { start.as_bytes() } else { &[] };
        let mut out = Vec::with_capacity(start.len() + size);
        out.extend_from_slice(start);
        match (&self.way, datum) {
            (Way::Json, _) => json::write(&self.schema, datum, &mut out),
            (Way::JsonSchemas(_), _) => {
                json::write(&self.schema, datum, &mut out);
                out.push(b'}');
            }
            (Way::Avro(avro, registry, ids), _) => {
                let id = Box::pin(registry.id(ids, topic, self.role, &avro.text)).await?;
                avro.write(id, &self.schema, datum, &mut out).map_err(Rejection::permanent)?;
            }
            // As `ByteArrayConverter` would.
            (Way::String, Datum::Bytes(bytes)) => out.extend_from_slice(bytes),
            (Way::String, _) => out.extend(text::string(&self.schema, datum).bytes()),
        }
        Ok(out.into())
    }
}
