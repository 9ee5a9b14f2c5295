//! Who may ask. A page of another site can make the operator's browser send requests here, and by
//! pointing its own name at 127.0.0.1 it could read the answers. So requests from another origin are
//! refused, and without a token so is any Host but loopback.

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
        // A browser cannot send a token with a page's own request. The page holds no data, and asks.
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
    // A proxy may rewrite Host, so the browser's own word counts where it gives one.
    let is_foreign = match (header("sec-fetch-site"), header(ORIGIN.as_str())) {
        (Some(site), _) => site != "same-origin" && site != "none",
        (None, origin) => origin
            .is_some_and(|origin| origin.split_once("://").is_none_or(|(_, from)| from != host)),
    };
    if is_foreign && path != "/" {
        return forbid("requests from other sites are refused");
    }
    match &api.token {
        Some(token) => {
            let given = header(AUTHORIZATION.as_str()).and_then(|value| value.split_once(' '));
            let given = given
                .filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer"))
                .map_or("", |(_, given)| given);
            match openssl::memcmp::eq(&sha256(given.trim().as_bytes()), &sha256(token.as_bytes())) {
                true => Ok(()),
                false => Err(ApiError::new(
                    StatusCode::UNAUTHORIZED,
                    "send the token, as Authorization: Bearer TOKEN",
                )),
            }
        }
        None if !api.on_loopback && path == "/metrics" => Ok(()),
        None if !api.on_loopback => forbid("beyond loopback this needs token under [http]"),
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
