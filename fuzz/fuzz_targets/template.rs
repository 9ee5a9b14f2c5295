//! A template either renders or returns an error, and text from a message is never expanded as a
//! placeholder.
#![no_main]

use pgcourier_sinks::{Message, Template};

libfuzzer_sys::fuzz_target!(|input: (&str, &str)| {
    let (text, value) = input;
    let mut message = Message::default();
    (message.channel, message.key) = (value.into(), Some(value.into()));
    if let Ok(Ok(rendered)) = text
        .parse()
        .map(|template: Template| template.render(&message).map(|topic| (topic, template)))
    {
        assert!(rendered.0.starts_with(&rendered.1.fixed_prefix(0)));
    }
    let literal = text.replace('{', "{{").replace('}', "}}");
    if let Ok(rendered) =
        format!("{literal}{{key.json}}").parse::<Template>().unwrap().render(&message)
    {
        assert_eq!(
            serde_json::from_str::<String>(rendered.strip_prefix(text).unwrap()).unwrap(),
            value
        );
    }
});
