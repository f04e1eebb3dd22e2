//! Getting into the job, at first and after being cut off.

use std::io::ErrorKind;
use std::net::TcpStream;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use crossbeam_channel::Receiver;
use rustix::process::Signal;

use super::connection::Connection;
use crate::hosts::{Host, Offer};
use crate::output::console::{self, say};
use crate::text::show_duration;
use crate::{Code, Coordinator, Error, Result, StoreBuilder, interruptible};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);

/// How this host gets into the job.
pub struct Enlister {
    pub(super) builder: Box<dyn Fn() -> Result<StoreBuilder>>,
    pub(super) offer: Offer,
    timeout: Duration,
    /// The signal that has ended a wait for the coordinator.
    ending_signal: Arc<OnceLock<Signal>>,
}

impl Enlister {
    /// `builder` leads to the coordinator from a host that does not hold it.
    pub fn new(
        builder: Box<dyn Fn() -> Result<StoreBuilder>>,
        offer: Offer,
        timeout: Duration,
    ) -> Enlister {
        Enlister {
            builder,
            offer,
            timeout,
            ending_signal: Arc::default(),
        }
    }

    /// Waits for the coordinator, until the timeout or a signal. `own` is the one that this host holds.
    pub(super) fn enter(
        &self,
        own: Option<&Coordinator>,
        signals: &Receiver<Signal>,
    ) -> Result<Connection> {
        let began = Instant::now();
        let mut has_warned = false;
        let mut wait_for_name = Duration::ZERO;
        loop {
            let connect = || match own {
                Some(coordinator) => Ok(coordinator.store()),
                // A coordinator whose disk stalls welcomes a host, and then keeps it waiting.
                None => {
                    let builder = (self.builder)()?.request_timeout(self.timeout);
                    builder.connect_timeout(self.timeout).connect()
                }
            };
            let heard = signals.clone();
            let ending = self.ending_signal.clone();
            let enlisted = interruptible(
                move || heard.try_iter().any(|signal| is_the_end(signal, &ending)),
                || {
                    let store = connect()?;
                    // The coordinator gives up on a predecessor that has frozen within its heartbeat timeout.
                    wait_for_name = (store.params()?.heartbeat_timeout / 2).saturating_mul(3);
                    Host::enlist(store, self.offer.clone())
                },
            );
            let refusal = match enlisted {
                Ok(host) => return Connection::start(host, self.offer.tasks),
                Err(error) if error.code() == Code::Cancelled => return Err(interrupted()),
                Err(error) => error,
            };
            if refusal.code() != Code::AlreadyExists
                || began.elapsed() >= wait_for_name.min(self.timeout)
            {
                return Err(refusal);
            }
            if !std::mem::replace(&mut has_warned, true) {
                say(&format!(
                    "{}. Waiting a moment, in case that one has died",
                    refusal.message()
                ));
            }
            self.pause(signals)?;
        }
    }

    /// The same after being cut off. A coordinator that refuses connections has ended, and is not waited for.
    pub(super) fn enter_again(
        &self,
        former: &Connection,
        signals: &Receiver<Signal>,
    ) -> Result<Connection> {
        if former.host.is_relayed() {
            return self.enter(None, signals);
        }
        let address = former.host.coordinator_address();
        let began = Instant::now();
        while let Err(cause) = TcpStream::connect_timeout(&address, PROBE_TIMEOUT) {
            if cause.kind() == ErrorKind::ConnectionRefused {
                let words = format!("the coordinator at {address} has gone meanwhile");
                return Err(Error::new(Code::Unavailable, words));
            }
            if began.elapsed() >= self.timeout {
                let waited = show_duration(self.timeout);
                let words =
                    format!("the coordinator at {address} was out of reach for {waited}: {cause}");
                return Err(Error::new(Code::DeadlineExceeded, words));
            }
            self.pause(signals)?;
        }
        self.enter(None, signals)
    }

    fn pause(&self, signals: &Receiver<Signal>) -> Result<()> {
        match signals.recv_timeout(RETRY_INTERVAL) {
            Ok(signal) if is_the_end(signal, &self.ending_signal) => Err(interrupted()),
            _ => Ok(()),
        }
    }

    /// The status to exit with, and the words for that, if SIGTERM has ended the wait and there is one.
    pub(super) fn preemption(&self, status: Option<u8>) -> Option<(u8, String)> {
        let status = status.filter(|_| self.ending_signal.get() == Some(&Signal::TERM))?;
        let words = format!(
            "SIGTERM came while this host was trying to join, so the exit status is {status}"
        );
        Some((status, words))
    }
}

/// Runs the start of a coordinator, which may wait for its disk, until a signal asks this host to end.
/// In that case it says so, and fails with the status to exit with.
pub fn unless_signalled<T>(
    signals: &Receiver<Signal>,
    preempt_status: Option<u8>,
    start: impl FnOnce() -> T,
) -> Result<T, u8> {
    let (heard, ending) = (signals.clone(), Arc::new(OnceLock::new()));
    let noted = ending.clone();
    let started = interruptible(
        move || heard.try_iter().any(|signal| is_the_end(signal, &noted)),
        start,
    );
    let status = match ending.get() {
        None => return Ok(started),
        Some(&Signal::TERM) => preempt_status.unwrap_or(1),
        Some(_) => 1,
    };
    say(&format!(
        "a signal came while the coordinator was starting, so the exit status is {status}"
    ));
    console::flush();
    Err(status)
}

fn is_the_end(signal: Signal, ending: &OnceLock<Signal>) -> bool {
    if asks_to_end(signal) {
        ending.get_or_init(|| signal);
    }
    ending.get().is_some()
}

fn interrupted() -> Error {
    Error::new(
        Code::Cancelled,
        "a signal came while this host was trying to join",
    )
}

pub fn asks_to_end(signal: Signal) -> bool {
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT].contains(&signal)
}
