//! A proxy for a plaintext Kafka listener that holds single requests back, as a network can.
//!
//! ```text
//!   client ── request ──► proxy          intercept: the request waits in the proxy
//!   client ◄─── close ─── proxy          disconnect: the client connects again, and retries
//!   client ── retry ────────────► broker
//!                         proxy ► broker deliver: the first copy arrives after all
//! ```

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

/// Kafka's default `socket.request.max.bytes`.
const MAX_FRAME: usize = 100 << 20;

/// A kind of request, with its API key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Api {
    Produce = 0,
    InitProducerId = 22,
    AddPartitionsToTxn = 24,
    AddOffsetsToTxn = 25,
    EndTxn = 26,
    TxnOffsetCommit = 28,
}

/// The broker's listener must advertise the proxy's port, or clients will go around it.
pub struct KafkaProxy {
    pub port: u16,
    traffic: Arc<Mutex<Traffic>>,
    _task: AbortOnDropHandle<()>,
}

#[derive(Default)]
struct Traffic {
    /// Who waits for a request, and for which kind. The first to ask gets the first request.
    waiting: Vec<(Api, oneshot::Sender<Intercepted>)>,
    /// How many requests have been seen, by API key.
    counts: HashMap<i16, usize>,
    /// The topic whose next Produce request is to be refused.
    to_refuse: Option<String>,
}

/// A request that waits in the proxy, and so do the later ones of its connection. Dropping it lets
/// it go on to the broker.
pub struct Intercepted {
    disconnect: oneshot::Sender<oneshot::Sender<Delayed>>,
}

/// A request whose client has lost its connection. Dropping it loses the request.
pub struct Delayed {
    request: Frame,
    to_broker: OwnedWriteHalf,
    replies: Replies,
}

impl KafkaProxy {
    /// Listens on `port`, and forwards to the port `broker`. Both are on loopback.
    pub async fn between(port: u16, broker: u16) -> io::Result<Self> {
        let listener = TcpListener::bind(("127.0.0.1", port)).await?;
        let traffic = Arc::<Mutex<Traffic>>::default();
        let shared = traffic.clone();
        let task = tokio::spawn(async move {
            let mut connections = JoinSet::new();
            while let Ok((client, _)) = listener.accept().await {
                while connections.try_join_next().is_some() {}
                connections.spawn(serve_connection(client, broker, shared.clone()));
            }
        });
        Ok(Self { port, traffic, _task: AbortOnDropHandle::new(task) })
    }

    /// Stops the next request of this kind, counted from this call and not from the first poll.
    pub fn intercept(&self, api: Api) -> impl Future<Output = Intercepted> + use<> {
        let (sender, receiver) = oneshot::channel();
        self.traffic.lock().expect("not poisoned").waiting.push((api, sender));
        async move {
            match receiver.await {
                Ok(request) => request,
                Err(_) => std::future::pending().await,
            }
        }
    }

    /// Makes the client retry its next request of this kind, and delivers the first copy `delay`
    /// later. It waits for as long as no such request comes.
    pub async fn delay_next(&self, api: Api, delay: Duration) -> io::Result<()> {
        let delayed = self.intercept(api).await.disconnect().await?;
        tokio::time::sleep(delay).await;
        delayed.deliver().await
    }

    /// Has the broker answer the next Produce request for `topic` as if it had not heard of the topic
    /// yet, by changing a letter of the name.
    pub fn refuse_next(&self, topic: &str) {
        self.traffic.lock().expect("not poisoned").to_refuse = Some(topic.into());
    }

    /// How many requests of this kind clients have sent.
    pub fn count(&self, api: Api) -> usize {
        let traffic = self.traffic.lock().expect("not poisoned");
        traffic.counts.get(&(api as i16)).copied().unwrap_or(0)
    }
}

impl Traffic {
    /// Counts `request`, and returns whoever waits for it.
    fn record(&mut self, request: &mut Frame) -> Option<oneshot::Sender<Intercepted>> {
        let key = request.api_key();
        if let Some(topic) = self.to_refuse.as_ref().filter(|_| key == Api::Produce as i16)
            && let Some(at) = request.0.windows(topic.len()).position(|it| it == topic.as_bytes())
        {
            (request.0[at], self.to_refuse) = (b'-', None);
        }
        *self.counts.entry(key).or_default() += 1;
        self.waiting.retain(|(_, waiter)| !waiter.is_closed());
        let index = self.waiting.iter().position(|(api, _)| *api as i16 == key)?;
        Some(self.waiting.remove(index).1)
    }
}

impl Intercepted {
    /// Lets the request go on to the broker.
    pub fn forward(self) {}

    /// Closes the client's connection, so that it retries, and keeps the broker's open.
    pub async fn disconnect(self) -> io::Result<Delayed> {
        let (sender, delayed) = oneshot::channel();
        let _ = self.disconnect.send(sender);
        delayed.await.map_err(|_| io::Error::other("the proxy has stopped"))
    }
}

impl Delayed {
    /// Sends the request on its original connection, and waits until the broker has answered it.
    pub async fn deliver(mut self) -> io::Result<()> {
        self.to_broker.write_all(&self.request.0).await?;
        while let Some(reply) = self.replies.frames.recv().await {
            if reply.answers(&self.request) {
                return Ok(());
            }
        }
        Err(io::Error::other("the broker closed the connection without an answer"))
    }
}

/// A request or a reply, with the four bytes of its length.
struct Frame(Vec<u8>);

impl Frame {
    async fn read(from: &mut (impl AsyncRead + Unpin)) -> io::Result<Self> {
        let length = from.read_u32().await?;
        if length as usize > MAX_FRAME || length < 4 {
            return Err(io::Error::other("not a Kafka frame"));
        }
        let mut bytes = vec![0; 4 + length as usize];
        bytes[..4].copy_from_slice(&length.to_be_bytes());
        from.read_exact(&mut bytes[4..]).await?;
        Ok(Self(bytes))
    }

    fn api_key(&self) -> i16 {
        i16::from_be_bytes([self.0[4], self.0[5]])
    }

    /// A reply starts with the correlation id, which a request has after its API key and version.
    fn answers(&self, request: &Self) -> bool {
        self.0.get(4..8) == request.0.get(8..12)
    }
}

/// The broker's replies. A task reads them, so that giving up on one never loses half a frame.
struct Replies {
    frames: mpsc::Receiver<Frame>,
    _task: AbortOnDropHandle<()>,
}

impl Replies {
    fn read(mut from_broker: OwnedReadHalf) -> Self {
        let (sender, frames) = mpsc::channel(1);
        let task = tokio::spawn(async move {
            while let Ok(reply) = Frame::read(&mut from_broker).await
                && sender.send(reply).await.is_ok()
            {}
        });
        Self { frames, _task: AbortOnDropHandle::new(task) }
    }

    async fn forward(&mut self, mut to_client: OwnedWriteHalf) {
        while let Some(reply) = self.frames.recv().await
            && to_client.write_all(&reply.0).await.is_ok()
        {}
    }
}

async fn serve_connection(client: TcpStream, broker: u16, traffic: Arc<Mutex<Traffic>>) {
    let Ok(broker) = TcpStream::connect(("127.0.0.1", broker)).await else { return };
    let [(from_client, to_client), (from_broker, mut to_broker)] = [client, broker].map(|socket| {
        let _ = socket.set_nodelay(true);
        socket.into_split()
    });
    let mut replies = Replies::read(from_broker);
    let held = tokio::select! {
        held = forward_requests(from_client, &mut to_broker, &traffic) => held.ok(),
        () = replies.forward(to_client) => None,
    };
    if let Some((request, holder)) = held {
        let _ = holder.send(Delayed { request, to_broker, replies });
    }
}

/// Forwards requests until one is to be delayed. Returns it, and where to hand it over.
async fn forward_requests(
    mut from_client: OwnedReadHalf,
    to_broker: &mut OwnedWriteHalf,
    traffic: &Mutex<Traffic>,
) -> io::Result<(Frame, oneshot::Sender<Delayed>)> {
    loop {
        let mut request = Frame::read(&mut from_client).await?;
        let waiter = traffic.lock().expect("not poisoned").record(&mut request);
        if let Some(waiter) = waiter {
            let (disconnect, decision) = oneshot::channel();
            drop(waiter.send(Intercepted { disconnect }));
            if let Ok(holder) = decision.await {
                return Ok((request, holder));
            }
        }
        to_broker.write_all(&request.0).await?;
    }
}
