//! Access control: the token, and protection against other web sites.
//!
//! A page on another site can make an operator's browser send requests to this server, so
//! cross-origin requests are refused. That site could also point its own domain name at 127.0.0.1
//! (DNS rebinding), which makes its requests same-origin and lets it read the answers. So when there
//! is no token, the Host header must be `localhost` or a loopback address.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{AUTHORIZATION, HOST, ORIGIN, WWW_AUTHENTICATE};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use openssl::sha::sha256;

use super::api::Api;
use super::console;
use super::error::ApiError;

const SECURITY_HEADERS: [(&str, &str); 4] = [
    ("cache-control", "no-store"),
    ("cross-origin-resource-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
];

pub(super) async fn guard(State(api): State<Arc<Api>>, request: Request, next: Next) -> Response {
    let challenge = [(WWW_AUTHENTICATE, "Bearer")];
    let response = match authorize(&api, request.uri().path(), request.headers()) {
        Ok(()) => next.run(request).await,
        Err(error) if error.status != StatusCode::UNAUTHORIZED => error.into_response(),
        // A browser cannot add a token when it loads a page. So the console's page is sent with the
        // 401. It contains no data, and prompts for the token.
        Err(error) if request.uri().path() == "/" => {
            (error.status, challenge, console::page()).into_response()
        }
        Err(error) => (challenge, error).into_response(),
    };
    (SECURITY_HEADERS, response).into_response()
}

fn authorize(api: &Api, path: &str, headers: &HeaderMap) -> Result<(), ApiError> {
    let header = |name: &str| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let forbid = |problem| Err(ApiError::new(StatusCode::FORBIDDEN, problem));
    if path == "/healthz" || path == "/readyz" {
        return Ok(());
    }
    let host = header(HOST.as_str()).unwrap_or_default();
    // Prefer the browser's Sec-Fetch-Site. Comparing Origin with Host fails behind a proxy that
    // rewrites Host.
    let is_cross_origin = match (header("sec-fetch-site"), header(ORIGIN.as_str())) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, origin) => origin
            .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host)),
    };
    if is_cross_origin && path != "/" {
        return forbid("requests from other sites are refused");
    }
    match &api.token {
        Some(token) => {
            let given = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
            let given = given
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                .map_or("", |(_, given)| given);
            // Hashing gives both sides the same length, which the constant-time comparison needs.
            match openssl::memcmp::eq(&sha256(given.trim().as_bytes()), &sha256(token.as_bytes())) {
                true => Ok(()),
                false => Err(ApiError::new(
                    StatusCode::UNAUTHORIZED,
                    "send the token, as Authorization: Bearer TOKEN",
                )),
            }
        }
        None if !api.on_loopback && path == "/metrics" => Ok(()),
        None if !api.on_loopback => forbid(
            "this server listens on a non-loopback address, so this route needs a token; set token under [http]",
        ),
        None if !is_loopback(host) => {
            forbid("without a token the Host must be localhost or a loopback address")
        }
        None => Ok(()),
    }
}

fn is_loopback(host: &str) -> bool {
    host.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.eq_ignore_ascii_case("localhost")
            || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
    })
}
