//! libpq's password file (`~/.pgpass`) and service file (`~/.pg_service.conf`).

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use super::conninfo::Parameters;

/// Looks up a password in the file at `path`. `wanted` is the host, port, database and user.
pub(super) fn password(path: &Path, wanted: [&str; 4]) -> Option<String> {
    if std::fs::metadata(path).ok()?.permissions().mode() & 0o077 != 0 {
        tracing::warn!(path = %path.display(), "ignoring a password file that others can read; chmod it 0600");
        return None;
    }
    lookup(&std::fs::read_to_string(path).ok()?, wanted)
}

fn lookup(text: &str, wanted: [&str; 4]) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines().filter(|line| !line.starts_with('#'));
    lines.map(fields).find_map(|fields| {
        let password = fields.get(4)?;
        let matches =
            fields.iter().zip(wanted).all(|(field, value)| field == "*" || field == value);
        matches.then(|| password.clone())
    })
}

fn fields(line: &str) -> Vec<String> {
    let (mut fields, mut field) = (Vec::new(), String::new());
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => fields.push(std::mem::take(&mut field)),
            '\\' => field.push(chars.next().unwrap_or('\\')),
            _ => field.push(c),
        }
    }
    fields.push(field);
    fields
}

/// The parameters under `[name]` in the service file at `path`.
pub(super) fn service(path: &Path, name: &str) -> Option<Parameters> {
    let text = std::fs::read_to_string(path).ok()?;
    let mut lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    lines.find(|line| *line == format!("[{name}]"))?;
    let section =
        lines.take_while(|line| !line.starts_with('[')).filter(|line| !line.starts_with('#'));
    let pairs = section.filter_map(|line| line.split_once('='));
    Some(pairs.map(|(name, value)| (name.trim().into(), value.trim().into())).collect())
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_first_matching_line_wins() {
        let text = "# h:*:*:*:no\r\nother:*:*:*:no\r\n\\:\\:1:*:d:u:p\\:w\\\\\r\n*:*:*:*:last\r\n";
        assert_eq!(super::lookup(text, ["::1", "5432", "d", "u"]).unwrap(), "p:w\\");
        assert_eq!(super::lookup(text, ["h", "5432", "d", "u"]).unwrap(), "last");
    }
}
