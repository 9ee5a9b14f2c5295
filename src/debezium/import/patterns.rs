//! Debezium's regular expressions as our patterns, where they can be that.

/// An expression with more alternatives than this is not translated.
const MAX_PATTERNS: usize = 2000;
/// The ways of writing "any name".
const WILDCARDS: [&str; 6] = [".*", ".+", r"\w+", r"\w*", "[^.]+", "[^.]*"];

/// The patterns that together match what `regex` does. A dot that is not escaped is taken to mean a dot.
pub(super) fn from_regex(regex: &str) -> Option<Vec<String>> {
    let mut rest = regex.strip_prefix('^').unwrap_or(regex);
    rest = rest.strip_suffix('$').filter(|shorter| !shorter.ends_with('\\')).unwrap_or(rest);
    alternatives(&mut rest, 0).filter(|_| rest.is_empty())
}

/// Reads up to a closing parenthesis or the end.
fn alternatives(rest: &mut &str, depth: usize) -> Option<Vec<String>> {
    let (mut finished, mut current) = (Vec::new(), vec![String::new()]);
    while !rest.is_empty() && !rest.starts_with(')') {
        let choices = if let Some(after) =
            WILDCARDS.iter().find_map(|wildcard| rest.strip_prefix(wildcard))
        {
            *rest = after;
            vec!["*".into()]
        } else {
            match next(rest)? {
                '|' => {
                    finished.append(&mut std::mem::replace(&mut current, vec![String::new()]));
                    continue;
                }
                '(' if depth < 16 => {
                    *rest = rest.strip_prefix("?:").unwrap_or(rest);
                    let inner = alternatives(rest, depth + 1)?;
                    next(rest).map(|_| inner)?
                }
                '\\' => vec![next(rest).filter(|c| !c.is_alphanumeric() && *c != '*')?.into()],
                c if "([]{}?*+^$".contains(c) => return None,
                c => vec![c.into()],
            }
        };
        if finished.len() + current.len() * choices.len() > MAX_PATTERNS {
            return None;
        }
        current = match &choices[..] {
            [only] => current.into_iter().map(|start| start + only).collect(),
            _ => current
                .iter()
                .flat_map(|start| choices.iter().map(move |end| format!("{start}{end}")))
                .collect(),
        };
    }
    finished.append(&mut current);
    Some(finished)
}

fn next(rest: &mut &str) -> Option<char> {
    let mut characters = rest.chars();
    let first = characters.next();
    *rest = characters.as_str();
    first
}

/// `pattern`, which matches `schema.table`, with a dot in it. Without one, ours would be in `public`.
pub(super) fn with_schema(pattern: String) -> String {
    match pattern.strip_suffix('*') {
        _ if pattern.contains('.') => pattern,
        // `shop.*` is nearly always meant as all of that schema.
        Some(schema) if !schema.contains('*') && !schema.is_empty() => format!("{schema}.*"),
        _ => format!("*.{pattern}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expression_is_translated_exactly_or_not_at_all() {
        let translated = |regex| {
            from_regex(regex).map(|all| Vec::from_iter(all.into_iter().map(with_schema)).join(" "))
        };
        for (regex, patterns) in [
            ("public.orders", "public.orders"),
            (r"^shop\.(a|b_(?:x|y))$", "shop.a shop.b_x shop.b_y"),
            (r"t_.*\.orders|a\.(.*)", "t_*.orders a.*"),
            ("public.*", "public.*"),
            (".*", "*.*"),
        ] {
            assert_eq!(translated(regex).as_deref(), Some(patterns));
        }
        for regex in [r"a\.t\d+", "a.b?", "a.[ab]", "(a", "a)", "a.(?!b).*", "a.(b)*"] {
            assert_eq!(translated(regex), None, "{regex}");
        }
    }
}
