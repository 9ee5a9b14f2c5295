//! `numeric` and `money`.

use std::borrow::Cow;

use num_bigint::BigInt;

use super::options::DecimalMode;
use super::schema::{DECIMAL, Datum, Kind, Schema};

#[derive(Clone, Copy)]
pub(super) struct Decimal {
    pub(super) mode: DecimalMode,
    pub(super) precision: Option<i32>,
    /// `None` if each value has its own.
    pub(super) scale: Option<usize>,
}

impl Decimal {
    /// For `numeric` with this type modifier, which has the precision and then a scale of 11 bits with a sign.
    /// Avro allows neither a negative scale nor one above the precision, so those get more digits.
    pub(super) fn numeric(mode: DecimalMode, modifier: Option<i32>) -> Self {
        let Some(bits) = modifier.map(|modifier| modifier - 4) else {
            return Self { mode, precision: None, scale: None };
        };
        let (precision, scale) = (bits >> 16, ((bits & 0x7ff) ^ 0x400) - 0x400);
        Self {
            mode,
            precision: Some(scale.max(precision - scale.min(0))),
            scale: Some(scale.max(0) as usize),
        }
    }

    pub(super) fn schema(self) -> Schema {
        match (self.mode, self.scale) {
            (DecimalMode::Double, _) => Schema::of(Kind::Double),
            (DecimalMode::String, _) => Schema::of(Kind::String),
            (DecimalMode::Precise, Some(scale)) => {
                let schema = Schema::named(Kind::Bytes, DECIMAL).with("scale", scale);
                self.precision
                    .into_iter()
                    .fold(schema, |schema, it| schema.with("connect.decimal.precision", it))
            }
            (DecimalMode::Precise, None) => {
                let fields = vec![
                    Schema::of(Kind::Int32).field("scale"),
                    Schema::of(Kind::Bytes).field("value"),
                ];
                let schema =
                    Schema::named(Kind::Struct(fields), "io.debezium.data.VariableScaleDecimal");
                Schema { doc: Some("Variable scaled decimal"), ..schema }
            }
        }
    }

    pub(super) fn convert(self, text: Cow<'_, str>) -> Option<Datum<'_>> {
        let special =
            [("NaN", "NAN"), ("Infinity", "POSITIVE_INFINITY"), ("-Infinity", "NEGATIVE_INFINITY")];
        match (self.mode, special.iter().find(|(name, _)| *name == text)) {
            (DecimalMode::Double, _) => text.parse().ok().map(Datum::Double),
            (DecimalMode::String, Some((_, name))) => Some(Datum::Text((*name).into())),
            (DecimalMode::String, None) => self.rescaled(text).map(Datum::Text),
            (DecimalMode::Precise, _) if self.scale.is_some() => {
                self.rescaled(text).map(Datum::Decimal)
            }
            (DecimalMode::Precise, _) => {
                let (whole, fraction) = split(&text)?;
                let fraction = fraction.trim_end_matches('0');
                let value = Datum::Bytes(unscaled(&[whole, fraction].concat()));
                Some(Datum::List(vec![Datum::Integer(fraction.len() as i64), value]))
            }
        }
    }

    /// Adds zeros after the point, up to the column's scale.
    fn rescaled(self, text: Cow<'_, str>) -> Option<Cow<'_, str>> {
        let (whole, fraction) = split(&text)?;
        match self.scale {
            Some(scale) if fraction.len() > scale => None,
            Some(scale) if fraction.len() < scale => {
                Some(format!("{whole}.{fraction:0<scale$}").into())
            }
            _ => Some(text),
        }
    }
}

/// The parts before and after the point, if `text` is a plain number.
fn split(text: &str) -> Option<(&str, &str)> {
    let (whole, fraction) = text.split_once('.').unwrap_or((text, ""));
    let digits = whole.strip_prefix('-').unwrap_or(whole);
    let is_plain = !digits.is_empty()
        && digits.bytes().chain(fraction.bytes()).all(|byte| byte.is_ascii_digit());
    is_plain.then_some((whole, fraction))
}

/// A plain number without its point, in the fewest big-endian bytes of two's complement.
pub(super) fn unscaled(text: &str) -> Vec<u8> {
    text.replace('.', "").parse::<BigInt>().unwrap_or_default().to_signed_bytes_be()
}

/// `-$1,234.50` as `-1234.50`. The text follows the server's `lc_monetary`, so it may also be `-1.234,50 €`,
/// or `($1,234.50)`, or have no cents.
pub(super) fn plain_money(text: &str) -> String {
    let digits = |text: &str| String::from_iter(text.chars().filter(char::is_ascii_digit));
    let sign = if text.contains(['-', '(']) { "-" } else { "" };
    match text.trim_end_matches(|c: char| !c.is_ascii_digit()).rsplit_once(['.', ',']) {
        Some((whole, cents)) if cents.len() == 2 => format!("{sign}{}.{cents}", digits(whole)),
        _ => format!("{sign}{}", digits(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::{Decimal, DecimalMode};

    #[test]
    fn an_unusual_scale_gets_a_precision_that_avro_allows() {
        let of = |precision: i32, scale: i32| {
            let decimal =
                Decimal::numeric(DecimalMode::Precise, Some((precision << 16 | scale & 0x7ff) + 4));
            decimal.precision.zip(decimal.scale).unwrap()
        };
        assert_eq!([of(10, 2), of(5, -2), of(2, 5)], [(10, 2), (7, 0), (5, 5)]);
    }

    #[test]
    fn money_is_read_in_any_locale() {
        let texts = ["-$1,234.50", "-1.234,50 €", "($0.05)", "￥1,234", "1 234,50 kr."];
        assert_eq!(
            texts.map(super::plain_money),
            ["-1234.50", "-1234.50", "-0.05", "1234", "1234.50"]
        );
    }
}
