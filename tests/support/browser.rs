//! Headless Chromium, driven by WebDriver.

use std::os::unix::process::CommandExt;
use std::process::Command;

use base64::prelude::{BASE64_STANDARD, Engine};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Process, eventually, free_port, http_client, json_answer, scratch};

pub struct Browser {
    session: String,
    driver: Process,
    _profile: TempDir,
}

impl Browser {
    pub async fn start() -> Self {
        let (port, profile) = (free_port(), scratch());
        let mut command = Command::new("chromedriver");
        let driver = Process::serve(
            command.arg(format!("--port={port}")).env("TMPDIR", profile.path()).process_group(0),
            port,
        )
        .await;
        // Only loopback names resolve, so the browser cannot contact any other host.
        let arguments = [
            "--headless",
            "--no-sandbox",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-quic",
            "--no-proxy-server",
            "--disable-background-networking",
            "--disable-component-update",
            "--no-first-run",
            "--window-size=1280,1060",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        ];
        let wanted = json!({"goog:chromeOptions": {"args": arguments}, "goog:loggingPrefs": {"browser": "ALL"}});
        let mut browser =
            Self { session: format!("http://127.0.0.1:{port}/session"), driver, _profile: profile };
        let opened = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session += &format!("/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    pub async fn call(&self, path: &str, body: Value) -> Value {
        let request = http_client().post(format!("{}{path}", self.session));
        json_answer(request.json(&body)).await["value"].take()
    }

    pub async fn open(&self, url: &str) {
        self.call("/url", json!({ "url": url })).await;
    }

    pub async fn value(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
            .await
    }

    pub async fn until(&self, condition: &str) {
        eventually(condition, async || self.value(condition).await == true).await;
    }

    /// Waits until the element shows `text`.
    pub async fn shows(&self, selector: &str, text: &str) {
        self.until(&format!("document.querySelector({selector:?}).innerText.includes({text:?})"))
            .await;
    }

    async fn act(&self, selector: &str, action: &str, body: Value) {
        let found =
            self.call("/element", json!({"using": "css selector", "value": selector})).await;
        let id = found.as_object().unwrap().values().next().unwrap().as_str().unwrap();
        self.call(&format!("/element/{id}/{action}"), body).await;
    }

    pub async fn click(&self, selector: &str) {
        self.act(selector, "click", json!({})).await;
    }

    /// Types `text`, and presses Enter.
    pub async fn submit(&self, selector: &str, text: &str) {
        self.act(selector, "value", json!({ "text": format!("{text}\u{e007}") })).await;
    }

    pub async fn screenshot(&self) -> Vec<u8> {
        let answer = json_answer(http_client().get(format!("{}/screenshot", self.session))).await;
        BASE64_STANDARD.decode(answer["value"].as_str().unwrap()).unwrap()
    }
}

/// Kills the driver's process group, which includes the browser.
impl Drop for Browser {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.driver.id() as i32), Signal::SIGKILL);
    }
}
