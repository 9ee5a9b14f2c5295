//! Reading a Debezium connector's configuration, and the regular expressions in it, never panics. A list of
//! escaped names is translated to exactly those names.
#![no_main]

#[path = "../../src/debezium/import/connector.rs"]
mod connector;
#[path = "../../src/debezium/import/patterns.rs"]
mod patterns;

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(mut connector) = connector::Connector::parse(text) {
        for name in connector.names_starting("") {
            connector.take(&name);
        }
    }
    for pattern in patterns::from_regex(text).unwrap_or_default() {
        assert!(patterns::with_schema(pattern).contains('.'));
    }
    let escape = |c: char| if c.is_alphanumeric() { c.into() } else { format!("\\{c}") };
    let names = Vec::from_iter(text.split('*').take(100));
    let escaped = names.iter().map(|name| String::from_iter(name.chars().map(escape)));
    let regex = format!("({})", Vec::from_iter(escaped).join("|"));
    assert_eq!(patterns::from_regex(&regex).unwrap(), names);
});
