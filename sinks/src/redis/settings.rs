//! The settings of both Redis sinks.

use crate::{Format, Template, TlsFiles};

/// The settings that both Redis sinks have.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Settings {
    /// The server; or the sentinels, or some of the cluster's nodes.
    pub urls: Vec<String>,
    /// What `urls` point at.
    pub topology: Topology,
    /// The ACL user on the servers that hold data, in place of the URL's.
    pub username: Option<String>,
    /// The password on the servers that hold data, in place of the URL's.
    pub password: Option<String>,
    /// For `rediss://` URLs.
    pub tls: TlsFiles,
    /// The PUB/SUB channel or the stream's key.
    pub topic: Template,
    /// The layout of the body.
    pub format: Format,
}

/// How Redis is deployed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Topology {
    /// One server.
    Single,
    /// Sentinels that know the master of this name.
    Sentinel(String),
    /// Redis Cluster.
    Cluster,
}

impl Settings {
    /// The defaults for a single server.
    pub fn new(urls: Vec<String>) -> Self {
        Self {
            urls,
            topology: Topology::Single,
            username: None,
            password: None,
            tls: TlsFiles::default(),
            topic: Template::channel(),
            format: Format::Envelope,
        }
    }
}
