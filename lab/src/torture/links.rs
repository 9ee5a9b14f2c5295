//! The network between a client and one service.

use std::sync::Arc;

use futures_util::future::join_all;

use crate::proxy::{Fault, Proxy};

/// A proxy for each of the service's nodes. A fault hits them all.
#[derive(Clone)]
pub struct Link(Arc<[Proxy]>);

impl Link {
    pub fn new(proxies: Vec<Proxy>) -> Self {
        Self(proxies.into())
    }

    pub async fn to(ports: &[u16]) -> Self {
        Self::new(join_all(ports.iter().map(|port| Proxy::to(*port))).await)
    }

    pub fn ports(&self) -> Vec<u16> {
        self.0.iter().map(|proxy| proxy.port).collect()
    }

    pub fn set(&self, fault: Fault) {
        self.0.iter().for_each(|proxy| proxy.set(fault));
    }

    /// Sends new connections to another port, as when a host name is pointed at a new primary.
    pub fn redirect(&self, port: u16) {
        self.0.iter().for_each(|proxy| proxy.redirect(port));
    }
}
