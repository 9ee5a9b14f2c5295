//! The rules for the files in `migrations/`. `docs/upgrading.md` gives the reasons.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Db, scratch};

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("migrations").join(name)
}

fn read(name: &str) -> String {
    std::fs::read_to_string(path(name)).unwrap()
}

/// The SQL files in a directory of `migrations/`, sorted, each with the directory in front.
fn sql_files(directory: &str) -> Vec<String> {
    let names = std::fs::read_dir(path(directory)).unwrap().map(|file| file.unwrap().file_name());
    let names = names.map(|name| format!("{directory}{}", name.display()));
    let mut names = Vec::from_iter(names.filter(|name| name.ends_with(".sql")));
    names.sort();
    names
}

fn sha256(file: &Path) -> String {
    let output = Command::new("sha256sum").arg(file).output().unwrap();
    assert!(output.status.success(), "cannot read {file:?}");
    String::from_utf8_lossy(&output.stdout[..64]).into()
}

#[test]
fn a_migration_never_changes() {
    let (recorded, names) = (read("SHA256SUMS"), sql_files(""));
    for name in &names {
        let line = format!("{}  {name}", sha256(&path(name)));
        let Some(frozen) = recorded.lines().find(|line| line.ends_with(name)) else {
            panic!("migrations/{name} is new. Add this line to migrations/SHA256SUMS:\n{line}");
        };
        assert!(
            line == frozen,
            "migrations/{name} has changed, but a database that has applied it will not apply it \
             again. Undo the change. To change a table, add a migration. To change a function or \
             a view, edit migrations/definitions/. See docs/upgrading.md."
        );
    }
    assert_eq!(recorded.lines().count(), names.len(), "a migration has been deleted");
}

/// Definitions reach an existing database only when the schema's version rises. So the newest
/// migration, which is itself frozen, names their checksum. Comment lines do not count.
#[tokio::test]
async fn a_change_of_the_definitions_comes_with_a_new_version() {
    let script = Db::empty().await.run("migrate --print").await;
    let definitions = &script
        [script.find("\n-- definitions/").unwrap()..script.find("\n-- steps/finish").unwrap()];
    let is_code = |line: &&str| !line.is_empty() && !line.starts_with("--");
    let code = Vec::from_iter(definitions.lines().map(str::trim).filter(is_code)).join("\n");
    let directory = scratch();
    let file = directory.path().join("definitions");
    std::fs::write(&file, code).unwrap();
    let (line, migrations) = (format!("-- Definitions: {}", sha256(&file)), sql_files(""));
    assert!(
        read(migrations.last().unwrap()).contains(&line),
        "migrations/definitions/ has changed since version {0}, and a database at that version \
         would never get the change. Add migrations/{1:04}_NAME.sql, list it in \
         src/postgres/migrate/script.rs, and put this line in it (it needs nothing else):\n{line}",
        migrations.len(),
        migrations.len() + 1
    );
}

#[tokio::test]
async fn every_file_is_applied_and_migrations_are_numbered_in_order() {
    let script = Db::empty().await.run("migrate --print").await;
    let start = |name: &str| {
        let found = script.find(&format!("\n-- {}\n", name.trim_end_matches(".sql")));
        found.unwrap_or_else(|| panic!("add migrations/{name} to src/postgres/migrate/script.rs"))
    };
    let mut last = 0;
    for (version, name) in (1..).zip(sql_files("")) {
        assert!(name.starts_with(&format!("{version:04}_")), "{name} should be number {version}");
        assert!(start(&name) > last, "{name} is out of order in src/postgres/migrate/script.rs");
        last = start(&name);
    }
    assert!(sql_files("definitions/").iter().all(|name| start(name) > last));
}

#[test]
fn nothing_is_defined_twice() {
    let text = String::from_iter(sql_files("definitions/").iter().map(|name| read(name)));
    let mut seen = HashSet::new();
    for definition in text.split("\nCREATE ").skip(1) {
        let signature = definition.split([')', '\n']).next().unwrap();
        assert!(signature.starts_with("OR REPLACE "), "CREATE {signature} cannot run twice");
        assert!(seen.insert(signature), "CREATE {signature} appears twice");
    }
}

#[tokio::test]
async fn the_readme_describes_every_column() {
    let columns =
        "SELECT relname::text, attname::text FROM pg_class c JOIN pg_attribute ON attrelid = c.oid
                   WHERE relnamespace = 'courier'::regnamespace AND relkind IN ('r', 'p')
                     AND NOT relispartition AND attnum > 0 AND NOT attisdropped";
    let readme = read("README.md");
    for row in Db::new().await.client.query(columns, &[]).await.unwrap() {
        let (table, column): (&str, &str) = (row.get(0), row.get(1));
        let section = readme.split("\n### ").find(|text| text.starts_with(&format!("{table}\n")));
        assert!(
            section.is_some_and(|section| section.contains(&format!("`{column}`"))),
            "describe {table}.{column} in migrations/README.md"
        );
    }
}
