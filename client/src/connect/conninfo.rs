//! Parsing a connection string, in URL or `key=value` form, into libpq's parameters.
//!
//! A general URL parser cannot do this. libpq's URLs may list several hosts, leave the host out, or
//! have an unescaped `?` or `#` in the password, and a `+` in their query is not a space.
//!
//! Errors never quote any part of the string. One misplaced character can make a piece of the
//! password look like a host, a port or a parameter's name.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

pub(super) type Parameters = BTreeMap<String, String>;

/// Names that frameworks and other drivers use, each with libpq's name for the same parameter.
const ALIASES: [(&str, &str); 9] = [
    ("username", "user"),
    ("database", "dbname"),
    ("ssl-mode", "sslmode"),
    ("sslMode", "sslmode"),
    ("ssl-root-cert", "sslrootcert"),
    ("ApplicationName", "application_name"),
    ("connectTimeout", "connect_timeout"),
    ("channelBinding", "channel_binding"),
    ("socket", "host"),
];

pub(super) fn parse(text: &str) -> Result<Parameters, String> {
    let text = unquote(text.trim());
    let text = text.strip_prefix("jdbc:").unwrap_or(text);
    match text.split_once("://").filter(|(scheme, _)| !scheme.contains(['=', ' '])) {
        Some((scheme, rest)) => match scheme.split('+').next().unwrap_or_default() {
            "postgres" | "postgresql" | "postgis" | "pgsql" | "psql" | "pg" | "ecto" => url(rest),
            _ => Err("the URL does not start with postgres:// or postgresql://".into()),
        },
        None if text.contains('=') => pairs(text),
        None if text.contains(['@', ':', '/']) => {
            Err("the URL does not start with postgres:// or postgresql://".into())
        }
        None => Ok([("dbname".into(), text.into())].into()),
    }
}

/// Removes quotes around the whole string. Docker's `--env-file` leaves them on a value.
fn unquote(text: &str) -> &str {
    let inner = |quote| text.strip_prefix(quote)?.strip_suffix(quote);
    inner('"').or_else(|| inner('\'')).unwrap_or(text)
}

fn url(rest: &str) -> Result<Parameters, String> {
    let mut found = Parameters::new();
    // libpq allows `?` and `#` in a password. But a `?` before the first `:` starts the query, as in
    // `postgres://host?user=a@b`, so that `@` does not end a user name.
    let authority = &rest[..rest.find('/').unwrap_or(rest.len())];
    let login = authority.rfind('@').map(|at| &rest[..at]);
    let login = login.filter(|login| !login.split(':').next().unwrap_or_default().contains('?'));
    if let Some(login) = login {
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        found.insert("user".into(), decode(user)?);
        found.insert("password".into(), decode(password)?);
    }
    let rest = login.map_or(rest, |login| &rest[login.len() + 1..]);
    let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (hosts, dbname) = rest.split_once('/').unwrap_or((rest, ""));
    if login.is_none() && hosts.contains(':') && dbname.contains('@') {
        return Err("the password contains a /, which must be written %2F".into());
    }
    // In `user:pa@ss/word@host`, `ss` would be taken for the host, and would then appear in logs.
    if login.is_some() && dbname.contains('@') {
        return Err("in the password or the database name, write @ as %40 and / as %2F".into());
    }
    let (hosts, ports): (Vec<_>, Vec<_>) = hosts.split(',').map(host_and_port).unzip();
    found.insert("host".into(), decode(&hosts.join(","))?);
    found.insert("port".into(), ports.join(","));
    found.insert("dbname".into(), decode(dbname)?);
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').ok_or("a query parameter in the URL has no =")?;
        insert(&mut found, &decode(name)?, decode(value)?);
    }
    Ok(found)
}

fn host_and_port(text: &str) -> (&str, &str) {
    match text.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((host, rest)) => (host, rest.strip_prefix(':').unwrap_or(rest)),
        None => text.split_once(':').unwrap_or((text, "")),
    }
}

fn decode(text: &str) -> Result<String, String> {
    let decoded = percent_decode_str(text).decode_utf8();
    Ok(decoded.map_err(|_| "a % escape does not decode to UTF-8; write a literal % as %25")?.into())
}

fn pairs(text: &str) -> Result<Parameters, String> {
    let mut found = Parameters::new();
    let mut rest = text;
    while !rest.is_empty() {
        let (name, after) =
            rest.split_once('=').ok_or("expected key=value, but a word is not followed by =")?;
        if name.trim().contains(char::is_whitespace) {
            return Err(
                "a word is not followed by =; put 'quotes' around a value with spaces".into()
            );
        }
        let (value, after) = value(after.trim_start())?;
        insert(&mut found, name.trim(), value);
        rest = after.trim_start();
    }
    Ok(found)
}

/// Reads the value at the start of `text`. Returns it with the rest of the text.
fn value(text: &str) -> Result<(String, &str), String> {
    let quoted = text.starts_with('\'');
    let mut chars = text[usize::from(quoted)..].chars();
    let mut value = String::new();
    loop {
        match chars.next() {
            Some('\\') => value.extend(chars.next()),
            Some('\'') if quoted => break,
            Some(c) if !quoted && c.is_whitespace() => break,
            Some(c) => value.push(c),
            None if quoted => return Err("a quoted value has no closing quote".into()),
            None => break,
        }
    }
    Ok((value, chars.as_str()))
}

/// Stores a parameter under libpq's name for it. `ssl=…` is kept as `sslmode_if_unset`, because an
/// explicit `sslmode` overrides it wherever that stands in the string.
fn insert(found: &mut Parameters, name: &str, value: String) {
    let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
    let (name, value) = match (name, value.as_str()) {
        ("ssl" | "requiressl", "true" | "1") => ("sslmode_if_unset", "require".into()),
        ("ssl", "false" | "0") => ("sslmode_if_unset", "disable".into()),
        ("ssl", _) => ("sslmode_if_unset", value),
        ("sslmode", "no-verify") => ("sslmode", "require".into()),
        ("targetServerType", "primary" | "master") => ("target_session_attrs", "primary".into()),
        _ => (alias.map_or(name, |(_, name)| name), value),
    };
    found.insert(name.into(), value);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn flat(text: &str) -> String {
        let found = parse(text).unwrap().into_iter().filter(|(_, value)| !value.is_empty());
        found.map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn urls_read_as_in_libpq() {
        assert_eq!(flat("postgresql://"), "");
        assert_eq!(flat("postgres://u:p%40?#@h/d"), "dbname=d host=h password=p@?# user=u");
        assert_eq!(flat("postgres://[::1]:1,b/d?port=2"), "dbname=d host=::1,b port=2");
        assert_eq!(flat("postgres://%2Frun%2Fpg/d"), "dbname=d host=/run/pg");
        assert_eq!(flat("postgres://h?user=a@b"), "host=h user=a@b");
    }

    #[test]
    fn pairs_read_as_in_libpq() {
        assert_eq!(flat(r"host = h password='a \'b' user=x\ y"), "host=h password=a 'b user=x y");
        assert_eq!(flat("shop"), "dbname=shop");
    }

    #[test]
    fn frameworks_spellings_are_understood() {
        assert_eq!(
            flat("jdbc:postgresql://h/d?ApplicationName=x"),
            "application_name=x dbname=d host=h"
        );
        assert_eq!(
            flat("\"postgresql+asyncpg://h?ssl=true\"\r\n"),
            "host=h sslmode_if_unset=require"
        );
    }

    proptest! {
        #[test]
        fn no_input_panics_or_is_quoted(text in "(postgres://)?[ab:/@?=&%'\\\\ ,\\[\\]é]{0,12}SECRET[a:/@=' ]{0,6}") {
            if let Err(error) = parse(&text) {
                prop_assert!(!error.contains("SECRET"));
            }
        }
    }
}
