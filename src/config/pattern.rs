//! Patterns that select channels and message types.

use globset::{GlobBuilder, GlobMatcher};

/// Far more bytes than a channel or a type can have, and far fewer than globset can compile.
const LONGEST_TEXT: usize = 16 << 10;

/// A compiled pattern. `*` matches any text, `/` and newlines included. Every other character
/// matches only itself.
#[derive(Clone, Debug)]
pub(crate) struct Pattern(Option<GlobMatcher>);

impl Pattern {
    /// Every text is a valid pattern. One that is too long to match any channel or type is not
    /// compiled, because globset panics on a huge one.
    pub(crate) fn new(pattern: &str) -> Self {
        if pattern.bytes().filter(|byte| *byte != b'*').count() > LONGEST_TEXT {
            return Self(None);
        }
        // To globset `**` means "any directories", so a run of stars is reduced to one.
        let mut characters = Vec::from_iter(pattern.chars());
        characters.dedup_by(|a, b| (*a, *b) == ('*', '*'));
        let literals =
            Vec::from_iter(String::from_iter(characters).split('*').map(globset::escape));
        let glob = GlobBuilder::new(&literals.join("*")).backslash_escape(false).build();
        Self(Some(glob.expect("every special character but * is escaped").compile_matcher()))
    }

    /// Whether the pattern matches the whole of `text`.
    pub(crate) fn matches(&self, text: &str) -> bool {
        self.0.as_ref().is_some_and(|glob| glob.is_match(text))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::{LONGEST_TEXT, Pattern};

    fn matches(pattern: &str, text: &str) -> bool {
        Pattern::new(pattern).matches(text)
    }

    /// The definition of a pattern, written to be obvious rather than fast.
    fn by_definition(pattern: &[u8], text: &[u8]) -> bool {
        match pattern {
            [] => text.is_empty(),
            [b'*', rest @ ..] => (0..=text.len()).any(|at| by_definition(rest, &text[at..])),
            [byte, rest @ ..] => text.first() == Some(byte) && by_definition(rest, &text[1..]),
        }
    }

    #[test]
    fn only_the_star_is_special() {
        assert!(
            matches("orders:*", "orders:") && matches("*", "a\nb") && matches("a*b*c", "a.b.b.c")
        );
        assert!(
            !matches("a*a", "a")
                && !matches("a?", "ab")
                && !matches("a*b*c", "acb")
                && !matches("a", "ab")
        );
        for text in ["", "[a-z]", "[!a]", "{a,b}", "a\\", "é?", "a/../b/", "]["] {
            assert!(matches(text, text) && matches("*", text) && !matches(text, "a"), "{text}");
        }
        assert!(matches("a/**/b", "a/x/y/b") && !matches("a/**/b", "a/b") && !matches("**/a", "a"));
    }

    #[test]
    fn a_pattern_of_any_length_is_accepted() {
        assert!(matches(&"*".repeat(1 << 20), "a"));
        assert!(!matches(&"?*".repeat(LONGEST_TEXT), "a"));
        assert!(!matches(&"a*".repeat(1 << 20), "a"));
    }

    proptest! {
        #[test]
        fn it_agrees_with_the_definition(
            pattern in r"[*]?[a*/.é\n?\[\]{},!\\^-]{0,6}",
            filler in r"[a/.é\n\\]{0,2}",
            other in r"[a/.é\n]{0,4}",
        ) {
            let compiled = Pattern::new(&pattern);
            for text in [pattern.replace('*', &filler), pattern.replace("*/", ""), other] {
                let expected = by_definition(pattern.as_bytes(), text.as_bytes());
                prop_assert_eq!(compiled.matches(&text), expected, "{:?}", text);
            }
        }
    }
}
