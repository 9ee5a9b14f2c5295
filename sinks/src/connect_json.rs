//! Strings as Kafka Connect's JSON converter writes them.

use std::io::Write;

/// Appends `text` in quotes. A record key's bytes choose its partition, and `serde_json` would escape some
/// characters differently.
pub fn write_connect_string(text: &str, out: &mut Vec<u8>) {
    // 0xf0 and above start a character outside the Basic Multilingual Plane.
    let is_special = |byte: u8| !(b' '..0xf0).contains(&byte) | (byte == b'"') | (byte == b'\\');
    out.push(b'"');
    let mut rest = text;
    while let Some(at) = rest.bytes().position(is_special) {
        out.extend_from_slice(&rest.as_bytes()[..at]);
        let mut characters = rest[at..].chars();
        let special = characters.next().unwrap_or_default();
        let pairs = ["\"\"", "\\\\", "\x08b", "\x0cf", "\nn", "\rr", "\tt"];
        match pairs.iter().find_map(|pair| pair.strip_prefix(special)) {
            Some(letter) => out.extend([b'\\', letter.as_bytes()[0]]),
            None => {
                for unit in special.encode_utf16(&mut [0; 2]) {
                    // Writing to a `Vec` cannot fail.
                    let _ = write!(out, "\\u{unit:04X}");
                }
            }
        }
        rest = characters.as_str();
    }
    out.extend_from_slice(rest.as_bytes());
    out.push(b'"');
}
