//! A column's default, as Debezium puts it into the schema. A key's bytes can depend on it.

use super::catalog::Column;
use super::column::{ColumnType, Scalar};
use super::schema::Datum;
use super::time::Temporal;

const CLOCKS: [&str; 5] =
    ["CURRENT_TIMESTAMP", "CURRENT_TIME", "CURRENT_DATE", "LOCALTIME", "LOCALTIMESTAMP"];

/// Debezium evaluates nothing. It takes the first quoted text in the expression, and a fixed value for
/// any call of a function.
pub(super) fn of(column: &Column, kind: ColumnType) -> Option<Datum<'static>> {
    let expression = column.default.as_deref().filter(|_| !column.is_array && !column.is_domain)?;
    let for_calls = match (kind.scalar, &*column.base) {
        _ if column.labels.is_some() => None,
        (_, "text" | "varchar" | "bpchar" | "xml") => Some(""),
        (_, "bool" | "int2" | "int4" | "int8" | "float4" | "float8" | "bit" | "varbit") => {
            Some("0")
        }
        (Scalar::Decimal(decimal), _) => Some(if decimal.scale == Some(0) { "0" } else { "0.0" }),
        (Scalar::Json, _) => Some("{}"),
        (_, "uuid") => Some("00000000-0000-0000-0000-000000000000"),
        (Scalar::Temporal(Temporal::ZonedTime), _) => return None,
        (Scalar::Temporal(temporal), _) => Some(temporal.zero()),
        _ => return None,
    };
    let text = match expression.split('\'').nth(1) {
        _ if is_call(expression) => for_calls?,
        Some(quoted) => quoted,
        None if expression.starts_with("NULL::") => return None,
        None => expression,
    };
    kind.scalar
        .convert(text.into())
        .filter(|datum| !matches!(datum, Datum::List(_)))
        .map(Datum::into_owned)
}

fn is_call(expression: &str) -> bool {
    let is_name = |name: &str| {
        !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.".contains(c))
    };
    let inner = expression.strip_prefix('(').unwrap_or(expression);
    CLOCKS.contains(&expression) || inner.split_once('(').is_some_and(|(name, _)| is_name(name))
}
