//! A cursor read from a broker is either refused or has well-formed ranges.
#![no_main]

#[path = "../../src/cursor/mod.rs"]
mod cursor;

use cursor::Cursor;

libfuzzer_sys::fuzz_target!(|input: (i64, Vec<(i64, i64)>, &str)| {
    let (highest, gaps, text) = input;
    let gaps =
        Vec::from_iter(gaps.iter().map(|(first, past)| format!("\"{first}\":{past}"))).join(",");
    for text in [text, &format!(r#"{{"highest":{highest},"highest_id":null,"holes":{{{gaps}}}}}"#)]
    {
        let Ok(mut cursor) = serde_json::from_str::<Cursor>(text) else { continue };
        let pending = Vec::from_iter(cursor.pending());
        assert!(pending.iter().all(|(first, past)| first < past && !cursor.covers(*first)));
        assert!(pending.is_sorted_by(|earlier, later| earlier.1 <= later.0));
        assert!(cursor.accept(pending[0].0, uuid::Uuid::nil()) && cursor.covers(pending[0].0));
        cursor.close_gaps(cursor.highest());
        assert!(!cursor.has_gaps());
    }
});
