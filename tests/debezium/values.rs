//! Tables with a column of every type, and seeded random values at each type's edges.

use fastrand::Rng;

use crate::capture::random::types::{literal, text};

pub const TYPE_DEFINITIONS: &str = "
    CREATE EXTENSION hstore; CREATE EXTENSION citext; CREATE EXTENSION ltree;
    CREATE TYPE mood AS ENUM ('ok', 'a \"b\"', 'NULL'); CREATE TYPE pair AS (n integer, note text);
    CREATE DOMAIN amount AS numeric(12, 3); CREATE DOMAIN price AS amount; CREATE DOMAIN words AS text[];
    CREATE DOMAIN moment AS timestamp(2); CREATE DOMAIN code AS varchar(40); CREATE DOMAIN document AS jsonb";

/// Each type with two lists of values, separated by `|`. `?` stands for random text, and `#` for a random
/// integer. Debezium gets those of the second list right only from the WAL, and outside arrays. In some modes it
/// sends null for them, so they are not for `NOT NULL` columns either.
const TYPES: &[(&str, &str, &str)] = &[
    ("boolean", "t|f", ""),
    ("smallint", "-32768|0|32767", ""),
    ("integer", "#|-#|-2147483648", ""),
    ("bigint", "-9223372036854775808|9223372036854775807|#", ""),
    ("oid", "#|4294967295", ""),
    ("real", "NaN|-Infinity|1e-45|3.4e38|#.#|0.001|1e7", ""),
    ("double precision", "Infinity|5e-324|1.7976931348623157e308|0.#|#e15|-#e-9|0", ""),
    ("numeric", "0.000|#.#|1e300|-1e-300|#00|-128|128|-#.10", ""),
    ("numeric(10, 2)", "0|-0.01|99999999.99|#.#|-1.28", ""),
    ("numeric(38)", "-99999999999999999999999999999999999999|#|255", ""),
    ("price", "#.5|0", ""),
    ("money", "1.25|-1|0", "#.25|-92233720368547758.08"),
    ("text", "?|NULL||\\N", ""),
    ("varchar(40)", "?", ""),
    ("code", "?", ""),
    ("char(30)", "?", ""),
    ("\"char\"", "a|Z", ""),
    ("citext", "?", ""),
    ("bytea", "\\x|\\x00ff5c|\\xfbefff", ""),
    ("bit(1)", "0|1", ""),
    ("bit(17)", "00000000000000000|10000000100000001|00000000000000110", ""),
    ("varbit", "|101|000000001|111111111", ""),
    ("uuid", "00000000-0000-0000-0000-000000000000|A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", ""),
    (
        "date",
        "2024-02-29|1969-12-31|1600-01-01|9999-12-31",
        "infinity|-infinity|0044-03-15 BC|0001-01-01",
    ),
    ("time", "00:00|23:59:59.999|01:02:03.4", "00:00:00.#"),
    ("time(3)", "00:00|23:59:59.999|01:02:03.#", ""),
    ("timetz", "12:00+15:59|01:02:03-03|00:00+00", "01:02:03.#+05:45"),
    (
        "timestamp",
        "2024-02-29 23:59:59.#|1969-12-31 23:59:59.999999|1700-01-01",
        "infinity|-infinity|0044-03-15 10:00 BC|12000-01-01",
    ),
    ("timestamp(3)", "2024-02-29 23:59:59.#|1969-12-31 23:59:59.999", "infinity|-infinity"),
    ("moment", "2024-02-29 23:59:59.#", ""),
    (
        "timestamptz",
        "2024-03-31 02:30:00.#+02|1900-01-01 12:00+05:45|2020-01-01 00:00+00|infinity",
        "-infinity|0044-03-15 BC|12020-01-01",
    ),
    ("timestamptz(0)", "2024-03-31 02:30:00+02", ""),
    ("timestamptz(2)", "2024-03-31 02:30:00.#+02|2020-01-01 00:00+00", ""),
    (
        "interval",
        "# seconds|0.# seconds|-0.# seconds|-1 year 2 months -3 days 04:05:06.789|0|1 mon -#:00:01.5|100 years",
        "",
    ),
    (
        "json",
        r#"null|{"b":1,  "a":[1.0e2,"\u00e9\ud83d\ude00"], "b":#}|"\n"|[-0, 1E-3]|["\u0000"]"#,
        "",
    ),
    ("jsonb", r#"null|{"a": {"é": [#, 1.10, true]}, "": ""}|"\"\\"|1e50|[[1], "null"]"#, ""),
    ("document", r#"null|{"a": #}"#, ""),
    ("xml", "<a b=\"c\">é</a>|text", ""),
    ("inet", "10.0.0.1|::ffff:1.2.3.4/120", ""),
    ("cidr", "10.0.0.0/8", ""),
    ("macaddr", "08:00:2b:01:02:03", ""),
    ("macaddr8", "08:00:2b:01:02:03:04:05", ""),
    ("point", "(1.5,-#)|(0,1e100)", ""),
    ("tsvector", "a:1 'b c'|", ""),
    ("int4range", "empty|[1,)", ""),
    ("int8range", "[-#,#]", ""),
    ("numrange", "(1.50,)", ""),
    ("daterange", "[2020-01-01,infinity)", ""),
    ("tsrange", "[2020-01-01 10:00,2021-01-01)", ""),
    ("tstzrange", "[2020-01-01 10:00+02,infinity)", ""),
    ("mood", "ok|a \"b\"|NULL", ""),
    ("words", "{}|{a,NULL,\"b c\"}", ""),
    ("hstore", "|a=>#, \"b c\"=>NULL", ""),
    ("ltree", "a.b|c", ""),
    // Debezium leaves these out.
    ("pair", "(#,\"a,b\")", ""),
    ("box", "(1,2),(3,#)", ""),
    ("circle", "<(1,2),3>", ""),
    ("line", "{1,2,3}", ""),
    ("lseg", "[(1,2),(3,4)]", ""),
    ("path", "[(1,2),(3,4)]", ""),
    ("polygon", "((0,0),(1,1),(1,0))", ""),
    ("tsquery", "a & b", ""),
    ("int4multirange", "{[1,2]}", ""),
    ("pg_lsn", "0/1", ""),
    ("jsonpath", "$.a", ""),
    ("xid8", "#", ""),
];

/// Debezium sends arrays of these as null, with a schema that is wrong, or fails on them.
const NO_ARRAYS: [&str; 3] = ["bit(1)", "bit(17)", "words"];

pub struct Column {
    pub name: String,
    kind: usize,
    is_array: bool,
    is_required: bool,
}

/// For each type a column that can be null, one that cannot, and an array.
pub fn columns() -> Vec<Column> {
    let mut columns = Vec::new();
    for (kind, (sql, ..)) in TYPES.iter().enumerate() {
        let name = sql.replace(|c: char| !c.is_alphanumeric(), "_");
        let column = |start, is_array, is_required| Column {
            name: format!("{start}_{name}"),
            kind,
            is_array,
            is_required,
        };
        columns.extend([column("optional", false, false), column("required", false, true)]);
        columns.extend((!NO_ARRAYS.contains(sql)).then(|| column("array", true, false)));
    }
    columns
}

impl Column {
    pub fn definition(&self) -> String {
        let rest = if self.is_array {
            "[]"
        } else if self.is_required {
            " NOT NULL"
        } else {
            ""
        };
        format!("{} {}{rest}", self.name, TYPES[self.kind].0)
    }

    /// An SQL expression.
    pub fn value(&self, random: &mut Rng, is_for_snapshot: bool) -> String {
        let sql = TYPES[self.kind].0;
        match (random.u8(..8), self.is_array) {
            (0, _) if !self.is_required => "NULL".into(),
            (_, false) => self.element(random, !is_for_snapshot && !self.is_required),
            (1, _) => "'{}'".into(),
            // Debezium fails at a null in these.
            (2, _) if !["mood", "tsvector", "ltree"].contains(&sql) => {
                format!("ARRAY[NULL, {}]::{sql}[]", self.element(random, false))
            }
            _ => format!(
                "ARRAY[{}, {}]::{sql}[]",
                self.element(random, false),
                self.element(random, false)
            ),
        }
    }

    fn element(&self, random: &mut Rng, may_be_rare: bool) -> String {
        let (sql, usual, rare) = TYPES[self.kind];
        let values = if may_be_rare && !rare.is_empty() && random.bool() { rare } else { usual };
        let value = random.choice(Vec::from_iter(values.split('|'))).unwrap();
        let value = value.replace('#', &random.u32(..1_000_000).to_string());
        format!("{}::{sql}", literal(&value.replace('?', &text(random))))
    }
}

pub fn create(table: &str, columns: &[Column]) -> String {
    let definitions = Vec::from_iter(columns.iter().map(Column::definition));
    // Debezium fails at an unchanged value that is stored out of line, unless it has a placeholder for its type.
    format!(
        "CREATE TABLE {table} (id integer PRIMARY KEY, {}) WITH (toast_tuple_target = 8160);",
        definitions.join(", ")
    )
}

pub fn insert(
    table: &str,
    columns: &[Column],
    id: usize,
    random: &mut Rng,
    is_for_snapshot: bool,
) -> String {
    let values = Vec::from_iter(columns.iter().map(|column| column.value(random, is_for_snapshot)));
    format!("INSERT INTO {table} VALUES ({id}, {});", values.join(", "))
}
