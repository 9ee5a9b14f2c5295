//! Dates, times and intervals, from PostgreSQL's text in the ISO style or from its JSON.

use jiff::civil::Date;

use super::options::TimeMode;
use super::schema::{self, Datum, Kind, Schema};

const SECOND: i64 = 1_000_000;
const DAY: i64 = 86_400 * SECOND;

/// How a `time` or a `timestamp` is sent.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Unit {
    Milliseconds,
    /// Milliseconds too, under Connect's own logical types.
    Connect,
    Microseconds,
    Nanoseconds,
    IsoString,
}

#[derive(Clone, Copy)]
pub(super) enum Temporal {
    Date(Unit),
    Time(Unit),
    Timestamp(Unit),
    ZonedTime,
    /// With this many digits after the seconds.
    ZonedTimestamp(usize),
    Interval {
        as_string: bool,
    },
}

impl Temporal {
    /// `None` unless `base` is one of these types, other than `interval`.
    pub(super) fn of(base: &str, precision: Option<i32>, mode: TimeMode) -> Option<Self> {
        let precision = precision.map_or(6, |digits| digits.clamp(0, 6) as usize);
        let unit = match mode {
            TimeMode::AdaptiveTimeMicroseconds if base == "time" => Unit::Microseconds,
            TimeMode::Adaptive | TimeMode::AdaptiveTimeMicroseconds if precision <= 3 => {
                Unit::Milliseconds
            }
            TimeMode::Connect => Unit::Connect,
            TimeMode::IsoString => Unit::IsoString,
            TimeMode::Nanoseconds => Unit::Nanoseconds,
            _ => Unit::Microseconds,
        };
        Some(match base {
            "date" => Self::Date(unit),
            "time" => Self::Time(unit),
            "timestamp" => Self::Timestamp(unit),
            "timetz" => Self::ZonedTime,
            "timestamptz" => Self::ZonedTimestamp(precision),
            _ => return None,
        })
    }

    pub(super) fn schema(self) -> Schema {
        let (kind, name) = match self {
            Self::Date(Unit::Connect) => return Schema::named(Kind::Int32, schema::DATE),
            Self::Time(Unit::Connect) => return Schema::named(Kind::Int32, schema::TIME),
            Self::Timestamp(Unit::Connect) => return Schema::named(Kind::Int64, schema::TIMESTAMP),
            Self::Date(Unit::IsoString) => (Kind::String, "IsoDate"),
            Self::Date(_) => (Kind::Int32, "Date"),
            Self::Time(Unit::Milliseconds) => (Kind::Int32, "Time"),
            Self::Time(Unit::Microseconds) => (Kind::Int64, "MicroTime"),
            Self::Time(Unit::Nanoseconds) => (Kind::Int64, "NanoTime"),
            Self::Time(Unit::IsoString) => (Kind::String, "IsoTime"),
            Self::Timestamp(Unit::Milliseconds) => (Kind::Int64, "Timestamp"),
            Self::Timestamp(Unit::Microseconds) => (Kind::Int64, "MicroTimestamp"),
            Self::Timestamp(Unit::Nanoseconds) => (Kind::Int64, "NanoTimestamp"),
            Self::Timestamp(Unit::IsoString) => (Kind::String, "IsoTimestamp"),
            Self::ZonedTime => (Kind::String, "ZonedTime"),
            Self::ZonedTimestamp(_) => (Kind::String, "ZonedTimestamp"),
            Self::Interval { as_string: true } => (Kind::String, "Interval"),
            Self::Interval { as_string: false } => (Kind::Int64, "MicroDuration"),
        };
        Schema::named(kind, format!("io.debezium.time.{name}"))
    }

    /// The text of the start of 1970, or of an empty interval.
    pub(super) fn zero(self) -> &'static str {
        match self {
            Self::Date(_) | Self::Timestamp(_) | Self::ZonedTimestamp(_) => "1970-01-01",
            Self::Time(_) | Self::Interval { .. } => "00:00:00",
            Self::ZonedTime => "00:00:00+00",
        }
    }

    pub(super) fn convert(self, text: &str) -> Option<Datum<'static>> {
        let string = |text: String| Datum::Text(text.into());
        let infinity = ["infinity", "-infinity"].iter().position(|name| *name == text);
        Some(match (self, infinity) {
            // The numbers for infinity are those that Debezium happens to get from its JDBC driver.
            (Self::Date(Unit::IsoString), Some(sign)) => {
                string(["-5877611-06-21Z", "-5877611-06-22Z"][sign].into())
            }
            (Self::Date(_), Some(sign)) => Datum::Integer([-2_147_472_692, -2_147_472_691][sign]),
            (Self::Timestamp(Unit::Nanoseconds), Some(sign)) => {
                Datum::Integer([i64::MAX, i64::MIN][sign])
            }
            (Self::Timestamp(Unit::IsoString), Some(sign)) => {
                string(["+294247-01-10T04:00:25.2Z", "-290308-12-21T19:59:27.6Z"][sign].into())
            }
            (Self::Timestamp(unit), Some(sign)) => {
                count(unit, [9_223_372_036_825_200_000, -9_223_372_036_832_400_000][sign])?
            }
            (Self::ZonedTimestamp(_), Some(_)) => string(text.into()),
            (Self::Date(Unit::IsoString), _) => string(format!("{}Z", Moment::parse(text)?.date())),
            (Self::Date(_), _) => Datum::Integer(Moment::parse(text)?.days()?),
            (Self::Time(Unit::IsoString), _) => string(zoned_clock(microseconds(text)?)),
            (Self::Time(unit), _) => count(unit, microseconds(text)?.into())?,
            (Self::Timestamp(Unit::IsoString), _) => {
                let moment = Moment::parse(text)?;
                string(format!("{}T{}", moment.date(), zoned_clock(moment.time)))
            }
            (Self::Timestamp(unit), _) => {
                let moment = Moment::parse(text)?;
                count(unit, i128::from(moment.days()?) * i128::from(DAY) + i128::from(moment.time))?
            }
            (Self::ZonedTime, _) => {
                let (time, offset) = text.split_at(text.find(['+', '-'])?);
                string(zoned_clock(microseconds(time)?.checked_sub(microseconds(offset)?)?))
            }
            (Self::ZonedTimestamp(digits), _) => {
                let (moment, mut out) = (Moment::parse(text)?, String::with_capacity(32));
                moment.write_date(&mut out);
                out.push('T');
                write_clock(moment.time, &mut out);
                out.truncate(out.len() - if digits == 0 { 7 } else { 6 - digits });
                string(out + "Z")
            }
            (Self::Interval { as_string }, _) => interval(text, as_string)?,
        })
    }
}

/// `None` if it does not fit in 64 bits.
fn count(unit: Unit, microseconds: i128) -> Option<Datum<'static>> {
    let count = match unit {
        Unit::Milliseconds | Unit::Connect => microseconds.div_euclid(1000),
        Unit::Nanoseconds => microseconds * 1000,
        _ => microseconds,
    };
    count.try_into().ok().map(Datum::Integer)
}

/// A date with a time of day, in UTC. The year before 1 is 0.
struct Moment {
    year: i64,
    month: i8,
    day: i8,
    time: i64,
}

impl Moment {
    /// Takes text such as `0044-03-15`, or `0044-03-15T10:00:00.5+00:00 BC`.
    fn parse(text: &str) -> Option<Self> {
        let (text, is_bc) = text.strip_suffix(" BC").map_or((text, false), |text| (text, true));
        let (date, time) = text.split_once([' ', 'T']).unwrap_or((text, "00"));
        let mut parts = date.split('-');
        let year = i64::from(parts.next()?.parse::<i32>().ok()?);
        Some(Self {
            year: if is_bc { 1 - year } else { year },
            month: parts.next()?.parse().ok()?,
            day: parts.next()?.parse().ok()?,
            time: microseconds(time.split('+').next()?)?,
        })
    }

    /// Days since 1970. jiff has fewer years than PostgreSQL, but the calendar repeats every 400.
    fn days(&self) -> Option<i64> {
        let within = Date::new(self.year.rem_euclid(400) as i16, self.month, self.day).ok()?;
        let days = within.duration_since(Date::constant(1970, 1, 1)).as_secs() / 86_400;
        Some(days + self.year.div_euclid(400) * 146_097)
    }

    fn date(&self) -> String {
        let mut out = String::new();
        self.write_date(&mut out);
        out
    }

    fn write_date(&self, out: &mut String) {
        let sign = match self.year {
            ..0 => "-",
            10_000.. => "+",
            _ => "",
        };
        write_padded(
            out,
            [(sign, self.year.abs(), 4), ("-", self.month.into(), 2), ("-", self.day.into(), 2)],
        );
    }
}

/// Writes each separator, and its number with zeros up to its width. `format!` would take several times as long.
fn write_padded<const N: usize>(out: &mut String, parts: [(&str, i64, usize); N]) {
    for (separator, number, width) in parts {
        let mut digits = itoa::Buffer::new();
        let digits = digits.format(number);
        out.extend([separator, &"000000"[..width.saturating_sub(digits.len())], digits]);
    }
}

/// Of text such as `-01:02:03.45` or `+02`.
fn microseconds(text: &str) -> Option<i64> {
    let digits = text.trim_start_matches(['+', '-']);
    let (clock, fraction) = digits.split_once('.').unwrap_or((digits, "0"));
    let number = |digits: &str| digits.parse::<u32>().ok().map(i64::from);
    let mut total = number(fraction)? * 10_i64.pow(6_usize.checked_sub(fraction.len())? as u32);
    for (part, seconds) in clock.split(':').zip([3600, 60, 1]) {
        total = total.saturating_add(number(part)?.saturating_mul(seconds * SECOND));
    }
    Some(if text.starts_with('-') { -total } else { total })
}

/// Writes the time of day as `01:02:03.450000`.
fn write_clock(microseconds: i64, out: &mut String) {
    let (seconds, fraction) =
        (microseconds.rem_euclid(DAY) / SECOND, microseconds.rem_euclid(SECOND));
    write_padded(
        out,
        [
            ("", seconds / 3600, 2),
            (":", seconds / 60 % 60, 2),
            (":", seconds % 60, 2),
            (".", fraction, 6),
        ],
    );
}

/// The time of day as `01:02:03.45Z`.
fn zoned_clock(microseconds: i64) -> String {
    let mut clock = String::new();
    write_clock(microseconds, &mut clock);
    format!("{}Z", without_trailing_zeros(&clock))
}

fn without_trailing_zeros(with_point: &str) -> &str {
    with_point.trim_end_matches('0').trim_end_matches('.')
}

/// Takes text such as `1 year 2 mons -3 days +04:05:06.789`.
fn interval(text: &str, as_string: bool) -> Option<Datum<'static>> {
    let (mut years, mut months, mut days, mut time) = (0_i64, 0_i64, 0_i64, 0);
    let mut words = text.split(' ');
    while let Some(word) = words.next() {
        match words.next().map(|unit| unit.trim_end_matches('s')) {
            None => time = microseconds(word)?,
            Some("year") => years = word.parse::<i32>().ok()?.into(),
            Some("mon") => months = word.parse::<i32>().ok()?.into(),
            Some("day") => days = word.parse::<i32>().ok()?.into(),
            Some(_) => return None,
        }
    }
    let (hours, minutes, rest) =
        (time / (3600 * SECOND), time / (60 * SECOND) % 60, time % (60 * SECOND));
    if as_string {
        let seconds = format!(
            "{}{}.{:06}",
            if rest < 0 { "-" } else { "" },
            rest.abs() / SECOND,
            rest.abs() % SECOND
        );
        let seconds = without_trailing_zeros(&seconds);
        return Some(Datum::Text(
            format!("P{years}Y{months}M{days}DT{hours}H{minutes}M{seconds}S").into(),
        ));
    }
    // Debezium computes this in floating point, so the last digit can be one short. It is the same here.
    let days = (years * 12 + months) as f64 * (365.25 / 12.0) + days as f64;
    let seconds = (rest / SECOND) as f64 + (rest % SECOND) as f64 / 1e6;
    Some(Datum::Integer(
        ((((days * 24.0 + hours as f64) * 60.0 + minutes as f64) * 60.0 + seconds) * 1e6) as i64,
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_that_would_overflow_is_not_converted() {
        for text in ["5-4050503333", "5-05050333333", "-1:-99999999999999+00", "1.-5+00"] {
            assert_eq!(Temporal::ZonedTime.convert(text), None, "{text}");
        }
        assert_eq!(microseconds("2562047788:00:54.775807"), Some(i64::MAX));
    }
}
