//! A replication connection: logging in, running commands, and the messages of the stream.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use fallible_iterator::FallibleIterator;
use postgres_protocol::authentication::md5_hash;
use postgres_protocol::authentication::sasl::{
    ChannelBinding, SCRAM_SHA_256, SCRAM_SHA_256_PLUS, ScramSha256,
};
use postgres_protocol::message::backend::{
    AuthenticationSaslBody, ErrorFields, ErrorResponseBody, Message, NoticeResponseBody,
};
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_postgres::config::ChannelBinding as Binding;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::PgLsn;

use crate::postgres::dial::{Stream, dial};
use crate::postgres::{Client, Connector, DETECT_DISCONNECT, NO_TRANSACTION_TIMEOUT, Pool, Target};

const READ_SIZE: usize = 64 << 10;

/// After this long without a message, either side closes the connection. It cannot be much shorter:
/// a walsender that is decoding a huge transaction answers only once in half this time.
pub(crate) const SILENCE: Duration = Duration::from_secs(20);

/// Why this server or role cannot use logical replication, and what to do about it.
pub(crate) async fn obstacle_to_replication(client: &Client) -> Result<Option<(String, String)>> {
    let sql = "
        SELECT current_setting('wal_level'), quote_ident(current_user), rolsuper OR rolreplication OR EXISTS (
                   SELECT FROM pg_roles r WHERE r.rolname = 'rds_replication' AND pg_has_role(r.oid, 'member'))
        FROM pg_roles WHERE rolname = current_user";
    Ok(match &client.text_row(sql).await?[..] {
        [level, ..] if level != "logical" => Some((
            format!("wal_level is {level:?}"),
            "run ALTER SYSTEM SET wal_level = logical and restart PostgreSQL".into(),
        )),
        [_, role, may] if may == "f" => Some((
            format!("role {role} may not replicate"),
            format!(
                "run ALTER ROLE {role} REPLICATION (on Amazon RDS: GRANT rds_replication TO {role})"
            ),
        )),
        _ => None,
    })
}

/// The server cannot find the slot or a publication.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct MissingObject(String);

/// The server cannot turn a value into text, and will fail in the same way whenever it reaches it.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Undecodable(String);

/// A walsender session on the host that the SQL connections use.
pub(crate) struct Replication {
    stream: Stream,
    input: BytesMut,
    output: BytesMut,
}

impl Replication {
    /// Connects to the same running server as `pool`. The server ends the session if this process
    /// freezes or dies.
    pub(crate) async fn beside(pool: &Pool) -> Result<Self> {
        let mut connection = Self::connect(&pool.connector()).await?;
        let setup = async {
            ensure!(
                connection.query(&pool.session_token_query()).await?.as_deref() == Some("t"),
                "the server has changed"
            );
            let silence = SILENCE.as_millis();
            connection
                .query(&format!(
                "SET statement_timeout = 0; SET lock_timeout = 0; SET client_min_messages = warning;
                 SET idle_session_timeout = {silence}; SET wal_sender_timeout = {silence}"
            ))
                .await?;
            connection.query(NO_TRANSACTION_TIMEOUT).await?;
            connection.query(DETECT_DISCONNECT).await
        };
        tokio::time::timeout(SILENCE, setup).await.ok().context("the walsender is silent")??;
        Ok(connection)
    }

    async fn connect(connector: &Connector) -> Result<Self> {
        dial(&connector.target, &connector.host, |stream, password| async {
            let mut connection = Self { stream, input: BytesMut::new(), output: BytesMut::new() };
            connection.log_in(&connector.target, password).await?;
            Ok(connection)
        })
        .await
    }

    async fn log_in(&mut self, target: &Target, password: Option<String>) -> Result<()> {
        let parameters = [
            ("user", target.user.as_str()),
            ("database", &target.dbname),
            ("application_name", &target.application_name),
            ("options", target.options.as_deref().unwrap_or_default()),
            ("client_encoding", "UTF8"),
            ("replication", "database"),
        ];
        frontend::startup_message(parameters, &mut self.output)?;
        let password =
            || password.as_deref().context("the server asks for a password, and none is given");
        let request = self.exchange().await?;
        ensure!(
            target.channel_binding != Binding::Require
                || matches!(request, Some(Message::AuthenticationSasl(_))),
            "channel_binding=require, but the server did not ask for SCRAM"
        );
        match request {
            Some(Message::AuthenticationOk) => {}
            Some(Message::AuthenticationCleartextPassword) => {
                frontend::password_message(password()?.as_bytes(), &mut self.output)?;
            }
            Some(Message::AuthenticationMd5Password(body)) => {
                let hash = md5_hash(target.user.as_bytes(), password()?.as_bytes(), body.salt());
                frontend::password_message(hash.as_bytes(), &mut self.output)?;
            }
            Some(Message::AuthenticationSasl(offer)) => {
                self.scram(&offer, password()?, target.channel_binding).await?
            }
            _ => bail!("the server asks for a kind of authentication that is not supported"),
        }
        self.until_ready().await.map(drop)
    }

    async fn scram(
        &mut self,
        offer: &AuthenticationSaslBody,
        password: &str,
        wanted: Binding,
    ) -> Result<()> {
        let offers_binding = offer.mechanisms().any(|name| Ok(name == SCRAM_SHA_256_PLUS))?;
        let (mechanism, binding) =
            match self.stream.end_point_hash.clone().filter(|_| wanted != Binding::Disable) {
                Some(hash) if offers_binding => {
                    (SCRAM_SHA_256_PLUS, ChannelBinding::tls_server_end_point(hash))
                }
                _ if wanted == Binding::Require => {
                    bail!("channel_binding=require, but the server did not offer it")
                }
                Some(_) => (SCRAM_SHA_256, ChannelBinding::unrequested()),
                None => (SCRAM_SHA_256, ChannelBinding::unsupported()),
            };
        let mut scram = ScramSha256::new(password.as_bytes(), binding);
        frontend::sasl_initial_response(mechanism, scram.message(), &mut self.output)?;
        let Some(Message::AuthenticationSaslContinue(challenge)) = self.exchange().await? else {
            bail!("the server broke off SCRAM");
        };
        scram.update(challenge.data())?;
        frontend::sasl_response(scram.message(), &mut self.output)?;
        let Some(Message::AuthenticationSaslFinal(proof)) = self.exchange().await? else {
            bail!("the server broke off SCRAM");
        };
        Ok(scram.finish(proof.data())?)
    }

    /// Runs `sql` and returns the first value of its last row.
    pub(crate) async fn query(&mut self, sql: &str) -> Result<Option<String>> {
        frontend::query(sql, &mut self.output)?;
        self.until_ready().await
    }

    async fn until_ready(&mut self) -> Result<Option<String>> {
        let mut value = None;
        loop {
            match self.exchange().await? {
                Some(Message::ReadyForQuery(_)) => return Ok(value),
                Some(Message::DataRow(row)) => {
                    let first = row.ranges().next()?.flatten();
                    value = first.map(|range| String::from_utf8_lossy(&row.buffer()[range]).into());
                }
                _ => {}
            }
        }
    }

    /// Starts streaming from `slot`, with these `options` for pgoutput. Transactions that committed
    /// before `from`, or before the position that was last confirmed, are left out.
    pub(crate) async fn start(&mut self, slot: &str, from: u64, options: &str) -> Result<()> {
        let from = PgLsn::from(from);
        let command = format!("START_REPLICATION SLOT {slot} LOGICAL {from} ({options})");
        frontend::query(&command, &mut self.output)?;
        while self.exchange().await?.is_some() {}
        Ok(())
    }

    /// The next message of the stream. Nothing is lost if this is cancelled.
    pub(super) async fn next(&mut self) -> Result<Bytes> {
        loop {
            match self.receive().await? {
                Some(Message::CopyData(data)) => return Ok(data.into_bytes()),
                Some(Message::ParameterStatus(_)) => {}
                Some(Message::NoticeResponse(notice)) => return Err(notice_as_error(&notice)?),
                _ => bail!("the server ended replication"),
            }
        }
    }

    /// Lets the server recycle the WAL before `position`. With `ask_reply`, it answers at once.
    pub(super) async fn confirm(&mut self, position: u64, ask_reply: bool) -> Result<()> {
        let mut update = vec![b'r'];
        // Written, flushed, applied, and a clock that only fills a column of pg_stat_replication.
        [position, position, position, 0].into_iter().for_each(|field| update.put_u64(field));
        update.push(ask_reply.into());
        frontend::CopyData::new(&update[..])?.write(&mut self.output);
        self.flush().await
    }

    async fn flush(&mut self) -> Result<()> {
        self.stream.write_all_buf(&mut self.output).await?;
        Ok(self.stream.flush().await?)
    }

    async fn exchange(&mut self) -> Result<Option<Message>> {
        self.flush().await?;
        self.receive().await
    }

    /// `None` is CopyBothResponse, which postgres-protocol's parser does not know.
    async fn receive(&mut self) -> Result<Option<Message>> {
        loop {
            if let [b'W', a, b, c, d, ..] = self.input[..] {
                let length = 1 + u32::from_be_bytes([a, b, c, d]) as usize;
                if self.input.len() >= length {
                    self.input.advance(length);
                    return Ok(None);
                }
            } else if let Some(message) = Message::parse(&mut self.input)? {
                let Message::ErrorResponse(error) = message else { return Ok(Some(message)) };
                return Err(server_error(&error)?);
            }
            if self.input.is_empty() && self.input.try_reclaim(16 * READ_SIZE) {
                // Frees the buffer after a large row has made it grow.
                self.input = BytesMut::new();
            }
            if self.input.capacity() - self.input.len() < READ_SIZE / 16 {
                self.input.reserve(READ_SIZE);
            }
            ensure!(
                self.stream.read_buf(&mut self.input).await? > 0,
                "the server closed the connection"
            );
        }
    }
}

fn server_error(error: &ErrorResponseBody) -> Result<anyhow::Error> {
    let (text, code) = (field(error.fields(), b'M')?, field(error.fields(), b'C')?);
    // The classes "data exception" and "program limit exceeded", raised while the plugin was running.
    let is_about_a_value = ["22", "54"].iter().any(|class| code.starts_with(class))
        && field(error.fields(), b'W')?.contains("pgoutput");
    Ok(match code == SqlState::UNDEFINED_OBJECT.code() {
        true => MissingObject(text).into(),
        false if is_about_a_value => Undecodable(text).into(),
        false => anyhow!(text),
    })
}

/// PostgreSQL 18 only warns of a missing publication, and then sends none of its rows. Earlier versions fail.
fn notice_as_error(notice: &NoticeResponseBody) -> Result<anyhow::Error> {
    let (text, routine) = (field(notice.fields(), b'M')?, field(notice.fields(), b'R')?);
    Ok(if routine == "LoadPublications" { MissingObject(text).into() } else { anyhow!(text) })
}

/// One field of an error or a notice, or an empty string if it has none.
fn field(mut fields: ErrorFields<'_>, tag: u8) -> Result<String> {
    let found = fields.find(|field| Ok(field.type_() == tag))?;
    Ok(found.map(|field| String::from_utf8_lossy(field.value_bytes()).into()).unwrap_or_default())
}
