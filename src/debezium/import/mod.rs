//! Translating a Debezium connector's configuration into ours.
//!
//! Each part takes the settings that it understands out of the [`Connector`]. Whatever is left at the end is
//! listed as not carried over, so no setting can be dropped silently.

mod captures;
mod connector;
mod patterns;
mod sink;
mod transforms;

use connector::Connector;
use toml::{Table, Value};

const CLASS: &str = "io.debezium.connector.postgresql.PostgresConnector";

pub(crate) struct Imported {
    /// TOML, which starts with the notes as comments.
    pub(crate) configuration: String,
    pub(crate) notes: Vec<String>,
}

/// The error says why `json` is not a PostgreSQL connector's configuration.
pub(crate) fn translate(json: &str) -> Result<Imported, String> {
    let mut connector = Connector::parse(json)?;
    match connector.take("connector.class") {
        Some(class) if CLASS.ends_with(&class) => {}
        Some(class) => return Err(format!("connector.class is {class}, and not {CLASS}")),
        None => return Err("it has no connector.class".into()),
    }
    let prefix = connector.take("topic.prefix").or_else(|| connector.take("database.server.name"));
    let prefix = prefix.ok_or("it has no topic.prefix")?;
    let name = connector.take("name").unwrap_or_else(|| prefix.clone());
    let name = String::from_iter(
        name.chars().take(48).map(|c| if c.is_ascii_alphanumeric() || c == '-' { c } else { '_' }),
    );

    let mut tables = vec![("database".into(), database(&mut connector))];
    let selection = captures::selection(&mut connector);
    let routing = transforms::read(&mut connector, &prefix, &selection.tables);
    let sink = sink::read(&mut connector, &prefix, &selection, &routing);
    tables.extend(captures::sections(&mut connector, &name, selection, routing.outbox));
    tables.push((format!("sinks.{name}"), sink));

    let notes = connector.into_notes();
    let comments = notes.iter().map(|note| format!("# {}\n", note.replace(char::is_control, " ")));
    let mut configuration = String::from_iter(comments);
    for (header, table) in tables {
        configuration += &format!("\n[{header}]\n");
        configuration.extend(table.iter().map(|(key, value)| format!("{key} = {value}\n")));
    }
    Ok(Imported { configuration, notes })
}

fn database(connector: &mut Connector) -> Table {
    let names =
        ["hostname", "port", "dbname", "user", "sslmode", "sslrootcert", "sslcert", "sslkey"];
    let mut parameters = Vec::new();
    for name in names {
        let Some(value) = connector.take(&format!("database.{name}")) else { continue };
        let is_plain = !value.contains(|c: char| c.is_whitespace() || "'\\".contains(c));
        let value = if is_plain {
            value
        } else {
            format!("'{}'", value.replace('\\', r"\\").replace('\'', r"\'"))
        };
        parameters.push(format!("{}={value}", name.replace("hostname", "host")));
    }
    if connector.take_secret("database.password") {
        connector.note("to do: set PGPASSWORD; database.password is a secret, and is not copied");
    }
    Table::from_iter([("url".into(), Value::from(parameters.join(" ")))])
}
