//! Ages and counts, written for people to read.

use std::time::Duration;

/// Writes an age in its two largest units, such as `2h 5m`, or a short one as `1.5s`.
pub(crate) fn age(seconds: f64) -> String {
    if seconds < 10.0 {
        return format!("{seconds:.1}s");
    }
    let text = humantime::format_duration(Duration::from_secs(seconds as u64)).to_string();
    text.split(' ').take(2).collect::<Vec<_>>().join(" ")
}

/// Writes `1 message` or `2 messages`. The noun must form its plural with an s.
pub(crate) fn counted(count: impl Into<i128>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
