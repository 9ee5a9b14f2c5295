//! The `stdout` sink: a line for each message.

use std::io::{ErrorKind, Write};

use async_trait::async_trait;

use crate::{Failure, Format, Message, Report, Sink};

/// Writes to standard output. A message is acknowledged when the operating system has taken it.
#[derive(Debug)]
pub struct Stdout {
    format: Format,
}

impl Stdout {
    /// The text of the [`Failure::Closed`] when the pipe's reader has gone.
    pub const NO_READER: &str = "standard output is closed";

    /// A sink that writes each body in `format`, followed by a newline.
    pub fn new(format: Format) -> Self {
        Self { format }
    }
}

#[async_trait]
impl Sink for Stdout {
    async fn send(&self, messages: &[Message], report: &mut Report) -> Result<(), Failure> {
        let payloads = messages.iter().filter_map(|message| message.payload.as_ref());
        let payload_bytes: usize = payloads.map(|payload| payload.bytes().len()).sum();
        let mut lines = Vec::with_capacity(payload_bytes + 192 * messages.len());
        for message in messages {
            self.format.write(message, &mut lines);
            lines.push(b'\n');
        }
        let write = tokio::task::spawn_blocking(move || std::io::stdout().lock().write_all(&lines));
        match write.await.map_err(Failure::unavailable)? {
            Ok(()) => report.acknowledge_all(),
            Err(error) if error.kind() == ErrorKind::BrokenPipe => {
                return Err(Failure::Closed(Self::NO_READER.into()));
            }
            // Part of a line may already be written, and a retry would append a whole line to it.
            // So stop instead of retrying.
            Err(error) => return Err(Failure::Closed(format!("cannot write output: {error}"))),
        }
        Ok(())
    }
}
