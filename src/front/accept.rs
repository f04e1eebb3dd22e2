//! The accept loop: a thread for each connection, and a bound on what the unidentified can hold.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::io::ErrorKind;
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, unbounded};
use parking_lot::Mutex;
use socket2::SockRef;

use super::connection::Connection;
use super::throttle::Throttle;
use crate::error::{Result, error};
use crate::sys::{memory, threads};
use crate::transport::fork::Listed;
use crate::transport::net::{SMALL_STACK, acceptable_by, deadline_after, spawn};
use crate::transport::stream::Stream;

/// How long a new connection is safe from being pushed out, and the pause when something has run out.
const GRACE: Duration = Duration::from_millis(50);
const REAP_INTERVAL: Duration = Duration::from_millis(250);
const TOO_MANY: &str = "has too many connections (connections, --max-connections)";

#[derive(Clone, Copy)]
pub struct AcceptLimits {
    /// The most that may be open at once.
    pub connections: usize,
    /// The most of those that have not finished a handshake.
    pub unidentified: usize,
    /// How many are sure to come, and get their threads ahead of time.
    pub expected: usize,
}

struct Unidentified {
    connection: Arc<Connection>,
    accepted: Instant,
}

/// What the accept loop shares with the threads that it starts.
struct Listening {
    listener: Listed<TcpListener>,
    closed: AtomicBool,
    /// A relay has come, so the tasks that were expected need no threads.
    has_relays: AtomicBool,
    /// By serial number, so the oldest is first.
    unidentified: Mutex<BTreeMap<u64, Unidentified>>,
    /// The serial numbers of threads that have ended. It holds at most one for each thread.
    finished: Sender<u64>,
}

/// A connection on its own thread.
pub struct Incoming {
    pub connection: Arc<Connection>,
    serial: u64,
    shared: Arc<Listening>,
}

impl Incoming {
    /// Makes it safe from being pushed out. Returns false if that has already happened.
    pub fn identify(&self) -> bool {
        self.shared
            .unidentified
            .lock()
            .remove(&self.serial)
            .is_some()
    }

    /// Says that it is a lane of a relay's link.
    pub fn note_relay(&self) {
        self.shared.has_relays.store(true, SeqCst);
    }
}

impl Drop for Incoming {
    fn drop(&mut self) {
        self.identify();
        let _ = self.shared.finished.send(self.serial);
    }
}

pub struct Acceptor {
    shared: Arc<Listening>,
    thread: JoinHandle<Threads>,
}

struct Threads {
    /// By their connections' serial numbers.
    running: HashMap<u64, JoinHandle<()>>,
    finished: Receiver<u64>,
}

impl Threads {
    /// Joins those that have ended, waiting until `deadline` for the first. Returns whether any had.
    fn reap(&mut self, deadline: Option<Instant>) -> bool {
        let mut next = match deadline {
            Some(deadline) => self.finished.recv_deadline(deadline).ok(),
            None => self.finished.try_recv().ok(),
        };
        let any_ended = next.is_some();
        while let Some(serial) = next {
            if let Some(thread) = self.running.remove(&serial) {
                let _ = thread.join();
            }
            next = self.finished.try_recv().ok();
        }
        any_ended
    }
}

impl Acceptor {
    /// `busy` makes what is sent to a connection that there is no room for, from the reason.
    pub fn start(
        listener: TcpListener,
        limits: AcceptLimits,
        busy: fn(&str) -> Vec<u8>,
        serve: impl Fn(&Incoming) + Clone + Send + 'static,
    ) -> Result<Acceptor> {
        listener.set_nonblocking(true)?;
        // Linux stalls a threaded process for milliseconds each time that its descriptor table doubles,
        // so the table is grown now, and not in the middle of a join.
        let _ = rustix::io::fcntl_dupfd_cloexec(
            &listener,
            (limits.expected + 16).try_into().unwrap_or(0),
        );
        let (sender, finished) = unbounded();
        let shared = Arc::new(Listening {
            listener: Listed::new(listener),
            closed: false.into(),
            has_relays: false.into(),
            unidentified: Mutex::default(),
            finished: sender,
        });
        let threads = Threads {
            running: HashMap::new(),
            finished,
        };
        let accepting = Loop {
            shared: shared.clone(),
            limits,
            busy,
            threads,
            spares: VecDeque::new(),
            log: Throttle::default(),
        };
        let thread = spawn("coord-accept", Some(SMALL_STACK), move || {
            accepting.run(serve)
        })?;
        Ok(Acceptor { shared, thread })
    }

    /// Stops accepting.
    pub fn close(&self) {
        self.shared.closed.store(true, SeqCst);
        let _ = SockRef::from(&*self.shared.listener).shutdown(Shutdown::Both);
    }

    /// Joins every thread. From the deadline on, `force` must end those that are blocked.
    pub fn join(self, mut deadline: Instant, force: impl Fn()) {
        let Ok(mut threads) = self.thread.join() else {
            return;
        };
        let unidentified = std::mem::take(&mut *self.shared.unidentified.lock());
        for entry in unidentified.into_values() {
            entry.connection.cut();
        }
        while !threads.running.is_empty() {
            if !threads.reap(Some(deadline)) {
                force();
                deadline = deadline_after(GRACE);
            }
        }
    }
}

/// A thread that waits to be given one connection, or `None`.
struct Spare {
    incoming: Arc<OnceLock<Option<Incoming>>>,
    thread: JoinHandle<()>,
}

impl Spare {
    fn start(serve: impl Fn(&Incoming) + Send + 'static) -> Result<Spare> {
        if let Some(shortage) = memory::shortage() {
            return Err(error!(ResourceExhausted, "{shortage}"));
        }
        let incoming = Arc::new(OnceLock::<Option<Incoming>>::new());
        let awaited = incoming.clone();
        let thread = spawn("coord-conn", Some(SMALL_STACK), move || {
            // Not `OnceLock::wait`, whose wake-all makes the kernel search through the other spares.
            while awaited.get().is_none() {
                thread::park();
            }
            if let Some(Some(incoming)) = awaited.get() {
                serve(incoming);
            }
        })?;
        Ok(Spare { incoming, thread })
    }

    fn give(self, incoming: Option<Incoming>) -> JoinHandle<()> {
        let _ = self.incoming.set(incoming);
        self.thread.thread().unpark();
        self.thread
    }
}

struct Loop {
    shared: Arc<Listening>,
    limits: AcceptLimits,
    /// What a connection gets when there is no room for it.
    busy: fn(&str) -> Vec<u8>,
    threads: Threads,
    /// Started while the loop is idle, since that is much of what a join would cost.
    /// The oldest is used first, which is the one that the kernel finds first.
    spares: VecDeque<Spare>,
    log: Throttle,
}

impl Loop {
    fn run(mut self, serve: impl Fn(&Incoming) + Clone + Send + 'static) -> Threads {
        let mut spares_due = self.limits.expected;
        for serial in 0.. {
            if self.shared.closed.load(SeqCst) {
                break;
            }
            self.threads.reap(None);
            if self.shared.has_relays.load(SeqCst) {
                spares_due = 0;
                self.end_spares();
            }
            match self.shared.listener.accept() {
                Ok((socket, peer)) => {
                    if self.spares.is_empty() {
                        spares_due = spares_due.saturating_sub(1);
                    }
                    self.admit(serial, socket, peer, serve.clone());
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock && spares_due > 0 => {
                    spares_due -= 1;
                    if let Ok(spare) = Spare::start(serve.clone()) {
                        self.spares.push_back(spare);
                    }
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    let _ = acceptable_by(&self.shared.listener, deadline_after(REAP_INTERVAL));
                }
                Err(error)
                    if error.kind() == ErrorKind::ConnectionAborted
                        || self.shared.closed.load(SeqCst) => {}
                Err(error) => self.ran_out(&format!("cannot accept a connection: {error}")),
            }
        }
        self.end_spares();
        self.threads
    }

    fn end_spares(&mut self) {
        // All are woken before any is joined.
        for thread in Vec::from_iter(self.spares.drain(..).map(|spare| spare.give(None))) {
            let _ = thread.join();
        }
    }

    /// Gives a new connection a thread, or turns it away.
    fn admit(
        &mut self,
        serial: u64,
        socket: TcpStream,
        peer: SocketAddr,
        serve: impl Fn(&Incoming) + Send + 'static,
    ) {
        let Ok(stream) = Stream::accepted(socket) else {
            return;
        };
        let connection = Arc::new(Connection::new(stream, peer));
        if !self.make_room() {
            return self.turn_away(&connection, TOO_MANY);
        }
        let entry = Unidentified {
            connection: connection.clone(),
            accepted: Instant::now(),
        };
        self.shared.unidentified.lock().insert(serial, entry);
        let incoming = Incoming {
            connection: connection.clone(),
            serial,
            shared: self.shared.clone(),
        };
        let spare = match self.spares.pop_front() {
            Some(spare) => Ok(spare),
            None => Spare::start(serve),
        };
        match spare {
            Ok(spare) => {
                let thread = spare.give(Some(incoming));
                self.threads.running.insert(serial, thread);
            }
            Err(error) => {
                drop(incoming);
                let cause = threads::shortage(1).unwrap_or_else(|| error.message().to_owned());
                let reason = format!("has no thread for another connection: {cause}");
                self.turn_away(&connection, &reason);
                self.ran_out(&reason);
            }
        }
    }

    /// Returns whether one more connection fits, after pushing out unidentified ones if need be.
    fn make_room(&mut self) -> bool {
        while !self.shared.closed.load(SeqCst) {
            let unidentified = self.shared.unidentified.lock().len();
            if self.threads.running.len() < self.limits.connections
                && unidentified < self.limits.unidentified
            {
                return true;
            }
            let next_look = self.push_out_oldest(TOO_MANY);
            if !self.threads.reap(Some(next_look)) && unidentified == 0 {
                break;
            }
        }
        false
    }

    /// Ends the oldest unidentified connection if its grace is over. Returns when to look again.
    fn push_out_oldest(&self, reason: &str) -> Instant {
        let mut unidentified = self.shared.unidentified.lock();
        if let Some(oldest) = unidentified.first_entry() {
            let safe_until = oldest.get().accepted + GRACE;
            if Instant::now() < safe_until {
                return safe_until;
            }
            let connection = oldest.remove().connection;
            drop(unidentified);
            self.turn_away(&connection, reason);
        }
        deadline_after(GRACE)
    }

    fn turn_away(&self, connection: &Connection, reason: &str) {
        self.log.warn(format_args!(
            "closed the connection from {} to make room: the coordinator {reason}",
            connection.peer
        ));
        connection.post(&(self.busy)(reason));
        connection.cut();
    }

    /// Descriptors or threads have run out. Unidentified connections give theirs up, and the loop does not spin.
    fn ran_out(&mut self, reason: &str) {
        self.log.warn(format_args!("the coordinator {reason}"));
        let next_look = self.push_out_oldest(reason);
        self.threads.reap(Some(next_look));
    }
}
