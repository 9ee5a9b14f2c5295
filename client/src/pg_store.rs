//! The store that calls the SQL functions.

use async_trait::async_trait;
use serde::Serialize;
use tokio_postgres::types::{Json as Jsonb, ToSql, Type};
use tokio_postgres::{GenericClient, Row};
use uuid::Uuid;

use crate::error::Error;
use crate::executor::{Access, Executor, Params};
use crate::json::Json;
use crate::payload::{Data, Headers};
use crate::reply::{Message, Outcome, Page, Position, Top};
use crate::request::{History, KeyMode, Order, Publish, Put, Remove, Schedule, State};
use crate::rows::{entry, message, outcome};
use crate::schema::Schema;
use crate::store::{Sealed, Store};

/// A [`Store`] in PostgreSQL. Each call is one unnamed statement and keeps nothing in the session,
/// so it works through any connection pooler.
#[derive(Clone)]
pub struct PgStore<E> {
    pub(crate) executor: E,
    pub(crate) schema: Schema,
}

impl<'a, C: GenericClient + Sync> PgStore<&'a C> {
    /// Runs the calls on `client`. If that is a transaction, they commit or roll back with it.
    pub fn on(client: &'a C) -> Self {
        Self { executor: client, schema: Schema::default() }
    }
}

impl<E: Executor> PgStore<E> {
    /// Uses the installation in the schema `name`, instead of `courier`.
    pub fn in_schema(self, name: &str) -> Result<Self, Error> {
        let schema =
            Schema::new(name).ok_or_else(|| Error::Invalid(format!("schema: {}", Schema::RULE)))?;
        Ok(Self { schema, ..self })
    }

    async fn read(&self, sql: &str, params: Params<'_>) -> Result<Vec<Row>, Error> {
        self.executor.run(&self.schema.sql(sql), params, Access::Read).await
    }

    /// Calls a function that returns one row.
    async fn write(&self, sql: &str, params: Params<'_>) -> Result<Row, Error> {
        Ok(self.executor.run(&self.schema.sql(sql), params, Access::Write).await?.swap_remove(0))
    }
}

type Argument = Box<dyn ToSql + Send + Sync>;

/// JSON and bytes go to different SQL functions, such as `put` and `put_bytes`. Returns the suffix of
/// the function's name, the payload as an argument, and that argument's type.
fn payload(data: Data) -> (&'static str, Argument, Type) {
    match data {
        Data::Json(json) => ("", Box::new(Jsonb(json)), Type::JSONB),
        Data::Bytes(bytes) => ("_bytes", Box::new(bytes), Type::BYTEA),
    }
}

/// An element of `publish_batch`'s array.
#[derive(Debug, Serialize)]
struct BatchItem {
    channel: String,
    payload: Json,
    key: Option<String>,
    r#type: Option<String>,
    headers: Option<Headers>,
    id: Option<Uuid>,
    idempotency_key: Option<String>,
    sequenced: Option<bool>,
}

fn batch_item(request: Publish) -> Result<BatchItem, Error> {
    let Publish { channel, payload, key, kind, headers, id, idempotency_key, sequenced } = request;
    let Data::Json(payload) = payload else { return Err(Error::bytes_in_batch()) };
    Ok(BatchItem { channel, payload, key, r#type: kind, headers, id, idempotency_key, sequenced })
}

fn expected_arguments(expected: Option<Position>) -> (Option<i64>, Option<String>) {
    expected.map_or((None, None), |position| (Some(position.offset), position.epoch))
}

impl<E> Sealed for PgStore<E> {}

#[async_trait]
impl<E: Executor> Store for PgStore<E> {
    async fn publish(&self, request: Publish) -> Result<Outcome, Error> {
        let Publish { channel, payload: data, key, kind, headers, id, idempotency_key, sequenced } =
            request;
        let (suffix, payload, payload_type) = payload(data);
        let sql = format!(
            "SELECT * FROM @schema@.publish{suffix}($1, $2, $3, $4, $5, $6, $7, coalesce($8, true))"
        );
        let params: Params<'_> = &[
            (&channel, Type::TEXT),
            (&*payload, payload_type),
            (&key, Type::TEXT),
            (&kind, Type::TEXT),
            (&headers.map(Jsonb), Type::JSONB),
            (&id, Type::UUID),
            (&idempotency_key, Type::TEXT),
            (&sequenced, Type::BOOL),
        ];
        outcome(&self.write(&sql, params).await?)
    }

    async fn publish_batch(&self, requests: Vec<Publish>) -> Result<Vec<Outcome>, Error> {
        let items = Jsonb(requests.into_iter().map(batch_item).collect::<Result<Vec<_>, _>>()?);
        let sql = self.schema.sql("SELECT * FROM @schema@.publish_batch($1)");
        self.executor
            .run(&sql, &[(&items, Type::JSONB)], Access::Write)
            .await?
            .iter()
            .map(outcome)
            .collect()
    }

    async fn put(&self, request: Put) -> Result<Outcome, Error> {
        let (suffix, payload, payload_type) = payload(request.payload);
        let (expected_offset, expected_epoch) = expected_arguments(request.expected);
        let key_mode = request
            .key_mode
            .map(|mode| if mode == KeyMode::IfNew { "if_new" } else { "if_exists" });
        let sql = format!(
            "SELECT * FROM @schema@.put{suffix}($1, $2, $3, $4, $5, $6, coalesce($7, true), make_interval(secs => $8),
                                                $9, $10, $11, $12, $13, $14, $15, $16, $17)"
        );
        let params: Params<'_> = &[
            (&request.channel, Type::TEXT),
            (&request.key, Type::TEXT),
            (&*payload, payload_type),
            (&request.kind, Type::TEXT),
            (&request.headers.map(Jsonb), Type::JSONB),
            (&request.idempotency_key, Type::TEXT),
            (&request.sequenced, Type::BOOL),
            (&request.ttl.map(|ttl| ttl.as_secs_f64()), Type::FLOAT8),
            (&key_mode, Type::TEXT),
            (&request.refresh_ttl, Type::BOOL),
            (&expected_offset, Type::INT8),
            (&expected_epoch, Type::TEXT),
            (&request.version, Type::INT8),
            (&request.version_epoch, Type::TEXT),
            (&request.score, Type::INT8),
            (&request.with_previous, Type::BOOL),
            (&request.or_fail, Type::BOOL),
        ];
        outcome(&self.write(&sql, params).await?)
    }

    async fn remove(&self, request: Remove) -> Result<Outcome, Error> {
        let Remove { channel, key, headers, idempotency_key, expected, or_fail } = request;
        let (offset, epoch) = expected_arguments(expected);
        let params: Params<'_> = &[
            (&channel, Type::TEXT),
            (&key, Type::TEXT),
            (&headers.map(Jsonb), Type::JSONB),
            (&idempotency_key, Type::TEXT),
            (&offset, Type::INT8),
            (&epoch, Type::TEXT),
            (&or_fail, Type::BOOL),
        ];
        outcome(
            &self
                .write("SELECT * FROM @schema@.remove($1, $2, $3, $4, $5, $6, $7)", params)
                .await?,
        )
    }

    async fn clear(&self, channel: &str) -> Result<String, Error> {
        Ok(self.write("SELECT @schema@.clear($1)", &[(&channel, Type::TEXT)]).await?.get(0))
    }

    async fn state(
        &self,
        State { channel, key, after, max_rows, order_by, epoch }: State,
    ) -> Result<Page, Error> {
        let order_by = match order_by.unwrap_or(Order::Key) {
            Order::Key => "key",
            Order::Score => "score",
            Order::ScoreDescending => "score desc",
        };
        // An empty page has no row that could carry the channel's position. So the position is joined
        // on here, in the same statement and therefore from the same snapshot.
        let sql = "WITH page AS (SELECT * FROM @schema@.state($1, $2, $3, $4, $5, $6) WITH ORDINALITY)
                   SELECT page.*, coalesce(at.top_offset, 0) AS at_offset, at.epoch AS at_epoch
                   FROM (SELECT) AS one LEFT JOIN @schema@.positions(ARRAY[$1]) AS at ON at.top_offset > 0
                   LEFT JOIN page ON true ORDER BY ordinality";
        let params: Params<'_> = &[
            (&channel, Type::TEXT),
            (&key, Type::TEXT),
            (&after, Type::TEXT),
            (&max_rows, Type::INT4),
            (&order_by, Type::TEXT),
            (&epoch, Type::TEXT),
        ];
        let rows = self.read(sql, params).await?;
        let entries =
            rows.iter().filter_map(|row| entry(row).transpose()).collect::<Result<_, _>>()?;
        Ok(Page {
            entries,
            position: Position { offset: rows[0].get("at_offset"), epoch: rows[0].get("at_epoch") },
        })
    }

    async fn top(&self, channel: &str) -> Result<Top, Error> {
        let row = self
            .read("SELECT * FROM @schema@.top($1)", &[(&channel, Type::TEXT)])
            .await?
            .swap_remove(0);
        Ok(Top { position: Position { offset: row.get(0), epoch: row.get(1) }, keys: row.get(2) })
    }

    async fn history(&self, request: History) -> Result<Vec<Message>, Error> {
        let History { channel, after_offset, before_offset, epoch, max_rows, newest_first } =
            request;
        let params: Params<'_> = &[
            (&channel, Type::TEXT),
            (&after_offset, Type::INT8),
            (&before_offset, Type::INT8),
            (&epoch, Type::TEXT),
            (&max_rows, Type::INT4),
            (&newest_first, Type::BOOL),
        ];
        self.read("SELECT * FROM @schema@.history($1, $2, $3, $4, $5, $6)", params)
            .await?
            .iter()
            .map(message)
            .collect()
    }

    async fn schedule(&self, request: Schedule) -> Result<Uuid, Error> {
        let Schedule { channel, payload, deliver_at, key, kind, headers, idempotency_key } =
            request;
        let params: Params<'_> = &[
            (&channel, Type::TEXT),
            (&Jsonb(payload), Type::JSONB),
            (&deliver_at, Type::TIMESTAMPTZ),
            (&key, Type::TEXT),
            (&kind, Type::TEXT),
            (&headers.map(Jsonb), Type::JSONB),
            (&idempotency_key, Type::TEXT),
        ];
        Ok(self.write("SELECT @schema@.schedule($1, $2, $3, $4, $5, $6, $7)", params).await?.get(0))
    }

    async fn cancel(&self, id: Uuid) -> Result<bool, Error> {
        Ok(self.write("SELECT @schema@.cancel($1)", &[(&id, Type::UUID)]).await?.get(0))
    }

    async fn cancel_key(&self, channel: &str, key: &str) -> Result<bool, Error> {
        Ok(self
            .write("SELECT @schema@.cancel($1, $2)", &[(&channel, Type::TEXT), (&key, Type::TEXT)])
            .await?
            .get(0))
    }
}
