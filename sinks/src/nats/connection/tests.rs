//! A client that dies is noticed and replaced.

use std::sync::Arc;

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio_util::task::AbortOnDropHandle;

use super::{RESPONSE_TIMEOUT, Server, TASK_FAILED};
use crate::nats::settings::Settings;

/// Speaks just enough of the NATS protocol for a client to connect.
async fn answer_pings(socket: TcpStream) -> std::io::Result<()> {
    let (reader, mut writer) = socket.into_split();
    writer.write_all(b"INFO {}\r\n").await?;
    let mut lines = BufReader::new(reader).lines();
    while let Some(line) = lines.next_line().await? {
        if line == "PING" {
            writer.write_all(b"PONG\r\n").await?;
        }
    }
    Ok(())
}

async fn mock_server() -> (Server, AbortOnDropHandle<()>) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let settings = Settings::new(vec![listener.local_addr().unwrap().to_string()]);
    let task = tokio::spawn(async move {
        let mut clients = JoinSet::new();
        while let Ok((socket, _)) = listener.accept().await {
            clients.spawn(answer_pings(socket));
        }
    });
    (Server::new(settings, 1).unwrap(), AbortOnDropHandle::new(task))
}

#[tokio::test]
async fn a_panic_on_the_clients_thread_is_a_failure_and_replaces_the_connection() {
    let (server, _mock) = mock_server().await;
    let first = server.connection().await.unwrap();
    assert!(Arc::ptr_eq(&first, &server.connection().await.unwrap()));
    let result = first.run_on_client_thread::<()>(async { panic!("on purpose") }).await;
    assert_eq!(result, Err(TASK_FAILED));
    let second = server.connection().await.unwrap();
    assert!(!Arc::ptr_eq(&first, &second));
    assert_eq!(second.run_on_client_thread(async { 7 }).await, Ok(7));
}

#[tokio::test]
async fn the_end_of_the_clients_thread_fails_whatever_waits_for_it() {
    let (server, _mock) = mock_server().await;
    let mut connection = server.connect().await.unwrap();
    // Replacing the sender drops the real one, which stops the runtime and the client's tasks.
    connection._stop_runtime = oneshot::channel().0;
    let waiting = connection.unless_broken::<()>(std::future::pending());
    let result = tokio::time::timeout(RESPONSE_TIMEOUT, waiting).await.expect("the send hangs");
    assert_eq!(result, Err("the client stopped unexpectedly".into()));
    assert_eq!(connection.run_on_client_thread(async {}).await, Err(TASK_FAILED));
}
