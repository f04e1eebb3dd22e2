//! The listeners through which PyTorch's own client reaches a store. They never need the GIL.

use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use coordination_service::Error;
use coordination_service::tcpstore::Server;
use pyo3::prelude::*;

use crate::errors::checked;
use crate::stderr::{is_under_run, say};
use crate::store::Store;

/// A write that takes longer has met an outage, which the agent's own departure then waits out.
const LONGEST_DRAIN: Duration = Duration::from_secs(300);

/// Each with its process. It is locked only under the GIL or at the exit, so a forked child finds it unlocked.
static SERVERS: Mutex<Vec<(u32, Arc<Server>)>> = Mutex::new(Vec::new());

fn servers() -> MutexGuard<'static, Vec<(u32, Arc<Server>)>> {
    SERVERS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Serves a store to this user's TCPStore clients until the process ends, and returns the port on 127.0.0.1.
#[pyfunction]
pub fn _serve_tcpstore(py: Python<'_>, store: &Store) -> PyResult<u16> {
    let server = checked(py, Server::start(store.0.clone(), explain))?;
    let port = server.port();
    servers().push((process::id(), Arc::new(server)));
    Ok(port)
}

/// The client sees only that its connection has closed.
fn explain(error: &Error) {
    if error.root_cause().is_none() || !is_under_run() {
        say(&format!("a call to the store has failed: {error}"));
    }
}

/// Returns a function that waits for the writes which PyTorch has sent, and which get no reply.
pub fn drain() -> impl FnOnce() + Send {
    let mut own = servers().clone();
    own.retain(|(pid, _)| *pid == process::id());
    move || {
        own.iter()
            .for_each(|(_, server)| _ = server.drain(LONGEST_DRAIN))
    }
}
