//! The envelope around a change's two rows.

use jiff::Timestamp;

use super::change::Change;
use super::schema::{Datum, Kind, Schema};

/// The release of Debezium whose records these are. Consumers may go by it to know what to expect.
const VERSION: &str = "3.6.1.Final";
const SNAPSHOT_STATES: &str =
    "true,first,first_in_data_collection,last_in_data_collection,last,false,incremental";

pub(super) fn schema(name: String, row: Schema) -> Schema {
    let string = |name| Schema::of(Kind::String).field(name);
    let number = |name| Schema::of(Kind::Int64).field(name);
    let optional = |kind, name| Schema::of(kind).optional().field(name);
    let snapshot =
        Schema::named(Kind::String, "io.debezium.data.Enum").with("allowed", SNAPSHOT_STATES);
    let source = vec![
        string("version"),
        string("connector"),
        string("name"),
        number("ts_ms"),
        Schema { default: Some(Datum::Text("false".into())), ..snapshot.optional() }
            .field("snapshot"),
        string("db"),
        optional(Kind::String, "sequence"),
        optional(Kind::Int64, "ts_us"),
        optional(Kind::Int64, "ts_ns"),
        string("schema"),
        string("table"),
        optional(Kind::Int64, "txId"),
        optional(Kind::Int64, "lsn"),
        optional(Kind::Int64, "xmin"),
        optional(Kind::String, "origin"),
        optional(Kind::Int64, "origin_lsn"),
    ];
    let transaction = vec![string("id"), number("total_order"), number("data_collection_order")];
    let fields = vec![
        row.clone().field("before"),
        row.field("after"),
        Schema::named(Kind::Struct(source), "io.debezium.connector.postgresql.Source")
            .field("source"),
        Schema::named(Kind::Struct(transaction), "event.block").optional().field("transaction"),
        string("op"),
        optional(Kind::Int64, "ts_ms"),
        optional(Kind::Int64, "ts_us"),
        optional(Kind::Int64, "ts_ns"),
    ];
    Schema { version: Some(2), ..Schema::named(Kind::Struct(fields), name) }
}

/// What a sink's envelopes have in common.
pub(super) struct Origin<'a> {
    pub(super) prefix: &'a str,
    pub(super) database: &'a str,
    pub(super) replaces_null_with_default: bool,
    /// When they are encoded.
    pub(super) now: Timestamp,
}

pub(super) fn value<'a>(
    change: &'a Change<'_>,
    [before, after]: [Datum<'a>; 2],
    origin: Origin<'a>,
) -> Datum<'a> {
    let (text, source) = (|text: &'a str| Datum::Text(text.into()), &change.source);
    let [mut first, mut second] = [itoa::Buffer::new(); 2];
    let sequence = source.lsn.map(|lsn| match source.commit {
        Some(commit) => ["[\"", first.format(commit), "\",\"", second.format(lsn), "\"]"].concat(),
        None => ["[null,\"", second.format(lsn), "\"]"].concat(),
    });
    let [milliseconds, microseconds, nanoseconds] = in_three_units(source.time);
    let source = vec![
        text(VERSION),
        text("postgresql"),
        text(origin.prefix),
        milliseconds,
        match change.op {
            "r" => text("true"),
            // Debezium leaves it null, and the converter puts in the default.
            _ if origin.replaces_null_with_default => text("false"),
            _ => Datum::Null,
        },
        text(origin.database),
        sequence.map_or(Datum::Null, |sequence| Datum::Text(sequence.into())),
        microseconds,
        nanoseconds,
        text(&source.schema),
        text(&source.table),
        Datum::Integer(source.txid),
        source.lsn.map_or(Datum::Null, Datum::Integer),
        Datum::Null,
        Datum::Null,
        Datum::Null,
    ];
    let [milliseconds, microseconds, nanoseconds] = in_three_units(origin.now);
    Datum::List(vec![
        before,
        after,
        Datum::List(source),
        Datum::Null,
        text(change.op),
        milliseconds,
        microseconds,
        nanoseconds,
    ])
}

fn in_three_units(time: Timestamp) -> [Datum<'static>; 3] {
    [time.as_millisecond(), time.as_microsecond(), time.as_nanosecond() as i64].map(Datum::Integer)
}
