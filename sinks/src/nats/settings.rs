//! The settings of both NATS sinks.

use std::path::PathBuf;

use crate::{Format, Template, TlsFiles};

/// The settings that both NATS sinks have.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// Servers of one cluster. A URL may hold `user:password@` or `token@`.
    pub urls: Vec<String>,
    /// The user. Overrides the one in the URL.
    pub username: Option<String>,
    /// The password. Overrides the one in the URL.
    pub password: Option<String>,
    /// The token. Overrides the one in the URL.
    pub token: Option<String>,
    /// A `.creds` file with a user's JWT and seed.
    pub credentials_file: Option<PathBuf>,
    /// Setting any of these files makes TLS mandatory, as a `tls://` URL does.
    pub tls: TlsFiles,
    /// The subject.
    pub topic: Template,
    /// How the body is encoded.
    pub format: Format,
}

impl Settings {
    /// The defaults.
    pub fn new(urls: Vec<String>) -> Self {
        Self {
            urls,
            username: None,
            password: None,
            token: None,
            credentials_file: None,
            tls: TlsFiles::default(),
            topic: Template::channel(),
            format: Format::Raw,
        }
    }
}
