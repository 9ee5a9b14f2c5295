//! The name of the schema that an installation lives in.

/// The name of the PostgreSQL schema that pgcourier is installed in. It has only characters that need
/// no escaping in a quoted identifier, a string literal or a dollar-quoted function body.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema(String);

impl Schema {
    /// The rule for a name, worded as a hint in an error.
    #[doc(hidden)]
    pub const RULE: &str =
        "use 1 to 40 letters, digits, _ and -, and a schema of its own (not public or pg_…)";

    /// Returns `None` unless `name` is 1 to 40 ASCII letters, digits, `_` and `-`, is not `public`,
    /// and does not start with `pg_`.
    ///
    /// The names of the PostgreSQL publication and of the NOTIFY channel are this name with a prefix,
    /// and the limit of 40 leaves room for that.
    pub fn new(name: &str) -> Option<Self> {
        let valid = (1..=40).contains(&name.len())
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte))
            && name != "public"
            && !name.starts_with("pg_");
        valid.then(|| Self(name.into()))
    }

    /// The name, unquoted.
    pub fn name(&self) -> &str {
        &self.0
    }

    /// Replaces each `@schema@` in `text` with the quoted name.
    #[doc(hidden)]
    pub fn sql(&self, text: &str) -> String {
        text.replace("@schema@", &format!("\"{}\"", self.0))
    }
}

impl Default for Schema {
    fn default() -> Self {
        Self("courier".into())
    }
}
