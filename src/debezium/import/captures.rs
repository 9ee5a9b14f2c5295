//! The `[captures.NAME]` sections: which tables, and which of their columns.

use std::collections::BTreeMap;

use toml::{Table, Value};

use super::connector::Connector;
use super::patterns::{from_regex, with_schema};
use crate::config::Pattern;

pub(super) struct Selection {
    pub(super) tables: Vec<String>,
    except: Vec<String>,
}

/// What one of the connector's settings says about one column.
struct Rule {
    /// A pattern of the tables that it is for.
    tables: String,
    column: String,
    /// `include`, `exclude`, or a mask.
    how: &'static str,
}

/// The patterns for the setting `<what>.include.list` or `<what>.exclude.list`, which had other names once.
fn list(connector: &mut Connector, what: &str, is_include: bool, otherwise: &str) -> Vec<String> {
    let names =
        if is_include { ["include.list", "whitelist"] } else { ["exclude.list", "blacklist"] };
    names
        .iter()
        .flat_map(|name| patterns(connector, &format!("{what}.{name}"), otherwise))
        .collect()
}

/// `otherwise` says what it means if an expression cannot be translated.
fn patterns(connector: &mut Connector, name: &str, otherwise: &str) -> Vec<String> {
    let mut patterns = Vec::new();
    for regex in connector.take_list(name) {
        match from_regex(&regex) {
            Some(found) => patterns.extend(found),
            None => connector.not_carried(
                name,
                format_args!("{regex} cannot be written with * alone; {otherwise}"),
            ),
        }
    }
    patterns
}

pub(super) fn selection(connector: &mut Connector) -> Selection {
    let is_limited =
        ["table.include.list", "table.whitelist"].iter().any(|name| connector.has(name));
    let is_limited_by_schema =
        ["schema.include.list", "schema.whitelist"].iter().any(|name| connector.has(name));
    let schemas = list(connector, "schema", true, "add those schemas to tables");
    let mut tables = Vec::from_iter(
        list(connector, "table", true, "add those tables to tables").into_iter().map(with_schema),
    );
    tables = match (is_limited, is_limited_by_schema) {
        (false, false) => vec!["*.*".into()],
        (true, false) => tables,
        (false, true) => schemas.iter().map(|schema| format!("{schema}.*")).collect(),
        (true, true) => tables
            .iter()
            .flat_map(|table| schemas.iter().filter_map(|schema| within(table, schema)))
            .collect(),
    };
    let mut except = Vec::from_iter(
        list(connector, "table", false, "add those tables to except").into_iter().map(with_schema),
    );
    except.extend(
        list(connector, "schema", false, "add those schemas to except")
            .iter()
            .map(|schema| format!("{schema}.*")),
    );
    if connector
        .take("publication.autocreate.mode")
        .is_some_and(|mode| mode.eq_ignore_ascii_case("disabled"))
    {
        let why = "pgcourier does not read that publication; IF IT LEAVES OUT TABLES, COLUMNS OR ROWS, THOSE ARE NOW PUBLISHED";
        connector.not_carried("publication.autocreate.mode", why);
    }
    if tables != ["*.*"] || !except.is_empty() || !connector.names_starting("column.").is_empty() {
        connector.note("to do: check the case of each table and column below; Debezium ignores it, and pgcourier does not");
    }
    Selection { tables, except }
}

/// The part of the pattern `table` that is in the schemas that `schema` matches.
fn within(table: &str, schema: &str) -> Option<String> {
    let (own, name) = table.split_once('.')?;
    match (Pattern::new(schema).matches(own), Pattern::new(own).matches(schema)) {
        (true, _) => Some(table.into()),
        (_, is_wider) => is_wider.then(|| format!("{schema}.{name}")),
    }
}

fn rules(connector: &mut Connector) -> Vec<Rule> {
    let exposed = "THOSE COLUMNS ARE PUBLISHED IN CLEAR until you name them";
    let mut named = vec![
        ("column.include.list".to_owned(), "include", list(connector, "column", true, exposed)),
        ("column.exclude.list".to_owned(), "exclude", list(connector, "column", false, exposed)),
    ];
    for name in connector.names_starting("column.mask.") {
        let is_hash = name.starts_with("column.mask.hash.");
        // The setting's name has the salt.
        let shown = if is_hash { "column.mask.hash.…" } else { &name };
        let regexes = connector.take_list(&name);
        let translated = Vec::from_iter(
            regexes
                .iter()
                .map(|regex| from_regex(regex).unwrap_or_else(|| vec![format!("{regex}*")])),
        );
        named.push((shown.into(), if is_hash { "hash" } else { "redact" }, translated.concat()));
        match is_hash {
            true => connector.not_carried(shown, "the columns are hashed, but with HMAC-SHA256, so their values will differ; set MASK_KEY"),
            false if name != "column.mask.with.8.chars" => connector.not_carried(shown, "the columns are redacted, but with 8 asterisks"),
            false => {}
        }
    }
    let mut rules = Vec::new();
    for (name, how, patterns) in named {
        for pattern in patterns {
            match pattern.rsplit_once('.') {
                Some((_, "*")) if how == "include" => {}
                Some((tables, column)) if !column.contains('*') => rules.push(Rule {
                    tables: with_schema(tables.into()),
                    column: column.into(),
                    how,
                }),
                _ => connector.not_carried(
                    &name,
                    format_args!(
                        "{pattern} is a pattern, and columns go by their names; {exposed}"
                    ),
                ),
            }
        }
    }
    rules
}

/// One section for the tables in general, and one for each table or pattern that has rules of its own.
pub(super) fn sections(
    connector: &mut Connector,
    name: &str,
    selection: Selection,
    outbox: Option<Table>,
) -> Vec<(String, Table)> {
    let mut shared =
        Table::from_iter([("via".into(), "logical".into()), ("store".into(), "text".into())]);
    shared.insert("backfill".into(), backfills(connector, outbox.is_some()).into());
    let rules = if outbox.is_some() { Vec::new() } else { rules(connector) };
    if outbox.is_some() {
        for name in connector.names_starting("column.") {
            connector.take_secret(&name);
            connector.not_carried(
                name.split(".with.salt.").next().unwrap_or_default(),
                "only the columns that have a role or a header are read from an outbox",
            );
        }
        if !matches!(&selection.tables[..], [only] if !only.contains('*')) {
            connector.note("to do: every table below is taken for an outbox; give any that is not one a section and a sink of its own");
        }
    }
    shared.extend(outbox.unwrap_or_default());
    let any = |patterns: &[String], table: &str| {
        patterns.iter().any(|pattern| Pattern::new(pattern).matches(table))
    };
    let is_selected = |table: &str| any(&selection.tables, table) && !any(&selection.except, table);
    let is_general = |rule: &Rule| {
        selection.tables.iter().all(|table| Pattern::new(&rule.tables).matches(table))
    };

    // The tables of each section, and its rules. A rule that is partly within the selection is for all of it.
    let mut own: BTreeMap<&str, Vec<&Rule>> = BTreeMap::new();
    let mut general = Vec::new();
    for rule in &rules {
        let inside = Vec::from_iter(
            selection.tables.iter().filter(|table| Pattern::new(&rule.tables).matches(table)),
        );
        match is_selected(&rule.tables) {
            _ if is_general(rule) => general.push(rule),
            true => _ = own.insert(&rule.tables, Vec::new()),
            false if !rule.tables.contains('*') => {}
            false if rule.how != "include" => {
                let Rule { tables, column, .. } = rule;
                connector.note(format!("to do: check {column}, which is private in every table here, and only in {tables} for Debezium"));
                general.push(rule)
            }
            false => own.extend(inside.into_iter().map(|table| (&**table, Vec::new()))),
        }
    }
    for (table, own) in &mut own {
        let is_for_all = |rule: &Rule| general.iter().any(|it| std::ptr::eq(*it, rule));
        own.extend(
            rules
                .iter()
                .filter(|rule| is_for_all(rule) || Pattern::new(&rule.tables).matches(table)),
        );
    }
    let section = |tables: Vec<&str>, except: Vec<&str>, rules: &[&Rule]| {
        let mut table = shared.clone();
        table.insert("tables".into(), tables.into());
        table.extend((!except.is_empty()).then(|| ("except".into(), except.into())));
        table.extend(column_keys(rules));
        table
    };
    let except = || selection.except.iter().map(String::as_str);
    // A section that names a table takes precedence anyway, but one with a pattern does not.
    let narrower = |than: &str| {
        Vec::from_iter(
            own.keys().copied().filter(|it| *it != than && Pattern::new(than).matches(it)),
        )
    };
    let rest = Vec::from_iter(
        selection.tables.iter().map(String::as_str).filter(|table| !own.contains_key(table)),
    );
    let mut sections = Vec::new();
    if !rest.is_empty() || own.is_empty() {
        let taken = own.keys().copied().filter(|it| it.contains('*'));
        sections.push((
            format!("captures.{name}"),
            section(rest, except().chain(taken).collect(), &general),
        ));
    }
    for (number, (table, rules)) in own.iter().enumerate() {
        let except = if table.contains('*') {
            except().chain(narrower(table)).collect()
        } else {
            Vec::new()
        };
        sections
            .push((format!("captures.{name}-{}", number + 1), section(vec![table], except, rules)));
    }
    if !rules.is_empty() {
        connector
            .note("to do: run pgcourier doctor, which lists the private columns that no table has");
    }
    if rules.iter().any(|rule| rule.how == "include") {
        connector.note("to do: add each table's key to its include list; a table without such a list has all its columns published");
    }
    sections
}

fn column_keys(rules: &[&Rule]) -> Table {
    let mut keys = Table::new();
    for how in ["include", "exclude"] {
        let columns =
            Vec::from_iter(rules.iter().filter(|rule| rule.how == how).map(|rule| &*rule.column));
        keys.extend((!columns.is_empty()).then(|| (how.into(), columns.into())));
    }
    let masks = rules.iter().filter(|rule| matches!(rule.how, "hash" | "redact"));
    let masks = Table::from_iter(masks.map(|rule| (rule.column.clone(), rule.how.into())));
    keys.extend(
        rules
            .iter()
            .any(|rule| rule.how == "hash")
            .then(|| ("mask_key".into(), "${MASK_KEY}".into())),
    );
    keys.extend((!masks.is_empty()).then(|| ("mask".into(), Value::Table(masks))));
    keys
}

fn backfills(connector: &mut Connector, is_outbox: bool) -> bool {
    let mode = connector.take("snapshot.mode").map_or("initial".into(), |mode| mode.to_lowercase());
    if matches!(&*mode, "never" | "no_data" | "schema_only") {
        return false;
    }
    if !matches!(&*mode, "initial" | "exported") {
        connector.not_carried(
            "snapshot.mode",
            "it is taken for initial: each table is backfilled once, and its changes follow",
        );
    }
    connector.note(match is_outbox {
        true => {
            "to do: set backfill = true only if the events that the outbox has now were never sent"
        }
        false => "to do: set backfill = false if the topics already have the tables' rows",
    });
    !is_outbox
}
