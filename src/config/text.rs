//! Turning a file's bytes into text.

use encoding_rs::UTF_8;

/// Decodes UTF-8, or UTF-16 with a byte order mark, which Windows PowerShell and Notepad write.
/// The mark is removed. The error names the first line that cannot be decoded.
pub(crate) fn decode_text(bytes: &[u8]) -> Result<String, String> {
    match UTF_8.decode(bytes) {
        (text, _, false) => Ok(text.trim_start_matches('\u{feff}').into()),
        // `echo >> file` leaves half a character at the end of UTF-16 text.
        (_, encoding, true) if encoding != UTF_8 && bytes.len() % 2 == 1 => {
            decode_text(&bytes[..bytes.len() - 1])
        }
        (text, encoding, true) => {
            let valid = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default();
            Err(format!("line {} is not {}", valid.split('\n').count(), encoding.name()))
        }
    }
}
