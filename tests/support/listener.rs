//! A relay with its HTTP server turned on, and a client for it.

use reqwest::{Method, RequestBuilder, Response};
use serde_json::Value;

use super::{Db, Process, TIMEOUT, free_port};

pub struct Listener {
    pub relay: Process,
    pub port: u16,
}

impl Listener {
    /// On loopback. `config` may set `http.token`.
    pub async fn start(db: &Db, config: &str) -> Self {
        Self::on(db, "127.0.0.1", config).await
    }

    pub async fn on(db: &Db, address: &str, config: &str) -> Self {
        let port = free_port();
        let relay = db.relay(&format!("http.listen = '{address}:{port}'\n{config}"));
        relay.logs("listening").await;
        Self { relay, port }
    }

    pub fn url(&self, path: &str) -> String {
        format!("http://127.0.0.1:{}{path}", self.port)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        http_client().request(method, self.url(path))
    }

    pub async fn get(&self, path: &str) -> Response {
        self.request(Method::GET, path).send().await.unwrap()
    }

    pub async fn json(&self, path: &str) -> Value {
        self.get(path).await.error_for_status().unwrap().json().await.unwrap()
    }

    pub async fn metrics(&self) -> String {
        self.get("/metrics").await.text().await.unwrap()
    }
}

pub fn http_client() -> reqwest::Client {
    static CLIENT: std::sync::LazyLock<reqwest::Client> = std::sync::LazyLock::new(|| {
        reqwest::Client::builder()
            .no_proxy()
            .pool_max_idle_per_host(0)
            .timeout(TIMEOUT)
            .build()
            .unwrap()
    });
    CLIENT.clone()
}

/// Sends a request that must succeed.
pub async fn json_answer(request: reqwest::RequestBuilder) -> serde_json::Value {
    let response = request.send().await.unwrap();
    let (status, url) = (response.status(), response.url().clone());
    let answer = response.json().await.unwrap();
    assert!(status.is_success(), "{url}: {answer}");
    answer
}
