//! A TCP proxy on loopback that misbehaves on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::free_port;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    /// Closes every connection, and each new one.
    Down,
    /// Passes requests on and swallows the replies.
    DropReplies,
    /// Swallows everything, and tells neither side when the other hangs up.
    BlackHole,
}

/// A connection that has lost bytes is closed when the fault ends.
pub struct Proxy {
    pub port: u16,
    fault: watch::Sender<Fault>,
    requests: Arc<AtomicUsize>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server: u16) -> Self {
        Self::between(free_port(), server).await
    }

    pub async fn between(port: u16, server: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.unwrap();
        let (fault, requests) = (watch::Sender::new(Fault::None), Arc::new(AtomicUsize::new(0)));
        let (faults, counter) = (fault.clone(), requests.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                connections.spawn(carry(client, server, faults.subscribe(), counter.clone()));
            }
        });
        Self { port, fault, requests, _task: AbortOnDropHandle::new(task) }
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// How many bytes clients have sent.
    pub fn request_bytes(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}

async fn carry(
    client: TcpStream,
    server: u16,
    fault: watch::Receiver<Fault>,
    requests: Arc<AtomicUsize>,
) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", server)).await else { return };
    let [(from_client, to_client), (from_server, to_server)] = [client, server].map(|socket| {
        socket.set_nodelay(true).unwrap();
        socket.into_split()
    });
    let mut changes = fault.clone();
    let ended = async {
        if changes
            .wait_for(|fault| *fault != Fault::None)
            .await
            .is_ok_and(|fault| *fault != Fault::Down)
        {
            let _ = changes.wait_for(|fault| matches!(fault, Fault::None | Fault::Down)).await;
        }
    };
    let replies = AtomicUsize::new(0);
    tokio::select! {
        biased;
        () = ended => {}
        () = pump(from_client, to_server, &fault, &[Fault::BlackHole], &requests) => {}
        () = pump(from_server, to_client, &fault, &[Fault::BlackHole, Fault::DropReplies], &replies) => {}
    }
}

async fn pump(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    fault: &watch::Receiver<Fault>,
    lossy: &[Fault],
    count: &AtomicUsize,
) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        count.fetch_add(length, Ordering::Relaxed);
        let lost = lossy.contains(&fault.borrow());
        if !lost && to.write_all(&buffer[..length]).await.is_err() {
            break;
        }
    }
    if *fault.borrow() == Fault::BlackHole {
        std::future::pending().await
    }
}
