//! PyTorch's TCPStore protocol, served on loopback over a [`Store`].
//!
//! PyTorch then uses its own C++ client, so none of its threads needs Python's GIL to reach the store.

mod connection;
mod keys;
mod poll;
pub(crate) mod wire;

use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};
use std::{io, thread};

use parking_lot::Mutex;

use self::connection::Connection;
use self::keys::Keys;
use crate::agent::Store;
use crate::error::{Error, Result};
use crate::sys::sockets;
use crate::transport::net::spawn;

const MOST_CONNECTIONS: usize = 1024;

/// Serves this user's processes until this process ends, since PyTorch never says when it has let go of a store.
pub struct Server {
    port: u16,
    connections: Arc<Mutex<Vec<Weak<Connection>>>>,
}

impl Server {
    /// Listens on a free port of 127.0.0.1.
    ///
    /// The protocol has no errors, so a call that fails closes its connection. `on_error` first gets the reason.
    pub fn start(store: Store, on_error: fn(&Error)) -> Result<Server> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?;
        let server = Server {
            port: listener.local_addr()?.port(),
            connections: Arc::default(),
        };
        let (connections, keys) = (server.connections.clone(), Keys::new(store));
        spawn("coord-tcpstore", None, move || {
            for stream in listener.incoming() {
                if let Err(cause) = stream.and_then(|it| admit(it, &connections, &keys, on_error)) {
                    crate::logging::warn!("a connection to PyTorch's store was refused: {cause}");
                    // A lack of descriptors would otherwise have this spin.
                    thread::sleep(Duration::from_millis(10));
                }
            }
        })?;
        Ok(server)
    }

    /// The port that it listens on.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Waits until the writes that clients have sent are applied, or for `timeout`. Returns whether they are.
    ///
    /// A write gets no reply, so call this before the store's agent leaves.
    pub fn drain(&self, timeout: Duration) -> bool {
        let began = Instant::now();
        let connections = Vec::from_iter(self.connections.lock().iter().filter_map(Weak::upgrade));
        while connections.iter().any(|it| it.has_work()) {
            if began.elapsed() >= timeout {
                return false;
            }
            thread::sleep(Duration::from_millis(1));
        }
        true
    }
}

fn admit(
    stream: TcpStream,
    connections: &Mutex<Vec<Weak<Connection>>>,
    keys: &Keys,
    on_error: fn(&Error),
) -> io::Result<()> {
    // PyTorch keeps pickles in its store, so another user's write would run code here.
    let is_own = sockets::is_own(stream.peer_addr()?, stream.local_addr()?.port());
    let mut connections = connections.lock();
    connections.retain(|it| it.strong_count() > 0);
    if !is_own || connections.len() >= MOST_CONNECTIONS {
        stream.shutdown(Shutdown::Both)?;
        return Err(io::Error::other(match is_own {
            true => format!("it has {MOST_CONNECTIONS} already"),
            false => "it is not of a live process of this user".to_owned(),
        }));
    }
    let connection = Arc::new(Connection::new(stream, keys.clone())?);
    connections.push(Arc::downgrade(&connection));
    spawn("coord-tcpstore", None, move || connection.serve(on_error)).map_err(io::Error::other)?;
    Ok(())
}
