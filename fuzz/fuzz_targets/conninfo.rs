//! Parsing a connection string never panics, and a password parsed from one is parsed the same after
//! it is written back as `password='…'`.
#![no_main]

#[path = "../../client/src/connect/conninfo.rs"]
mod conninfo;

libfuzzer_sys::fuzz_target!(|text: &str| {
    for text in [text, &format!("postgres://{text}")] {
        let Some(password) =
            conninfo::parse(text).ok().and_then(|mut found| found.remove("password"))
        else {
            continue;
        };
        let pair = format!("password='{}'", password.replace('\\', "\\\\").replace('\'', "\\'"));
        assert_eq!(conninfo::parse(&pair).unwrap().get("password"), Some(&password));
    }
});
