//! The name of the schema that an installation lives in.

/// A schema name that is safe in an identifier, a string literal and a dollar-quoted body alike.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema(String);

impl Schema {
    /// The rule for a name, worded as a hint in an error.
    #[doc(hidden)]
    pub const RULE: &str =
        "use 1 to 40 letters, digits, _ and -, and a schema of its own (not public or pg_…)";

    /// The length leaves room for the prefixes of the publication and the NOTIFY channel.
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

    /// `text` with the quoted name for each `@schema@`.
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
