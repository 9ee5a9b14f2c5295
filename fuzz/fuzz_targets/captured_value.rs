//! A captured column's text becomes JSON with the same value, and no text makes that panic.
#![no_main]

#[path = "../../src/capture/value.rs"]
mod value;

use value::{Encoding, array_as_json, is_plain_json};

libfuzzer_sys::fuzz_target!(|input: (&str, Vec<Option<&str>>, f64)| {
    let (text, elements, number) = input;
    is_plain_json(text);
    for encoding in [Encoding::String, Encoding::Timestamptz, Encoding::Json] {
        encoding.write_array(text, &mut Vec::new());
    }

    let quoted = |text: &str| format!("\"{}\"", text.replace('\\', r"\\").replace('"', "\\\""));
    let array =
        Vec::from_iter(elements.iter().map(|element| element.map_or("NULL".into(), quoted)));
    let json = array_as_json(&format!("{{{}}}", array.join(","))).unwrap();
    assert_eq!(
        serde_json::from_str::<serde_json::Value>(&json).unwrap(),
        serde_json::json!(elements)
    );

    if number.is_finite() {
        let mut written = Vec::new();
        Encoding::Number.write(&format!("{number:e}"), &mut written).unwrap();
        assert!(!written.contains(&b'e'));
        assert_eq!(String::from_utf8(written).unwrap().parse(), Ok(number));
    }
});
