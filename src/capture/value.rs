//! Writing a value's text as the JSON that PostgreSQL's `to_jsonb` makes of that value.
//!
//! The text must be in the formats of [`TEXT_FORMATS`](crate::store::capture::slot::TEXT_FORMATS). Each
//! function returns `None` for a value that it is not sure of, which the server then converts.

use serde::Deserialize;

/// Far less than PostgreSQL can parse with the smallest stack that it runs with.
const MAX_DEPTH: usize = 100;
/// Far less than the digits that `numeric` holds on either side of the point.
const MAX_DIGITS: usize = 1000;

/// The results of the SQL function `encoding_of`.
#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Encoding {
    String,
    Number,
    Bool,
    Timestamp,
    Timestamptz,
    Json,
    Jsonb,
}

impl Encoding {
    pub(super) fn write(self, text: &str, out: &mut Vec<u8>) -> Option<()> {
        match self {
            Self::String => write_string(text, out),
            Self::Number if text.ends_with("NaN") || text.ends_with("Infinity") => {
                write_string(text, out)
            }
            Self::Number => write_number(text, out)?,
            Self::Bool => out.extend_from_slice(if text == "t" { b"true" } else { b"false" }),
            Self::Timestamp | Self::Timestamptz => self.write_timestamp(text, out),
            // The server wrote it, so it is valid. A short one cannot be nested deeply either.
            Self::Jsonb if text.len() <= 2 * MAX_DEPTH => out.extend_from_slice(text.as_bytes()),
            Self::Json | Self::Jsonb => {
                is_plain_json(text).then(|| out.extend_from_slice(text.as_bytes()))?
            }
        }
        Some(())
    }

    /// `2020-01-01 10:00:00+00 BC` becomes `2020-01-01T10:00:00+00:00 BC`.
    fn write_timestamp(self, text: &str, out: &mut Vec<u8>) {
        let Some((date, time)) = text.split_once(' ') else { return write_string(text, out) };
        let (time, era) = time.strip_suffix(" BC").map_or((time, ""), |time| (time, " BC"));
        let minutes = if self == Self::Timestamptz { ":00" } else { "" };
        for part in ["\"", date, "T", time, minutes, era, "\""] {
            out.extend_from_slice(part.as_bytes());
        }
    }

    /// Writes an array of values of this encoding, such as `[0:1]={{a,"b c"},{NULL,d}}`.
    pub(super) fn write_array(self, text: &str, out: &mut Vec<u8>) -> Option<()> {
        let mut rest = &text[text.find('{')?..];
        while let Some(first) = rest.bytes().next() {
            rest = match first {
                b'{' | b'}' | b',' => {
                    out.extend_from_slice(match first {
                        b'{' => b"[",
                        b'}' => b"]",
                        _ => b", ",
                    });
                    &rest[1..]
                }
                b'"' => {
                    let (element, rest) = unquote(&rest[1..])?;
                    self.write(&element, out)?;
                    rest
                }
                _ => {
                    let (element, rest) = rest.split_at(rest.find([',', '}'])?);
                    match element {
                        "NULL" => out.extend_from_slice(b"null"),
                        _ => self.write(element, out)?,
                    }
                    rest
                }
            };
        }
        Some(())
    }
}

/// An array's text as a JSON array of its elements' texts.
pub(crate) fn array_as_json(text: &str) -> Option<String> {
    let mut json = Vec::with_capacity(text.len());
    Encoding::String.write_array(text, &mut json)?;
    String::from_utf8(json).ok()
}

/// An array's element up to its closing quote, and the text after that.
fn unquote(text: &str) -> Option<(String, &str)> {
    let (mut element, mut characters) = (String::new(), text.chars());
    loop {
        element.push(match characters.next()? {
            '"' => return Some((element, characters.as_str())),
            '\\' => characters.next()?,
            other => other,
        });
    }
}

pub(super) fn write_string(text: &str, out: &mut Vec<u8>) {
    // Writing a string to a `Vec` cannot fail.
    let _ = serde_json::to_writer(out, text);
}

/// jsonb has no exponents and no negative zero, which floats have: `-1.5e-05` becomes `-0.000015`.
fn write_number(text: &str, out: &mut Vec<u8>) -> Option<()> {
    let Some(at) = text.bytes().position(|byte| byte == b'e') else {
        out.extend_from_slice(if text == "-0" { b"0" } else { text.as_bytes() });
        return Some(());
    };
    let exponent: isize = text[at + 1..].parse().ok()?;
    let digits = text[..at].replace(['-', '.'], "");
    let sign = if text.starts_with('-') { "-" } else { "" };
    let written = match usize::try_from(exponent + 1) {
        Err(_) | Ok(0) => format!("{sign}0.{}{digits}", "0".repeat(exponent.unsigned_abs() - 1)),
        Ok(whole) if whole >= digits.len() => format!("{sign}{digits:0<whole$}"),
        Ok(whole) => format!("{sign}{}.{}", &digits[..whole], &digits[whole..]),
    };
    out.extend_from_slice(written.as_bytes());
    Some(())
}

/// Whether jsonb is sure to accept the valid JSON `text`, in a database of any encoding, and to print it
/// at about the same length.
pub(super) fn is_plain_json(text: &str) -> bool {
    let (mut bytes, mut depth, mut digits) = (text.bytes(), 0usize, 0);
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => loop {
                match bytes.next() {
                    Some(b'"') | None => break,
                    Some(b'\\') if bytes.next() == Some(b'u') => return false,
                    Some(_) => {}
                }
            },
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            b'e' | b'E' if digits > 0 => return false,
            _ => {}
        }
        digits = if byte.is_ascii_digit() { digits + 1 } else { 0 };
        if depth > MAX_DEPTH || digits > MAX_DIGITS {
            return false;
        }
    }
    true
}

#[cfg(test)]
mod tests {
    use super::*;

    fn written(encoding: Encoding, text: &str) -> Option<String> {
        let mut out = Vec::new();
        match text.starts_with(['{', '[']) && encoding != Encoding::Json {
            true => encoding.write_array(text, &mut out)?,
            false => encoding.write(text, &mut out)?,
        }
        String::from_utf8(out).ok()
    }

    #[test]
    fn values_are_written_as_jsonb_prints_them() {
        for (encoding, text, json) in [
            (
                Encoding::Number,
                "{-1.5e-05,1e+15,1.2345678e+06,-0,NaN}",
                r#"[-0.000015, 1000000000000000, 1234567.8, 0, "NaN"]"#,
            ),
            (
                Encoding::Timestamptz,
                "0044-03-15 10:00:00.5+00 BC",
                r#""0044-03-15T10:00:00.5+00:00 BC""#,
            ),
            (Encoding::Timestamp, "-infinity", r#""-infinity""#),
            (
                Encoding::String,
                r#"[0:1][1:2]={{a,"b,\"c"},{NULL,"NULL"}}"#,
                r#"[["a", "b,\"c"], [null, "NULL"]]"#,
            ),
            (Encoding::Json, r#"{"3e5\\u": true}"#, r#"{"3e5\\u": true}"#),
        ] {
            assert_eq!(written(encoding, text).as_deref(), Some(json));
        }
    }

    #[test]
    fn json_that_jsonb_may_refuse_or_inflate_is_left_to_the_server() {
        for text in [r#"["\u0000"]"#, "[1e131071]", &("[".repeat(101) + &"]".repeat(101))] {
            assert_eq!(written(Encoding::Json, text), None);
        }
    }
}
