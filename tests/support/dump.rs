//! A dump of a test's database, to restore there or elsewhere.

use super::{Db, Process, pg_command};

/// A file in pg_dump's custom format. It lasts as long as the [`Db`] that it is of.
pub struct Dump {
    pub path: String,
}

impl Dump {
    pub async fn of(db: &Db) -> Self {
        let path = db.file("");
        Process::spawn(pg_command("pg_dump").args(["-Fc", "-f", &path, &db.url]))
            .ends_with(0)
            .await;
        Self { path }
    }

    /// Runs pg_restore as a superuser, with these `options`. It must meet no error.
    pub async fn restore(&self, db: &Db, options: &[&str]) {
        let url = format!("postgres://admin@127.0.0.1:{}/{}", db.port, db.name);
        let mut restore = pg_command("pg_restore");
        Process::spawn(restore.args(options).args(["-d", &url, &self.path])).ends_with(0).await;
    }
}
