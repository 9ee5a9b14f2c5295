//! Column types, and random values at their edges.

use fastrand::Rng;

/// Creates the types below that are not built in.
pub const SETUP: &str = "
    CREATE TYPE mood AS ENUM ('ok', 'a \"b\"', 'NULL'); CREATE TYPE pair AS (n integer, at timestamptz, note text);
    CREATE DOMAIN amount AS numeric(12, 3); CREATE DOMAIN price AS amount; CREATE DOMAIN words AS text[]; CREATE EXTENSION hstore";

/// Each type, and its values separated by `|`. `?` stands for random text, and `#` for a random integer.
const TYPES: &[(&str, &str)] = &[
    ("smallint", "-32768|0|32767"),
    ("integer", "#|-#"),
    ("bigint", "-9223372036854775808|9223372036854775807|#"),
    ("numeric", "NaN|Infinity|-Infinity|0.000|#.#|1e300|-1e-300"),
    ("price", "#.5|0"),
    ("real", "NaN|-Infinity|-0|1e-45|3.4e38|#.#|1234567.8"),
    ("double precision", "Infinity|-0|5e-324|1.7976931348623157e308|0.#|#e15|-#e-9"),
    ("money", "#.25|-1"),
    ("boolean", "t|f"),
    ("text", "?|NULL||\\N|?{large}"),
    ("varchar(40)", "?"),
    ("char(30)", "?"),
    ("\"char\"", "a|\\"),
    ("name", "?"),
    ("bytea", "\\x|\\x00ff5c|\\x{large}"),
    ("uuid", "00000000-0000-0000-0000-000000000000|A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11"),
    ("date", "infinity|0044-03-15 BC|2024-02-29|5874897-12-31"),
    ("timestamp", "-infinity|0001-01-01 00:00 BC|2024-02-29 23:59:59.#|294276-12-31"),
    ("timestamptz", "infinity|1800-01-01 12:00+05:45|2024-03-31 02:30:00.#+02|4713-01-01 BC"),
    ("time", "24:00|00:00:00.#"),
    ("timetz", "12:00+15:59|01:02:03.#-03"),
    ("interval", "# seconds|-1 year 2 months -3 days 04:05:06.789|0"),
    (
        "json",
        r#"null|{"b":1,  "a":[1.0e2,"\u00e9\ud83d\ude00"], "b":#}|"\n"|[-0, 1E-3]|{"big": "{large}"}"#,
    ),
    ("jsonb", r#"null|{"a": {"é": [#, 1.10, true]}, "": ""}|"\"\\"|1e50|["{large}"]"#),
    ("inet", "10.0.0.1|::ffff:1.2.3.4/120"),
    ("macaddr", "08:00:2b:01:02:03"),
    ("varbit", "|101"),
    ("oid", "#"),
    ("point", "(1.5,-#)"),
    ("box", "(1,2),(3,#)"),
    ("tsvector", "a:1 'b c'"),
    ("int4range", "empty|[1,)"),
    ("tstzrange", "[2020-01-01 10:00+02,infinity)"),
    ("int2vector", "1 2 3"),
    ("mood", "ok|a \"b\"|NULL"),
    ("pair", "(#,2020-01-01 10:00+02,\"a,\"\"b\")|(,,)"),
    ("words", "{}|{a,NULL,\"b c\"}"),
    ("hstore", "|a=>#, \"b c\"=>NULL"),
];

#[derive(Clone)]
pub struct Type {
    base: usize,
    is_array: bool,
}

impl Type {
    pub fn random(random: &mut Rng) -> Self {
        Self { base: random.usize(..TYPES.len()), is_array: random.u8(..4) == 0 }
    }

    pub fn named(name: &str) -> Self {
        Self { base: TYPES.iter().position(|(known, _)| *known == name).unwrap(), is_array: false }
    }

    pub fn sql(&self) -> String {
        format!("{}{}", TYPES[self.base].0, if self.is_array { "[]" } else { "" })
    }

    /// An SQL expression.
    pub fn value(&self, random: &mut Rng) -> String {
        if random.u8(..8) == 0 {
            return "NULL".into();
        }
        let [a, b, c] = [(); 3].map(|()| self.element(random));
        match (self.is_array, random.u8(..4)) {
            (false, _) => a,
            (true, 0) => "'{}'".into(),
            (true, 1) if TYPES[self.base].0 != "int2vector" => {
                format!("ARRAY[[{a}, NULL], [{b}, {c}]]::{}", self.sql())
            }
            (true, _) => format!("ARRAY[{a}, {b}]::{}", self.sql()),
        }
    }

    fn element(&self, random: &mut Rng) -> String {
        let (name, values) = TYPES[self.base];
        let value = random.choice(Vec::from_iter(values.split('|'))).unwrap();
        // It is too random to compress, so it is stored out of line.
        let large = String::from_iter((0..6000).map(|_| random.digit(16)));
        let value =
            value.replace('#', &random.u32(..1_000_000).to_string()).replace("{large}", &large);
        format!("{}::{name}", literal(&value.replace('?', &text(random))))
    }
}

pub fn text(random: &mut Rng) -> String {
    let characters = Vec::from_iter("aZ 0'\"\\{},:%\n\t\r\u{1}\u{7f}é中😀".chars());
    String::from_iter((0..random.u8(..8)).map(|_| random.choice(&characters).unwrap()))
}

pub fn literal(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}
