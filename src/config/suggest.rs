//! The names that the configuration knows, and hints for a misspelt one.

use super::error::ConfigError;

/// "did you mean" for a near miss, and otherwise the whole list.
pub(crate) fn suggest(found: &str, known: &[&str]) -> String {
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

/// The name that `choices` gives to `value`.
pub(crate) fn name_of<T: PartialEq>(
    value: T,
    choices: &[(&'static str, T)],
) -> Option<&'static str> {
    choices.iter().find(|(_, choice)| *choice == value).map(|(name, _)| *name)
}

pub(super) fn unknown_key(key: &str, known: &[&str]) -> ConfigError {
    ConfigError::at(key, "unknown key", suggest(key, known))
}

/// The error for a required key that is not among those `present`. If one of them looks like a
/// misspelling of it, the error points at that one.
pub(super) fn missing_key(key: &str, present: &[&str]) -> ConfigError {
    // `types` is a key of its own, not a misspelling of `type`.
    match present.iter().find(|found| **found != "types" && closest(found, &[key]).is_some()) {
        Some(misspelt) => unknown_key(misspelt, &[key]),
        None => ConfigError::at(key, "missing", format!("add {key} = \"…\"")),
    }
}
