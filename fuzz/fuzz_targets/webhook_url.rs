//! Whatever a webhook's `url` and a message have in them, a request goes to the configured origin, and the
//! message's text neither adds a path segment nor leaves one.
#![no_main]

#[path = "../../sinks/src/webhook/target.rs"]
mod target;

use pgcourier_sinks::{InvalidSetting, Message, Rejection, Template, TemplateError};
use target::Target;
use url::Url;

fn url_of(target: &Target, text: &str) -> Option<Url> {
    let mut message = Message::default();
    (message.channel, message.key) = (text.into(), Some(text.into()));
    Some(target.url_of(&message).ok()?.to_string().parse().unwrap())
}

libfuzzer_sys::fuzz_target!(|input: (&str, &str)| {
    let (url, text) = input;
    for url in [url, &format!("https://example.com/{url}/{{channel}}/end")] {
        let Ok(target) = Target::new(url) else { continue };
        let Some((found, plain)) = url_of(&target, text).zip(url_of(&target, "plain")) else {
            continue;
        };
        assert_eq!(found.origin().ascii_serialization(), target.origin());
        assert_eq!(found.path().split('/').count(), plain.path().split('/').count());
    }
});
