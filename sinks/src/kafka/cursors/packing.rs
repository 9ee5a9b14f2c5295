//! Lossless compression for text that is mostly a list of rising numbers, as a long position is.
//!
//! The text is read as pairs of a separator and the number after it. Each pair becomes a varint with
//! the difference from the number before, and one bit that says whether the separator follows. It is
//! left out if it is the same as two pairs earlier. So in `"1041":1042,"1044":1045`, each further gap
//! takes two bytes. The last pair holds the end of the text, and its number means nothing.

/// With this many digits, a difference and its two extra bits fit in 64 bits.
const MAX_DIGITS: usize = 18;
/// Longer separators are always written, so that a few damaged bytes cannot unpack to gigabytes.
const MAX_REPEATED: usize = 8;

pub(super) fn pack(text: &str) -> Vec<u8> {
    let (mut rest, mut packed) = (text.as_bytes(), Vec::new());
    let (mut previous, mut separators) = (0, [&b""[..]; 2]);
    loop {
        let length = rest.iter().position(u8::is_ascii_digit).unwrap_or(rest.len());
        let separator;
        (separator, rest) = rest.split_at(length);
        let is_last = rest.is_empty();
        let number = take_number(&mut rest);
        let difference = number - previous;
        let zigzag = ((difference << 1) ^ (difference >> 63)) as u64;
        let is_written = separator != separators[0] || separator.len() > MAX_REPEATED;
        put_varint(&mut packed, (zigzag << 1) | u64::from(is_written));
        if is_written {
            put_varint(&mut packed, separator.len() as u64);
            packed.extend(separator);
        }
        if is_last {
            return packed;
        }
        (previous, separators) = (number, [separators[1], separator]);
    }
}

/// Returns `None` if `packed` is damaged.
pub(super) fn unpack(mut packed: &[u8]) -> Option<String> {
    let (mut text, mut number, mut separators) = (Vec::new(), 0_i64, [&b""[..]; 2]);
    loop {
        let pair = take_varint(&mut packed)?;
        let separator = if pair & 1 == 1 {
            let length = take_varint(&mut packed)?.try_into().ok()?;
            packed.split_off(..length)?
        } else {
            Some(separators[0]).filter(|repeated| repeated.len() <= MAX_REPEATED)?
        };
        text.extend_from_slice(separator);
        if packed.is_empty() {
            return String::from_utf8(text).ok();
        }
        let zigzag = pair >> 1;
        number = number.checked_add((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64))?;
        text.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
        separators = [separators[1], separator];
    }
}

/// A leading zero is a number by itself, so that printing the numbers gives the same digits.
fn take_number(text: &mut &[u8]) -> i64 {
    let mut number = 0;
    for _ in 0..MAX_DIGITS {
        let [digit @ b'0'..=b'9', rest @ ..] = *text else { break };
        (number, *text) = (number * 10 + i64::from(digit - b'0'), rest);
        if number == 0 {
            break;
        }
    }
    number
}

fn put_varint(bytes: &mut Vec<u8>, mut value: u64) {
    while value >= 0x80 {
        bytes.push(value as u8 | 0x80);
        value >>= 7;
    }
    bytes.push(value as u8);
}

fn take_varint(bytes: &mut &[u8]) -> Option<u64> {
    let mut value = 0;
    for shift in (0..u64::BITS).step_by(7) {
        let byte = *bytes.split_off_first()?;
        value |= u64::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_gap_takes_two_bytes() {
        let gaps = (0..1000).map(|n| (1_i64 << 48) + 3 * n);
        let text = String::from_iter(gaps.map(|start| format!("\"{start}\":{},", start + 1)));
        assert!(pack(&text).len() < 2050, "{}", pack(&text).len());
    }

    /// Stored positions must stay readable.
    #[test]
    fn the_encoding_does_not_change() {
        assert_eq!(pack("a1,3,2,40é"), b"\x05\x01a\x09\x01,\x03\x01,\x98\x01\x9f\x01\x02\xc3\xa9");
    }

    proptest! {
        #[test]
        fn any_text_survives(text in "([0-9]{0,40}|0|[\":,]{1,2}|separator|\\PC){0,30}") {
            prop_assert_eq!(unpack(&pack(&text)), Some(text));
        }

        #[test]
        fn damage_causes_no_panic(bytes: Vec<u8>) {
            unpack(&bytes);
        }
    }
}
