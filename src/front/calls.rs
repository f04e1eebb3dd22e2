//! A call connection's thread: read, hand over, park if need be, reply.

use std::io::{self, ErrorKind, Read, Write};
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::backend::Backend;
use super::connection::Connection;
use super::intake::{Received, receive};
use super::replies::Delivery;
use crate::error::error;
use crate::limits::heartbeat_interval;
use crate::protocol::link::Caller;
use crate::protocol::{FrameReader, Reply, SessionParams, small_frame};
use crate::state::CallId;
use crate::transport::deadline::Deadline;
use crate::transport::stream::Stream;

pub fn serve(
    backend: &impl Backend,
    connection: &Arc<Connection>,
    frames: &mut FrameReader,
    CallId { client, slot }: CallId,
    params: &SessionParams,
) -> io::Result<()> {
    while !connection.is_retired() {
        let received = next_request(backend, connection, frames, params)?;
        let answer = match received.request {
            Ok((sequence, request)) => {
                let caller = Caller {
                    client,
                    slot,
                    sequence,
                };
                backend.request(connection, caller, request, received.payload)
            }
            Err(undecodable) => Some(undecodable.into()),
        };
        drop(received.decoding);
        let delivery = match answer {
            Some(answer) => Some(Delivery { answer, sent: 0 }),
            None => await_delivery(connection, params.heartbeat_timeout)?,
        };
        if let Some(delivery) = delivery {
            delivery.finish(&mut connection.stream.writer())?;
        }
    }
    Ok(())
}

/// Parks until the answer comes. Returns `None` if the connection is retired before it is decided.
fn await_delivery(
    connection: &Connection,
    heartbeat_timeout: Duration,
) -> io::Result<Option<Delivery>> {
    let interval = heartbeat_interval(heartbeat_timeout);
    loop {
        let delivery = connection.mailbox.park(interval);
        if delivery.is_some() || connection.mailbox.is_abandoned() {
            return Ok(delivery);
        }
        send_keep_alive(&connection.stream)?;
    }
}

pub fn send_keep_alive(stream: &Stream) -> io::Result<()> {
    stream.writer().write_all(&small_frame(&Reply::Waiting))
}

/// Waits for the next frame. A client that breaks the framing is told so, and its connection ends.
fn next_request(
    backend: &impl Backend,
    connection: &Connection,
    frames: &mut FrameReader,
    params: &SessionParams,
) -> io::Result<Received> {
    let mut source = KeepAliveReader {
        stream: &connection.stream,
        heartbeat_timeout: params.heartbeat_timeout,
        has_begun: !frames.unread().is_empty(),
        silent_since: None,
    };
    frames.await_frame(&mut source)?;
    let received = receive(backend.front(), params, frames, &mut source);
    if let Err(error) = &received
        && error.kind() == ErrorKind::InvalidData
    {
        let refusal = error!(InvalidArgument, "malformed frame: {error}");
        connection.post(&small_frame(&Reply::Failed(refusal)));
    }
    received
}

/// Says "still waiting" while a large request trickles in. The client may have written its last byte
/// long before, and would otherwise take the silence for a dead connection.
struct KeepAliveReader<'a> {
    stream: &'a Stream,
    heartbeat_timeout: Duration,
    /// Until some of the request has come, a read may wait for ever.
    has_begun: bool,
    /// `None` until the next read after that, which a small request never needs.
    silent_since: Option<Instant>,
}

impl KeepAliveReader<'_> {
    fn read_step(&mut self, buffer: &mut [u8]) -> io::Result<Option<usize>> {
        if !self.has_begun {
            self.has_begun = true;
            return self.stream.reader().read_step(buffer);
        }
        let silent_since = self.silent_since.get_or_insert_with(Instant::now);
        if silent_since.elapsed() >= heartbeat_interval(self.heartbeat_timeout) {
            send_keep_alive(self.stream)?;
            *silent_since = Instant::now();
        }
        let deadline = Deadline::after(self.heartbeat_timeout);
        self.stream.reader_until(deadline).read_step(buffer)
    }
}

impl Read for KeepAliveReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            if let Some(count) = self.read_step(buffer)? {
                return Ok(count);
            }
        }
    }
}
