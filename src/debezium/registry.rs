//! A schema registry with Confluent's API.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use pgcourier_sinks::{Failure, Rejection};
use reqwest::header::CONTENT_TYPE;
use reqwest::{Method, StatusCode, Url};
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Mutex;

use super::avro::are_equivalent;
use super::converter::Role;
use super::encoder::Unsent;
use crate::config::{ConfigError, SchemaRegistry};

const TIMEOUT: Duration = Duration::from_secs(10);
const MAX_ANSWER_BYTES: usize = 16 << 20;
/// An id is asked for again after this long, in case the registry has lost it.
const ID_LASTS: Duration = Duration::from_secs(300);
/// A refusal stands for this long, so that a table's whole backlog does not ask row by row.
const REFUSAL_LASTS: Duration = Duration::from_secs(5);
/// With more subjects than this, all are forgotten and asked for again.
const MAX_SUBJECTS: usize = 100_000;

pub(super) struct Registry {
    client: reqwest::Client,
    url: Url,
    login: Option<(String, Option<String>)>,
}

/// What the registry has said of one schema, by topic.
#[derive(Default)]
pub(super) struct Ids(parking_lot::Mutex<HashMap<Arc<str>, SharedAnswer>>);

type SharedAnswer = Arc<Mutex<Option<Answer>>>;

struct Answer {
    until: Instant,
    id: Result<u32, Rejection>,
}

#[derive(Default, Deserialize)]
struct Reply {
    id: Option<u32>,
    schema: Option<String>,
    message: Option<String>,
}

impl Registry {
    pub(super) fn new(config: &SchemaRegistry) -> Result<Self, ConfigError> {
        let url = Url::parse(config.url.expose().trim())
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https"));
        let hint = "write one such as \"http://registry:8081\"";
        let url = url.ok_or_else(|| ConfigError::at("url", "not an HTTP URL", hint))?;
        let unusable =
            |cause: String| ConfigError::at("ca_file", cause, "give the path of a PEM file");
        let mut client =
            reqwest::Client::builder().timeout(TIMEOUT).redirect(reqwest::redirect::Policy::none());
        if let Some(path) = &config.ca_file {
            let pem = std::fs::read(path)
                .map_err(|error| unusable(format!("cannot read it: {error}")))?;
            let certificates =
                reqwest::Certificate::from_pem_bundle(&pem).ok().filter(|all| !all.is_empty());
            client = client.tls_certs_only(
                certificates.ok_or_else(|| unusable("it has no certificate".into()))?,
            );
        }
        let password = config.password.as_ref().map(|password| password.expose().into());
        if password.is_some() && config.username.is_none() {
            return Err(ConfigError::at(
                "password",
                "there is no username",
                "add username = \"…\"",
            ));
        }
        Ok(Self {
            client: client.build().map_err(|error| unusable(error.to_string()))?,
            url,
            login: config.username.as_ref().map(|name| (name.expose().into(), password)),
        })
    }

    pub(super) async fn check(&self) -> Result<(), Failure> {
        match self.request(Method::GET, &["config"], None).await? {
            // The user may have rights only to its subjects.
            (status, _) if status.is_success() || status == StatusCode::FORBIDDEN => Ok(()),
            (status, _) => Err(self.failure(format_args!("it answers {status}"))),
        }
    }

    /// The id of `schema` as the key or the value of `topic`. It is registered if it is new.
    pub(super) async fn id(
        &self,
        ids: &Ids,
        topic: &Arc<str>,
        role: Role,
        schema: &str,
    ) -> Result<u32, Unsent> {
        let known = {
            let mut ids = ids.0.lock();
            if ids.len() > MAX_SUBJECTS {
                ids.clear();
            }
            ids.entry(topic.clone()).or_default().clone()
        };
        // Shards that need the same id wait for one request.
        let mut known = known.lock().await;
        if let Some(answer) = known.as_ref().filter(|answer| Instant::now() < answer.until) {
            return Ok(answer.id.clone()?);
        }
        let id = match (self.register(topic, role, schema).await, &*known) {
            (Ok(id), _) => id,
            (Err(_), Some(Answer { id: Ok(id), .. })) => Ok(*id),
            (Err(failure), _) => return Err(failure.into()),
        };
        let until = Instant::now() + if id.is_ok() { ID_LASTS } else { REFUSAL_LASTS };
        Ok(known.insert(Answer { until, id }).id.clone()?)
    }

    async fn register(
        &self,
        topic: &str,
        role: Role,
        schema: &str,
    ) -> Result<Result<u32, Rejection>, Failure> {
        let subject = &format!("{topic}-{}", role.name());
        // A key's bytes have the id, and choose the partition. So the id that Debezium used is kept, even if
        // its converter annotated the schema a little differently.
        if role == Role::Key
            && let (StatusCode::OK, Reply { id: Some(id), schema: Some(latest), .. }) = self
                .request(Method::GET, &["subjects", subject, "versions", "latest"], None)
                .await?
            && are_equivalent(&latest, schema)
        {
            return Ok(Ok(id));
        }
        // Finding a schema needs no right to write.
        if let (StatusCode::OK, Reply { id: Some(id), .. }) =
            self.request(Method::POST, &["subjects", subject], Some(schema)).await?
        {
            return Ok(Ok(id));
        }
        match self.request(Method::POST, &["subjects", subject, "versions"], Some(schema)).await? {
            (status, Reply { id: Some(id), .. }) if status.is_success() => Ok(Ok(id)),
            (
                status @ (StatusCode::CONFLICT | StatusCode::UNPROCESSABLE_ENTITY),
                Reply { message, .. },
            ) => {
                let message = String::from_iter(message.unwrap_or_default().chars().take(500));
                let reason = format!(
                    "the schema registry refuses the schema for subject {subject:?} ({status}): {message}"
                );
                Ok(Err(Rejection::transient(reason)))
            }
            (status, _) => Err(self
                .failure(format_args!("it answers {status}, and no id, for subject {subject:?}"))),
        }
    }

    /// Fails for an answer that says nothing about the request itself.
    async fn request(
        &self,
        method: Method,
        path: &[&str],
        schema: Option<&str>,
    ) -> Result<(StatusCode, Reply), Failure> {
        let mut url = self.url.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        let mut request = self.client.request(method, url);
        if let Some((username, password)) = &self.login {
            request = request.basic_auth(username, password.as_ref());
        }
        if let Some(schema) = schema {
            let body = json!({"schema": schema}).to_string();
            request =
                request.header(CONTENT_TYPE, "application/vnd.schemaregistry.v1+json").body(body);
        }
        let failure = |error: reqwest::Error| {
            self.failure(format_args!("{:#}", anyhow::Error::from(error.without_url())))
        };
        let mut response = request.send().await.map_err(failure)?;
        let (status, mut body) = (response.status(), Vec::new());
        if status.is_server_error() || matches!(status.as_u16(), 401 | 408 | 429) {
            return Err(self.failure(format_args!("it answers {status}")));
        }
        while let Some(chunk) = response.chunk().await.map_err(failure)? {
            body.extend_from_slice(&chunk);
            if body.len() > MAX_ANSWER_BYTES {
                return Err(self.failure("its answer is over 16 MiB"));
            }
        }
        Ok((status, serde_json::from_slice(&body).unwrap_or_default()))
    }

    fn failure(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::unavailable(format_args!(
            "the schema registry at {}: {cause}",
            self.url.origin().ascii_serialization()
        ))
    }
}
