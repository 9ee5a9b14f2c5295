//! Decoding a row of `COPY ... TO` in its text format.

use std::borrow::Cow;

/// The values in `line`, which ends with a newline. `None` is a null.
pub(crate) fn values(line: &[u8]) -> impl Iterator<Item = Option<Cow<'_, [u8]>>> {
    let line = line.strip_suffix(b"\n").unwrap_or(line);
    let has_escapes = line.contains(&b'\\');
    line.split(|byte| *byte == b'\t').map(move |value| match value {
        b"\\N" => None,
        _ if has_escapes && value.contains(&b'\\') => Some(unescape(value).into()),
        _ => Some(value.into()),
    })
}

fn unescape(value: &[u8]) -> Vec<u8> {
    let (mut bytes, mut plain) = (value.iter().copied(), Vec::with_capacity(value.len()));
    while let Some(byte) = bytes.next() {
        plain.push(match (byte == b'\\').then(|| bytes.next()).flatten() {
            None => byte,
            Some(b'b') => 8,
            Some(b't') => b'\t',
            Some(b'n') => b'\n',
            Some(b'v') => 11,
            Some(b'f') => 12,
            Some(b'r') => b'\r',
            Some(escaped) => escaped,
        });
    }
    plain
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_null_differs_from_its_text() {
        let values = super::values(b"\\N\t\\\\N\t\ta\\tb\\n\n").map(|value| value.map(Vec::from));
        let expected = [None, Some(&b"\\N"[..]), Some(b""), Some(b"a\tb\n")];
        assert_eq!(Vec::from_iter(values), expected.map(|value| value.map(Vec::from)));
    }
}
