//! A binary with a custom, exactly-once sink: `examples/inbox_relay.rs`.

use std::process::Command;

use crate::support::{Db, Process, Seen, assert_in_order, built};

fn inbox_relay(db: &Db, arguments: &[&str], config: &str) -> Process {
    let mut command = Command::new(built("examples/inbox_relay"));
    command.env_clear().env("DATABASE_URL", &db.url).env("PGCOURIER_CONFIG", db.file(config));
    Process::spawn(command.args(arguments))
}

/// Creates the tables that the example's documentation lists.
async fn create_tables(inbox: &Db) {
    let lines = include_str!("../../examples/inbox_relay.rs").lines();
    for table in lines.filter_map(|line| line.strip_prefix("//! CREATE ")) {
        inbox.exec(&format!("CREATE {table}")).await;
    }
}

fn config(inbox: &Db) -> String {
    format!("[sinks.billing]\ntype = 'inbox'\nurl = '{}'\nexclude = 'c:0'", inbox.url)
}

#[tokio::test]
async fn it_stores_each_message_once_although_the_relays_checkpoint_is_lost() {
    let (db, inbox) = (Db::new().await, Db::empty().await);
    create_tables(&inbox).await;
    db.publish_many(30, 3).await;
    let relay = inbox_relay(&db, &["run"], &config(&inbox));
    db.drained().await;
    relay.stop().await;

    // As if the relay had crashed after the sink's commit and before its own checkpoint.
    db.exec("UPDATE courier.cursors SET highest = 0, holes = '{}'").await;
    db.publish("c:1", 31).await;
    let relay = inbox_relay(&db, &["run"], &config(&inbox));
    db.drained().await;
    relay.stop().await;

    let stored: Vec<String> = inbox.value("SELECT array_agg(message ORDER BY n) FROM inbox").await;
    let seen = stored.iter().map(|message| Seen::new("", [].into(), Some(message.as_bytes())));
    assert_eq!(stored.len(), 21);
    assert_in_order(&Vec::from_iter(seen));
}

#[tokio::test]
async fn it_has_the_other_commands() {
    let (db, inbox) = (Db::empty().await, Db::empty().await);
    let run = async |arguments: &[&str], code| {
        inbox_relay(&db, arguments, &config(&inbox)).ends_with(code).await.output()
    };
    run(&["migrate"], 0).await;
    assert!(run(&["doctor"], 1).await.contains("fail  sink billing: relation \"inbox\""));
    create_tables(&inbox).await;
    assert!(run(&["doctor"], 0).await.contains("ok    sink billing"));
    assert!(run(&["publish", "c", "1"], 0).await.contains("offset"));
    assert!(run(&["completions", "fish"], 0).await.contains("complete -c inbox_relay"));
}

#[tokio::test]
async fn a_mistake_in_its_settings_shows_the_line_and_no_secret() {
    let db = Db::empty().await;
    let good = config(&db);
    for (text, line, fix) in [
        ("[sinks.a]\ntype = 'inbx'".to_owned(), "2 | type", "did you mean inbox?"),
        ("[sinks.a]\ntype = 'inbox'".into(), "1 | [sinks.a]", "add url"),
        ("[sinks.a]\ntype = 'inbox'\nulr = 'SECRET'".into(), "3 | ulr = …", "did you mean url?"),
        ("[sinks.a]\ntype = 'inbox'\nurl = 'SECRET'".into(), "3 | url = …", "write postgres://"),
        ("[sinks.a]\ntype = 'inbox'\nurl = ['SECRET']".into(), "3 | url = …", "write one value"),
        (format!("{good}\npassword = 'SECRET'"), "5 | password = …", "unknown key"),
        (format!("{good}\nchanels = ['a']"), "5 | chanels", "did you mean channels?"),
    ] {
        let log = inbox_relay(&db, &["run"], &text).ends_with(2).await.log();
        assert!(
            log.contains(line) && log.contains(fix) && !log.contains("SECRET"),
            "{text}\n{log}"
        );
    }
}
