//! A TCP proxy on loopback that injects network faults on request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering};

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    None,
    /// Closes every connection, and each new one.
    Down,
    /// Forwards requests and discards the replies.
    DropReplies,
    /// Discards everything, and does not tell either side when the other disconnects.
    BlackHole,
    /// Delays each chunk by this many milliseconds, and delivers it even if its sender has exited
    /// by then.
    Delay(u64),
    /// Limits each connection to this many bytes a second in each direction.
    Throttle(u64),
}

/// A connection that has lost bytes is closed when the fault ends.
pub struct Proxy {
    pub port: u16,
    fault: watch::Sender<Fault>,
    requests: Arc<AtomicUsize>,
    server: Arc<AtomicU16>,
    _task: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(server: u16) -> Self {
        Self::between(crate::process::free_port(), server).await
    }

    pub async fn between(port: u16, server: u16) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).await.expect("the port was free");
        let server = Arc::new(AtomicU16::new(server));
        let target = server.clone();
        let (fault, requests) = (watch::Sender::new(Fault::None), Arc::new(AtomicUsize::new(0)));
        let (faults, counter) = (fault.clone(), requests.clone());
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(serve_connection(
                    client,
                    target.load(Ordering::Relaxed),
                    faults.subscribe(),
                    counter.clone(),
                ));
            }
        });
        Self { port, fault, requests, server, _task: AbortOnDropHandle::new(task) }
    }

    pub fn set(&self, fault: Fault) {
        self.fault.send_replace(fault);
    }

    /// Sends new connections to another port.
    pub fn redirect(&self, server: u16) {
        self.server.store(server, Ordering::Relaxed);
    }

    /// How many bytes clients have sent.
    pub fn request_bytes(&self) -> usize {
        self.requests.load(Ordering::Relaxed)
    }
}

async fn serve_connection(
    client: TcpStream,
    server: u16,
    fault: watch::Receiver<Fault>,
    requests: Arc<AtomicUsize>,
) {
    let Ok(server) = TcpStream::connect(("127.0.0.1", server)).await else { return };
    let [(from_client, to_client), (from_server, to_server)] = [client, server].map(|socket| {
        let _ = socket.set_nodelay(true);
        socket.into_split()
    });
    let mut changes = fault.clone();
    let ended = async {
        if changes
            .wait_for(|fault| !matches!(fault, Fault::None | Fault::Delay(_) | Fault::Throttle(_)))
            .await
            .is_ok_and(|fault| *fault != Fault::Down)
        {
            let _ = changes
                .wait_for(|fault| !matches!(fault, Fault::BlackHole | Fault::DropReplies))
                .await;
        }
    };
    let replies = AtomicUsize::new(0);
    tokio::select! {
        biased;
        () = ended => {}
        () = forward(from_client, to_server, &fault, &[Fault::BlackHole], &requests) => {}
        () = forward(from_server, to_client, &fault, &[Fault::BlackHole, Fault::DropReplies], &replies) => {}
    }
}

async fn forward(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    fault: &watch::Receiver<Fault>,
    lossy: &[Fault],
    count: &AtomicUsize,
) {
    let (mut buffer, mut lost) = (vec![0; 64 << 10], false);
    while let Ok(length @ 1..) = from.read(&mut buffer).await {
        count.fetch_add(length, Ordering::Relaxed);
        let now = *fault.borrow();
        match now {
            Fault::Delay(milliseconds) => crate::process::sleep(milliseconds).await,
            Fault::Throttle(rate) => crate::process::sleep(length as u64 * 1000 / rate).await,
            _ => {}
        }
        // Once a connection has lost bytes, it must never forward later ones, even if the fault
        // ends at once. TCP does not deliver a stream with a gap in it.
        lost |= lossy.contains(&now);
        if (lost && !lossy.contains(&now))
            || (!lost && to.write_all(&buffer[..length]).await.is_err())
        {
            break;
        }
    }
    if *fault.borrow() == Fault::BlackHole {
        std::future::pending().await
    }
}
