//! A cursor read from a broker is either refused or sound.
#![no_main]

#[path = "../../src/cursor/mod.rs"]
mod cursor;

use cursor::Cursor;

libfuzzer_sys::fuzz_target!(|input: (i64, Vec<(i64, i64)>, &str)| {
    let (highest, holes, text) = input;
    let holes =
        Vec::from_iter(holes.iter().map(|(first, past)| format!("\"{first}\":{past}"))).join(",");
    for text in [text, &format!(r#"{{"highest":{highest},"highest_id":null,"holes":{{{holes}}}}}"#)]
    {
        let Ok(mut cursor) = serde_json::from_str::<Cursor>(text) else { continue };
        let owed = Vec::from_iter(cursor.pending());
        assert!(owed.iter().all(|(first, past)| first < past && !cursor.covers(*first)));
        assert!(owed.is_sorted_by(|earlier, later| earlier.1 <= later.0));
        assert!(cursor.accept(owed[0].0, uuid::Uuid::nil()) && cursor.covers(owed[0].0));
        cursor.close_gaps(cursor.highest());
        assert!(!cursor.has_gaps());
    }
});
