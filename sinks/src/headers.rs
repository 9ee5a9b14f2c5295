//! The headers that travel beside a body.

use std::borrow::Cow;

use crate::{Format, Message};

/// Calls `add` with each header of `message`: the publisher's, with names passed through `escape`,
/// and then the relay's own.
#[cfg(any(feature = "kafka", feature = "redis"))]
pub(crate) fn for_each(
    format: Format,
    message: &Message,
    escape: impl Fn(&str) -> Cow<'_, str>,
    mut add: impl FnMut(&str, &str),
) {
    from_publisher(message).for_each(|(name, value)| add(&escape(name), value));
    for_each_added(format, message, add);
}

/// The publisher's headers, but for `content-type`, which is among the relay's [`own`].
pub(crate) fn from_publisher(message: &Message) -> impl Iterator<Item = (&String, &String)> {
    message.headers.iter().filter(|(name, _)| !name.eq_ignore_ascii_case("content-type"))
}

/// Calls `add` with each header that the relay adds.
pub(crate) fn for_each_added(
    format: Format,
    message: &Message,
    mut add: impl FnMut(&'static str, &str),
) {
    add("content-type", format.content_type(message));
    if format != Format::Raw {
        return;
    }
    add("courier-id", message.id.hyphenated().encode_lower(&mut [0; 36]));
    add("courier-channel", &message.channel);
    let mut digits = itoa::Buffer::new();
    let optional = [
        ("courier-offset", message.offset.map(|offset| digits.format(offset))),
        ("courier-epoch", message.epoch.as_deref()),
        ("courier-key", message.key.as_deref()),
        ("courier-type", message.kind.as_deref()),
        ("courier-removed", message.removed.then_some("true")),
    ];
    for (name, value) in optional {
        if let Some(value) = value {
            add(name, value);
        }
    }
}

/// Percent-encodes the first character of a name that is `reserved` or could pass for the relay's.
/// A leading `%` is encoded too, so no two names give the same result.
pub(crate) fn escape_reserved(name: &str, reserved: bool) -> Cow<'_, str> {
    if reserved || name.starts_with('%') || starts_with(name, "courier-") {
        format!("%{:02X}{}", name.as_bytes()[0], &name[1..]).into()
    } else {
        name.into()
    }
}

/// Header names are compared without regard to case.
pub(crate) fn starts_with(name: &str, prefix: &str) -> bool {
    name.get(..prefix.len()).is_some_and(|start| start.eq_ignore_ascii_case(prefix))
}
