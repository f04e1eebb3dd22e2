//! A control connection's thread: it passes on each heartbeat, and is blocked in a read to see a close at once.

use std::io;
use std::sync::Arc;

use super::backend::Backend;
use super::connection::Connection;
use crate::protocol::lease::LOCKS_PER_CLIENT;
use crate::protocol::link::Control;
use crate::protocol::{FrameReader, SessionParams};
use crate::transport::deadline::Deadline;

pub fn serve(
    backend: &impl Backend,
    connection: &Arc<Connection>,
    frames: &mut FrameReader,
    control: Control,
    params: &SessionParams,
) -> io::Result<()> {
    // A report, the sections, a cancel and an ack for each slot, and a ticket for each lock.
    let limit = (32 << 10) + 24 * params.calls_in_flight + 8 * LOCKS_PER_CLIENT;
    while !connection.is_retired() {
        // Silence is for the staleness thread to judge, since it discounts this process's own pauses.
        frames.await_frame(&mut connection.stream.reader())?;
        let deadline = Deadline::after(params.heartbeat_timeout);
        let mut source = connection.stream.reader_until(deadline);
        let heartbeat = frames.message(&mut source, limit)?;
        // A close is dated, so that an old one, as by a proxy that drops idle connections, says nothing.
        if let Some(sentinel) = backend.heartbeat(connection, control, heartbeat) {
            sentinel.look();
        }
    }
    Ok(())
}
