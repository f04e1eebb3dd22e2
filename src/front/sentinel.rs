//! Sentinels: idle connections that tell a process's death from a firewall's reset.
//!
//! The kernel of a process that dies resets each connection that holds unread bytes, and closes the
//! others. A firewall only resets. A sentinel never holds unread bytes, and a live client never
//! closes it, so its close beside a reset of the control connection is the sign of a death.

use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use super::backend::Backend;
use super::connection::{Connection, Sentinel};
use crate::error::error;
use crate::protocol::{FrameReader, Reply, Request, small_frame};
use crate::state::ClientId;
use crate::transport::deadline::Deadline;

/// How far apart the ends of a dying process's connections may arrive.
const TOGETHER: Duration = Duration::from_millis(250);
const LOOKS: u32 = 5;
const REQUEST_BYTES: usize = 64;

/// Answers the only request of a connection that was opened to be a sentinel.
pub fn declare(
    backend: &impl Backend,
    connection: &Connection,
    frames: &mut FrameReader,
    client: ClientId,
) {
    let deadline = Deadline::after(backend.front().handshake_timeout);
    let mut source = connection.stream.reader_until(deadline);
    let Ok((_, Request::Sentinel)) = frames.message::<(u64, Request)>(&mut source, REQUEST_BYTES)
    else {
        return;
    };
    let sentinel = Sentinel::new(connection.stream.clone());
    let is_kept = backend.with_registry(|registry| registry.add_sentinel(client, sentinel));
    let reply = if is_kept {
        Reply::Done
    } else {
        Reply::Failed(error!(ResourceExhausted, "there is no room for a sentinel"))
    };
    connection.post(&small_frame(&reply));
}

/// Whether the client's sentinel was closed just as its control connection broke.
pub fn saw_a_death(backend: &impl Backend, control: &Arc<Connection>, client: ClientId) -> bool {
    let broke = Instant::now();
    for _ in 0..LOOKS {
        let sentinel = backend.with_registry(|registry| {
            let is_current = registry.is_current((client, None), control);
            registry.sentinel(client).filter(|_| is_current)
        });
        let Some(sentinel) = sentinel.filter(|_| !backend.is_stopped()) else {
            return false;
        };
        if let Some(closed) = sentinel.look() {
            return closed + TOGETHER > broke;
        }
        thread::sleep(TOGETHER / LOOKS);
    }
    false
}
