//! The connector's transforms. Those that route records can be translated.

use regex_lite::Regex;
use toml::{Table, Value};

use super::connector::Connector;
use crate::config::OUTBOX_ROLES;

#[derive(Default)]
pub(super) struct Routing {
    /// The sink's `topic`.
    pub(super) topic: Option<String>,
    /// What to add to its `debezium` table.
    pub(super) options: Vec<(&'static str, String)>,
    /// The keys that make the captures outboxes.
    pub(super) outbox: Option<Table>,
}

/// `tables` are the patterns of the captured tables.
pub(super) fn read(connector: &mut Connector, prefix: &str, tables: &[String]) -> Routing {
    let mut routing = Routing::default();
    for alias in connector.take_list("transforms") {
        let start = format!("transforms.{alias}.");
        let class = connector.take_raw(&format!("{start}type")).unwrap_or_default();
        let kind = class.rsplit('.').next().unwrap_or_default();
        let is_first = routing.topic.is_none() && routing.outbox.is_none();
        let is_translated = match kind {
            // A predicate usually only keeps heartbeats from the router, and is listed by itself.
            "EventRouter" if is_first => {
                outbox(connector, &start, &mut routing);
                true
            }
            _ if !is_first || connector.has(&format!("{start}predicate")) => false,
            "RegexRouter" => route(connector, &start, prefix, tables, &mut routing),
            "ByLogicalTableRouter" | "ToLogicalTopicRouter" => {
                let is_routed =
                    route(connector, &format!("{start}topic."), prefix, tables, &mut routing);
                let is_unique = connector.take(&format!("{start}key.enforce.uniqueness"));
                routing.options.extend(
                    is_routed
                        .then(|| ("key.enforce.uniqueness", is_unique.unwrap_or("true".into()))),
                );
                is_routed
            }
            _ => false,
        };
        if !is_translated {
            let why = format!(
                "the transform {class} is not applied, so consumers will get other records than now"
            );
            connector.not_carried(&format!("{start}type"), why);
        }
    }
    routing
}

/// Finds the template that gives what the router does, by trying it on a topic with made-up names.
fn route(
    connector: &mut Connector,
    start: &str,
    prefix: &str,
    tables: &[String],
    routing: &mut Routing,
) -> bool {
    const SCHEMA: &str = "zschemaz";
    const TABLE: &str = "ztablez";
    let [regex, replacement] =
        ["regex", "replacement"].map(|name| connector.take_raw(&format!("{start}{name}")));
    let Some((Ok(regex), replacement)) =
        regex.map(|regex| Regex::new(&format!("^(?:{regex})$"))).zip(replacement)
    else {
        return false;
    };
    // In Java, `$1_x` is group 1 and then `_x`.
    let replacement = (0..10).fold(replacement, |text, group| {
        text.replace(&format!("${group}"), &format!("${{{group}}}"))
    });
    let routed = |schema: &str, table: &str| {
        let topic = format!("{prefix}.{schema}.{table}");
        regex.is_match(&topic).then(|| regex.replace(&topic, &replacement).into_owned())
    };
    let examples = Vec::from_iter(tables.iter().map(|table| table.replace('*', "x")));
    let examples = Vec::from_iter(examples.iter().filter_map(|table| table.split_once('.')));
    let Some((schema, table)) = examples.first().copied() else { return false };
    let mut found = [(SCHEMA, TABLE), (schema, TABLE), (SCHEMA, table), (schema, table)]
        .into_iter()
        .filter_map(|(s, t)| routed(s, t));
    let fits = |template: &String| {
        examples
            .iter()
            .all(|(s, t)| routed(s, t) == Some(template.replace(SCHEMA, s).replace(TABLE, t)))
    };
    routing.topic = found
        .find(fits)
        .map(|template| template.replace(SCHEMA, "{schema}").replace(TABLE, "{table}"));
    routing.topic.is_some()
}

fn outbox(connector: &mut Connector, start: &str, routing: &mut Routing) {
    let settings = [
        "table.field.event.id",
        "route.by.field",
        "table.field.event.key",
        "table.field.event.type",
        "table.field.event.payload",
    ];
    let columns = OUTBOX_ROLES.iter().zip(settings);
    let columns = Table::from_iter(columns.filter_map(|(role, name)| {
        Some(((*role).into(), connector.take(&format!("{start}{name}"))?.into()))
    }));
    let (placement, mut headers) =
        (format!("{start}table.fields.additional.placement"), Table::new());
    for field in connector.take_list(&placement) {
        match Vec::from_iter(field.split(':').map(str::trim))[..] {
            [column, "header"] => _ = headers.insert(column.into(), column.into()),
            [column, "header", name] => _ = headers.insert(name.into(), column.into()),
            _ => connector.not_carried(
                &placement,
                format_args!("{field}: a column can become only a header"),
            ),
        }
    }
    let named = [("columns", columns), ("headers", headers)]
        .into_iter()
        .filter(|(_, names)| !names.is_empty());
    let named = named.map(|(key, names)| (key.into(), Value::Table(names)));
    routing.outbox = Some(named.chain([("outbox".into(), true.into())]).collect());

    for name in ["table.expand.json.payload", "route.tombstone.on.empty.payload"] {
        routing
            .options
            .extend(connector.take(&format!("{start}{name}")).map(|value| (name, value)));
    }
    let [regex, replacement] =
        ["regex", "replacement"].map(|name| format!("{start}route.topic.{name}"));
    if connector
        .take_raw(&regex)
        .is_some_and(|text| !matches!(&*text, "(?<routedByValue>.*)" | "(.*)"))
    {
        connector.not_carried(&regex, "the topic has all of the routing column's value");
    }
    let topic = connector.take_raw(&replacement).unwrap_or("outbox.event.${routedByValue}".into());
    routing.topic =
        Some(topic.replace("${routedByValue}", "{namespace}").replace("$1", "{namespace}"));
}
