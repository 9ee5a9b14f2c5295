//! What a `PgStore` runs its statements on: the caller's client, or the store's own connections.

use async_trait::async_trait;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{GenericClient, Row};

use crate::error::Error;

/// A statement's parameters. Each has its type, so the statement need not be prepared first.
pub type Params<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// What a [`PgStore`](crate::PgStore) runs its statements on. Other crates cannot implement it.
pub trait Executor: Run {}
impl<E: Run> Executor for E {}

/// What a statement does, which decides where it may run.
#[derive(Clone, Copy, PartialEq)]
pub enum Access {
    /// It writes, so it runs on the primary.
    Write,
    /// It only reads, and a replica may answer.
    Read,
    /// It only reads, but must see the latest commits, so it runs on the primary.
    ReadPrimary,
}

/// The method of [`Executor`], in a trait that other crates cannot name.
#[async_trait]
pub trait Run: Send + Sync {
    async fn run(&self, sql: &str, params: Params<'_>, access: Access) -> Result<Vec<Row>, Error>;
}

#[async_trait]
impl<C: GenericClient + Sync> Run for &C {
    async fn run(&self, sql: &str, params: Params<'_>, _: Access) -> Result<Vec<Row>, Error> {
        Ok(self.query_typed(sql, params).await?)
    }
}
