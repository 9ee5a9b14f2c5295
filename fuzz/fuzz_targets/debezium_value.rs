//! No text makes the conversion of a date, a time or a decimal to Debezium's form panic or overflow.
#![no_main]

#[path = "../../src/config"]
mod config {
    mod error;
    mod suggest;

    pub(crate) use error::ConfigError;
    pub(crate) use suggest::suggest;
}
#[path = "../../src/debezium/decimal.rs"]
mod decimal;
#[path = "../../src/debezium/options.rs"]
mod options;
#[path = "../../src/debezium/schema.rs"]
mod schema;
#[path = "../../src/debezium/time.rs"]
mod time;

use decimal::{Decimal, plain_money};
use options::{DecimalMode, TimeMode};
use time::Temporal;

libfuzzer_sys::fuzz_target!(|input: (Option<u8>, &str)| {
    let (digits, text) = input;
    for base in ["date", "time", "timetz", "timestamp", "timestamptz"] {
        for mode in [TimeMode::Adaptive, TimeMode::IsoString, TimeMode::Nanoseconds] {
            Temporal::of(base, digits.map(i32::from), mode).unwrap().convert(text);
        }
    }
    for as_string in [false, true] {
        Temporal::Interval { as_string }.convert(text);
    }
    for mode in [DecimalMode::Precise, DecimalMode::Double, DecimalMode::String] {
        let decimal = Decimal { mode, precision: None, scale: digits.map(usize::from) };
        decimal.convert(text.into());
        decimal.convert(plain_money(text).into());
    }
});
