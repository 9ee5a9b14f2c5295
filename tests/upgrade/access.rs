//! What upgrades do for the roles that `grant_access` was called for.

use super::release;
use crate::support::{Db, Mode, Process, pg_command, unique};

/// Creates a role for each name, with a prefix that no other test uses, and returns the prefix.
async fn create_roles(db: &Db, names: &[&str]) -> String {
    let (prefix, admin) = (unique(), db.connect_as("admin").await);
    for name in names {
        admin.batch_execute(&format!("CREATE ROLE \"{prefix}{name}\" LOGIN")).await.unwrap();
    }
    prefix
}

/// Runs `sql` as the superuser, with the roles' prefix for each `#`.
async fn as_admin(db: &Db, prefix: &str, sql: &str) {
    db.connect_as("admin").await.batch_execute(&sql.replace('#', prefix)).await.unwrap();
}

async fn grantees(db: &Db, prefix: &str) -> Vec<String> {
    db.value(&format!(
        "SELECT ARRAY(SELECT concat_ws(' ', replace(role, '{prefix}', ''), access, missing) FROM courier.grantees ORDER BY 1)"
    ))
    .await
}

/// The roles, other than its owner, that may execute the function with this name.
async fn may_execute(db: &Db, prefix: &str, function: &str) -> Vec<String> {
    db.value(&format!(
        "SELECT ARRAY(SELECT replace(coalesce(rolname, 'PUBLIC'), '{prefix}', '')
         FROM pg_proc, aclexplode(coalesce(proacl, acldefault('f', proowner))) LEFT JOIN pg_roles r ON r.oid = grantee
         WHERE pg_proc.oid = 'courier.{function}'::regproc AND grantee <> proowner ORDER BY 1)"
    ))
    .await
}

/// Upgrades a current schema to an imagined next version. That adds `publish_text` to publish
/// access, and drops and recreates `put` and `clear`, as a change of their arguments would.
async fn upgrade_to_the_next_version(db: &Db) {
    let script = release::upgrade_script(db).await;
    let begin = &script[..script.find("\n-- 00").unwrap()];
    let is_file_name = |line: &&str| line.starts_with("-- definitions/") && !line.contains(".sql");
    let first_definitions = format!("\n{}\n", script.lines().find(is_file_name).unwrap());
    let rest = &script[script.find(&first_definitions).unwrap()..];
    let migration = r#"DROP FUNCTION courier.put, courier.clear;
                       CREATE FUNCTION courier.publish_text() RETURNS void LANGUAGE sql AS '';"#;
    let rest = rest.replace("'publish_batch',", "'publish_batch', 'publish_text',");
    db.exec(&format!("{begin}\n{migration}\n{rest}")).await;
}

#[tokio::test]
async fn a_role_that_may_execute_every_function_is_not_taken_for_a_reader_of_the_stream() {
    let db = release::install(Db::empty().await, "").await;
    let prefix = create_roles(&db, &["caller"]).await;
    let setup = "GRANT USAGE ON SCHEMA courier TO #caller;
                 GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA courier TO #caller";
    as_admin(&db, &prefix, setup).await;
    release::upgrade(&db).await;
    assert_eq!(grantees(&db, &prefix).await, ["caller publish {}"]);
}

#[tokio::test]
async fn the_grantees_of_the_release_are_recovered_and_nothing_revoked_comes_back() {
    let db = release::install(Db::empty().await, "").await;
    let roles = ["It's both", "by_hand", "former", "limited", "monitor", "relay"];
    let prefix = create_roles(&db, &roles).await;
    let setup = "
        SELECT courier.grant_access('#It''s both', 'publish'), courier.grant_access('#It''s both', 'read'),
               courier.grant_access('#limited', 'publish'), courier.grant_access('#relay', 'relay'),
               courier.grant_access('#former', 'relay');
        REVOKE EXECUTE ON FUNCTION courier.clear FROM #limited;
        REVOKE EXECUTE ON FUNCTION courier.rotate_epoch FROM #relay;
        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA courier FROM #former;
        REVOKE ALL ON ALL TABLES IN SCHEMA courier FROM #former;
        GRANT USAGE ON SCHEMA courier TO #by_hand, #monitor;
        GRANT EXECUTE ON FUNCTION courier.publish TO #by_hand;
        GRANT SELECT ON ALL TABLES IN SCHEMA courier TO #monitor;
        GRANT EXECUTE ON FUNCTION courier.top TO PUBLIC";
    as_admin(&db, &prefix, setup).await;
    let log = release::upgrade(&db).await;
    assert!(log.contains("EXECUTE ON clear") && log.contains("EXECUTE ON rotate_epoch"), "{log}");
    assert_eq!(
        grantees(&db, &prefix).await,
        [
            "It's both publish {}",
            "It's both read {}",
            r#"limited publish {"EXECUTE ON clear"}"#,
            r#"relay relay {"EXECUTE ON rotate_epoch"}"#
        ]
    );
    assert_eq!(may_execute(&db, &prefix, "privileges_of").await, ["relay"]);
    assert_eq!(may_execute(&db, &prefix, "clear").await, ["It's both", "relay"]);
    assert_eq!(
        may_execute(&db, &prefix, "publish").await,
        ["It's both", "by_hand", "limited", "relay"]
    );
    let open_to_public = "SELECT array_agg(proname::text) FROM pg_proc
        WHERE pronamespace = 'courier'::regnamespace AND has_function_privilege('public', oid, 'EXECUTE')";
    assert_eq!(db.value::<Vec<String>>(open_to_public).await, ["top"]);
}

#[tokio::test]
async fn a_relay_that_owns_nothing_needs_the_owner_to_upgrade_and_then_runs() {
    let mut db = release::install(Db::empty().await, "").await;
    let (prefix, owner) = (create_roles(&db, &["relay"]).await, db.url.clone());
    as_admin(&db, &prefix, "SELECT courier.grant_access('#relay', 'relay')").await;
    db.url = owner.replace("app@", &format!("{prefix}relay@"));
    let log = db.relay(&Mode::Polling.to_stdout()).ends_with(1).await.log();
    assert!(
        log.contains("only role app may upgrade") && log.contains("pgcourier migrate"),
        "{log}"
    );
    db.command(&["migrate", "--database", &owner]).ends_with(0).await;
    db.publish("a", 1).await;
    let relay = db.relay(&Mode::Polling.to_stdout());
    db.sees(1).await;
    assert!(!relay.stop().await.log().contains("ERROR"));
}

#[tokio::test]
async fn later_upgrades_follow_renamed_dropped_and_restricted_roles() {
    let db = Db::new().await;
    let prefix = create_roles(&db, &["dropped", "former", "limited", "old_name", "relay"]).await;
    let setup = "
        SELECT courier.grant_access('#' || name, 'publish') FROM unnest('{dropped,former,limited,old_name}'::text[]) name;
        SELECT courier.grant_access('#relay', 'relay');
        DROP OWNED BY #dropped; DROP ROLE #dropped; CREATE ROLE #dropped;
        REVOKE ALL ON ALL FUNCTIONS IN SCHEMA courier FROM #former;
        REVOKE EXECUTE ON FUNCTION courier.clear FROM #limited;
        ALTER ROLE #old_name RENAME TO #new_name; CREATE ROLE #old_name;
        SELECT courier.reshard(9), courier.remove_capture('none')";
    as_admin(&db, &prefix, setup).await;
    upgrade_to_the_next_version(&db).await;
    for function in ["publish_text", "put"] {
        assert_eq!(may_execute(&db, &prefix, function).await, ["limited", "new_name", "relay"]);
    }
    assert_eq!(may_execute(&db, &prefix, "clear").await, ["new_name", "relay"]);
    as_admin(&db, &prefix, "SELECT courier.grant_access('#limited', 'publish')").await;
    assert_eq!(
        grantees(&db, &prefix).await,
        ["limited publish {}", "new_name publish {}", "relay relay {}"]
    );
}

#[tokio::test]
async fn a_dump_carries_the_grantees_exactly_if_it_carries_privileges() {
    let original = Db::new().await;
    let prefix = create_roles(&original, &["shop"]).await;
    as_admin(&original, &prefix, "SELECT courier.grant_access('#shop', 'publish')").await;
    let mut dumps = Vec::new();
    for options in [&[][..], &["--no-acl"]] {
        let dump = Process::spawn(pg_command("pg_dump").args(options).arg(&original.url));
        dumps.push(original.file(dump.ends_with(0).await.output()));
    }
    // As in another cluster, the role has the same name and another oid.
    as_admin(&original, &prefix, "DROP OWNED BY #shop; DROP ROLE #shop; CREATE ROLE #shop").await;
    for (dump, expected) in dumps.iter().zip([&["shop"][..], &[]]) {
        let db = Db::empty().await;
        let restore = [&db.url, "-v", "ON_ERROR_STOP=1", "-f", dump];
        Process::spawn(pg_command("psql").args(restore)).ends_with(0).await;
        upgrade_to_the_next_version(&db).await;
        assert_eq!(may_execute(&db, &prefix, "publish_text").await, expected);
    }
}
