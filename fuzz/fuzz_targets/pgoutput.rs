//! No message from a server makes the decoder panic, and bytes after one change nothing.
#![no_main]

#[path = "../../src/postgres/pgoutput.rs"]
mod pgoutput;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    for message in [bytes, &[&b"w"[..], &[0; 24], bytes].concat()] {
        if let Ok(frame) = pgoutput::decode(message) {
            assert_eq!(pgoutput::decode(&[message, b"more"].concat()).unwrap(), frame);
        }
    }
});
