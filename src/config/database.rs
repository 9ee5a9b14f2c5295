//! `[database]`.

use super::{ConfigError, Table, env, value};
use crate::postgres::{Schema, Target};

/// The most that `max_payload` can be.
pub(crate) const LARGEST_PAYLOAD: u64 = 256 << 20;

pub(crate) struct Database {
    /// `direct_url` if set, or else `url`; absent if neither they nor `PG*` variables are.
    target: Option<Target>,
    replicas: Vec<Target>,
    pub(crate) schema: Schema,
    pub(crate) shards: u16,
    pub(crate) migrate: bool,
    pub(crate) max_connections: usize,
    pub(crate) max_payload: Option<i32>,
    pub(crate) rotate_epoch_on_failover: Option<bool>,
}

impl Database {
    pub(crate) fn replica_targets(&self) -> Result<Vec<Target>, ConfigError> {
        Ok(self.replicas.clone())
    }

    pub(crate) fn target(&self) -> Result<Target, ConfigError> {
        self.target.clone().ok_or_else(|| {
            let hint = "pass --database URL, set DATABASE_URL, or set url under [database]";
            ConfigError::new("no database is given", hint)
        })
    }
}

pub(super) fn read(table: &mut Table<'_>, flag: Option<&str>) -> Result<Database, ConfigError> {
    const HINT: &str = "write postgres://user:password@host:port/database, or what works in psql";
    let (mut target, mut overridden) = (None, false);
    for key in ["url", "direct_url"] {
        if flag.is_some() {
            overridden |= table.keys().contains(&key);
            table.ignore(key);
        } else if let Some(url) = table.text(key)?.filter(|url| !url.is_empty()) {
            target =
                Some(Target::parse(&url, &env).map_err(|problem| table.error(key, problem, HINT))?);
        }
    }
    if target.is_none() {
        let from_libpq = ["PGHOST", "PGHOSTADDR", "PGPORT", "PGDATABASE", "PGUSER", "PGSERVICE"];
        let from_libpq = from_libpq.iter().any(|name| env(name).is_some()).then(String::new);
        let url =
            flag.map(String::from).or_else(|| env("DATABASE_URL").filter(|url| !url.is_empty()));
        let parsed = url.or(from_libpq).map(|url| Target::parse(&url, &env)).transpose();
        target = parsed.map_err(|problem| {
            ConfigError::new(format!("bad database address: {problem}"), HINT)
        })?;
    }
    let schema = match table.text("schema")? {
        Some(name) => Schema::new(&name)
            .ok_or_else(|| table.error("schema", "not a usable name", Schema::RULE))?,
        None => Schema::default(),
    };
    let max_payload = table.within("max_payload", value::Size(1)..=value::Size(LARGEST_PAYLOAD))?;
    let replicas = match overridden {
        // They are those of the file's database.
        true => {
            table.ignore("replicas");
            Vec::new()
        }
        false => table.optional::<Vec<String>>("replicas")?.unwrap_or_default(),
    };
    let replicas: Result<_, _> =
        replicas.iter().map(|url| Target::parse_replica(url, &env)).collect();
    Ok(Database {
        target,
        replicas: replicas.map_err(|problem| table.error("replicas", problem, HINT))?,
        schema,
        shards: table.within("shards", 1..=256u64)?.unwrap_or(8) as u16,
        migrate: table.optional("migrate")?.unwrap_or(true),
        max_connections: table.within("max_connections", 4..=100u64)?.unwrap_or(6) as usize,
        max_payload: max_payload.map(|size| size.0 as i32),
        rotate_epoch_on_failover: table.optional("rotate_epoch_on_failover")?,
    })
}
