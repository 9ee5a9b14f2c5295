//! The web console: one page with its style and script inlined. Its Content-Security-Policy allows
//! only those two, and requests to this server.

use std::sync::LazyLock;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};

const STYLE: &str = include_str!("../../console/console.css");
const SCRIPT: &str = include_str!("../../console/console.js");

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("../../console/index.html")
        .replace("<style></style>", &format!("<style>{STYLE}</style>"))
        .replace("<script></script>", &format!("<script type=\"module\">{SCRIPT}</script>"))
});

static POLICY: LazyLock<String> = LazyLock::new(|| {
    // A browser turns CRLF into LF before it hashes, and a checkout on Windows may have CRLF.
    let [style, script] = [STYLE, SCRIPT].map(|text| {
        BASE64_STANDARD.encode(openssl::sha::sha256(text.replace('\r', "").as_bytes()))
    });
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    )
});

pub(super) fn page() -> Response {
    ([(CONTENT_SECURITY_POLICY, POLICY.as_str())], Html(PAGE.as_str())).into_response()
}
