//! A random table, and random statements on it.

use std::collections::BTreeMap;

use fastrand::Rng;

use super::types::{Type, literal, text};

/// How a table's rows are identified. `k` is a number that a statement finds rows by.
const LAYOUTS: [(&str, &str); 6] = [
    (", PRIMARY KEY (k))", ""),
    (", PRIMARY KEY (label, k, at))", "ALTER TABLE $t REPLICA IDENTITY FULL"),
    (", PRIMARY KEY (label))", ""),
    (", UNIQUE (at, k))", "ALTER TABLE $t REPLICA IDENTITY USING INDEX $t_at_k_key"),
    (
        ", PRIMARY KEY (k)) PARTITION BY HASH (k)",
        "CREATE TABLE $t_0 PARTITION OF $t FOR VALUES WITH (MODULUS 2, REMAINDER 0);
         CREATE TABLE $t_1 PARTITION OF $t FOR VALUES WITH (MODULUS 2, REMAINDER 1)",
    ),
    (")", ""),
];

pub struct Table {
    pub name: String,
    layout: usize,
    columns: Vec<(String, Type)>,
    /// Each column's later name.
    pub renamed: BTreeMap<String, String>,
    /// Gives new values of `k`, and new column names.
    counter: u32,
}

impl Table {
    pub const LAYOUTS: usize = LAYOUTS.len();

    /// The table, and the SQL that creates it.
    pub fn create(name: String, layout: usize, random: &mut Rng) -> (Self, String) {
        let mut table =
            Self { name, layout, columns: Vec::new(), renamed: BTreeMap::new(), counter: 0 };
        let columns = String::from_iter(
            (0..random.u8(2..14)).map(|_| format!(", {}", table.add_column(random))),
        );
        let (ending, then) = LAYOUTS[layout];
        let sql = format!(
            "CREATE TABLE $t (k integer NOT NULL, label text NOT NULL, at timestamptz NOT NULL{columns}{ending}; {then}"
        );
        let sql = sql.replace("$t", &table.name);
        (table, sql)
    }

    pub fn has_key(&self) -> bool {
        self.layout != LAYOUTS.len() - 1
    }

    fn next(&mut self) -> u32 {
        self.counter += 1;
        self.counter
    }

    fn new_name(&mut self, random: &mut Rng) -> String {
        format!("{}{}", random.choice(["c", "Two words", "é'%s", "a\"b\\"]).unwrap(), self.next())
    }

    fn add_column(&mut self, random: &mut Rng) -> String {
        let (name, kind) = (self.new_name(random), Type::random(random));
        let definition = format!("{} {}", identifier(&name), kind.sql());
        self.columns.push((name, kind));
        definition
    }

    /// Values for `k`, `label` and `at` that no row has.
    fn new_key(&mut self, random: &mut Rng) -> String {
        let k = self.next();
        // Some are too long for a channel.
        let padding = "x".repeat(if random.u8(..30) == 0 { 1100 } else { 0 });
        let label = literal(&format!("{k}:{}{padding}", text(random)));
        format!("{k}, {label}, '2020-01-01 00:00:00.{k}+03'::timestamptz")
    }

    pub fn insert(&mut self, count: u8, random: &mut Rng) -> String {
        let rows = Vec::from_iter((0..count).map(|_| {
            let values = String::from_iter(
                self.columns.iter().map(|(_, kind)| format!(", {}", kind.value(random))),
            );
            format!("({}{values})", self.new_key(random))
        }));
        format!("INSERT INTO {} VALUES {}", self.name, rows.join(", "))
    }

    pub fn change_rows(&mut self, random: &mut Rng) -> String {
        let (name, k) = (self.name.clone(), random.u32(..=self.counter));
        let (column, kind) = random.choice(&self.columns).unwrap();
        match random.u8(..10) {
            0..3 => self.insert(random.u8(1..5), random),
            3 => format!("DELETE FROM {name} WHERE k BETWEEN {k} AND {k} + 2"),
            4 => format!(
                "UPDATE {name} SET (k, label, at) = ({}) WHERE k = {k}",
                self.new_key(random)
            ),
            _ => format!(
                "UPDATE {name} SET {} = {} WHERE k BETWEEN {k} AND {k} + 5",
                identifier(column),
                kind.value(random)
            ),
        }
    }

    /// DDL that changes rows is followed by an update of all of them, since it is not published itself.
    pub fn alter(&mut self, random: &mut Rng) -> String {
        let (name, at) = (self.name.clone(), random.usize(..self.columns.len()));
        let column = identifier(&self.columns[at].0);
        match random.u8(..12) {
            0..3 => format!("ALTER TABLE {name} ADD {}", self.add_column(random)),
            3..5 if self.columns.len() > 1 => {
                self.columns.remove(at);
                format!("ALTER TABLE {name} DROP {column}")
            }
            5..8 => {
                let new = self.new_name(random);
                self.renamed
                    .insert(std::mem::replace(&mut self.columns[at].0, new.clone()), new.clone());
                format!("ALTER TABLE {name} RENAME {column} TO {}", identifier(&new))
            }
            8..10 if self.has_key() => {
                self.columns[at].1 = Type::named("text");
                format!(
                    "ALTER TABLE {name} ALTER {column} TYPE text USING {column}::text; UPDATE {name} SET {column} = {column} || ''"
                )
            }
            10 => format!("TRUNCATE {name}"),
            _ => format!("VACUUM FULL {name}"),
        }
    }
}

fn identifier(name: &str) -> String {
    format!("\"{}\"", name.replace('"', "\"\""))
}
