//! Values: environment variables filled in, then read as the type that a key wants.

use std::collections::BTreeMap;
use std::time::Duration;

use pgcourier_sinks::{Template, TemplateError};
use toml::de::DeValue;

/// What is wrong with a value, and what to write instead. Neither quotes a secret.
pub(super) struct Problem(pub(super) String, pub(super) String);

pub(super) fn problem(what: impl Into<String>, hint: impl Into<String>) -> Problem {
    Problem(what.into(), hint.into())
}

/// A type that a key can have.
pub(super) trait Setting: Sized {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem>;
}

/// A setting with a range.
pub(super) trait Quantity: Setting + PartialOrd {
    fn show(&self) -> String;
}

/// "did you mean" for a near miss, and otherwise the whole list.
pub(super) fn suggest(found: &str, known: &[&str]) -> String {
    match closest(found, known) {
        Some(near) => format!("did you mean {near}?"),
        None => format!("use one of: {}", known.join(", ")),
    }
}

pub(super) fn closest<'a>(found: &str, known: &[&'a str]) -> Option<&'a str> {
    let found = found.to_lowercase();
    let distances = known.iter().map(|name| (strsim::damerau_levenshtein(&found, name), *name));
    distances
        .min()
        .filter(|(distance, name)| *distance <= name.len().div_ceil(3))
        .map(|(_, name)| name)
}

/// Replaces `${VAR}` and `${VAR:-default}`; `$${` is a literal `${`.
fn interpolate(mut rest: &str, env: impl Fn(&str) -> Option<String>) -> Result<String, Problem> {
    let mut out = String::new();
    while let Some((before, after)) = rest.split_once("${") {
        if let Some(before) = before.strip_suffix('$') {
            out.extend([before, "${"]);
            rest = after;
            continue;
        }
        let malformed = || {
            problem(
                "a ${…} is malformed",
                "write ${NAME} or ${NAME:-default}, or $${ for a literal ${",
            )
        };
        let (inner, after) = after.split_once('}').ok_or_else(malformed)?;
        let (name, default) =
            inner.split_once(":-").map_or((inner, None), |(name, default)| (name, Some(default)));
        if name.is_empty() || !name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_') {
            return Err(malformed());
        }
        let value = env(name).filter(|value| !value.is_empty() || default.is_none());
        let value = value.as_deref().or(default).ok_or_else(|| {
            problem(
                format!("the variable {name} is not set"),
                format!("export {name}, or write ${{{name}:-default}}"),
            )
        })?;
        out.extend([before, value]);
        rest = after;
    }
    Ok(out + rest)
}

/// Every scalar is text first, so that `"${SHARDS}"` works where a number is wanted.
impl Setting for String {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        match value {
            DeValue::String(text) => interpolate(text, super::env),
            DeValue::Integer(number) => {
                let parsed = i64::from_str_radix(number.as_str(), number.radix());
                Ok(parsed.map_or_else(|_| number.to_string(), |number| number.to_string()))
            }
            DeValue::Float(number) => Ok(number.as_str().into()),
            DeValue::Boolean(flag) => Ok(flag.to_string()),
            DeValue::Datetime(time) => Ok(time.to_string()),
            _ => Err(problem(
                format!("found {}, not a single value", value.type_str()),
                "write one value",
            )),
        }
    }
}

impl Setting for Vec<String> {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        match value {
            DeValue::Array(items) => {
                items.iter().map(|item| String::read(item.get_ref())).collect()
            }
            single => Ok(vec![String::read(single)?]),
        }
    }
}

/// TOML reads an unquoted `compression.type` as a table in a table; here it is one name again.
impl Setting for BTreeMap<String, String> {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        let table =
            value.as_table().ok_or_else(|| problem("not a table", "write { name = \"value\" }"))?;
        let mut pairs = Self::new();
        for (name, value) in table.iter().map(|(name, value)| (name.get_ref(), value.get_ref())) {
            if value.is_table() {
                pairs.extend(
                    Self::read(value)?
                        .into_iter()
                        .map(|(inner, text)| (format!("{name}.{inner}"), text)),
                );
            } else {
                pairs.insert(name.to_string(), String::read(value)?);
            }
        }
        Ok(pairs)
    }
}

impl Setting for bool {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        String::read(value)?
            .trim()
            .parse()
            .map_err(|_| problem("not a boolean", "write true or false"))
    }
}

impl Setting for u64 {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        String::read(value)?
            .trim()
            .parse()
            .map_err(|_| problem("not a whole number", "write one such as 8"))
    }
}

impl Quantity for u64 {
    fn show(&self) -> String {
        self.to_string()
    }
}

impl Setting for Duration {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        let parsed = humantime::parse_duration(String::read(value)?.trim());
        parsed.map_err(|_| {
            problem(
                "not a duration",
                "write a number and a unit: \"500ms\", \"5s\", \"12h\", \"7d\"",
            )
        })
    }
}

impl Quantity for Duration {
    fn show(&self) -> String {
        humantime::format_duration(*self).to_string()
    }
}

/// A number of bytes.
#[derive(PartialEq, PartialOrd)]
pub(super) struct Size(pub(super) u64);

impl Setting for Size {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        let text = String::read(value)?.trim().to_lowercase();
        let (number, unit) =
            text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
        let units = [
            ("", 1),
            ("b", 1),
            ("kb", 1_000),
            ("kib", 1 << 10),
            ("mb", 1_000_000),
            ("mib", 1 << 20),
        ];
        let factor = units.iter().find(|(name, _)| *name == unit.trim()).map(|(_, factor)| *factor);
        let size = factor.and_then(|factor| number.parse::<u64>().ok()?.checked_mul(factor));
        size.map(Self).ok_or_else(|| {
            problem("not a size", "write bytes, or one such as \"512KiB\" or \"16MiB\"")
        })
    }
}

impl Quantity for Size {
    fn show(&self) -> String {
        format!("{} B", self.0)
    }
}

impl Setting for Template {
    fn read(value: &DeValue<'_>) -> Result<Self, Problem> {
        String::read(value)?.parse().map_err(|error| {
            let hint = match &error {
                TemplateError::UnknownPlaceholder(name) => suggest(name, Template::PLACEHOLDERS),
                _ => {
                    "write one such as \"events.{namespace}\"; {{ and }} are literal braces".into()
                }
            };
            problem(error.to_string(), hint)
        })
    }
}

#[cfg(test)]
mod tests {
    fn interpolate(text: &str) -> Result<String, String> {
        let env = |name: &str| {
            [("A", "${B}"), ("EMPTY", "")]
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.into())
        };
        super::interpolate(text, env).map_err(|problem| problem.0)
    }

    #[test]
    fn variables_are_filled_in_once() {
        assert_eq!(
            interpolate("${A}/${B:-b}/${EMPTY:-e}/${EMPTY}/$${A}/$x").unwrap(),
            "${B}/b/e//${A}/$x"
        );
        assert_eq!(interpolate("${B}").unwrap_err(), "the variable B is not set");
        assert!(interpolate("${A").unwrap_err().contains("malformed"));
    }
}
