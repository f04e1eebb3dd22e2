//! Reaching the coordinator, and the threads that talk to it so that the supervisor never waits.

use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender, bounded};
use rustix::process::Signal;

use super::signals::asks_to_end;
use crate::hosts::{Host, Offer, Order, Policy, Report};
use crate::output::console::say;
use crate::text::show_duration;
use crate::{Code, Error, Result, StoreBuilder, interruptible};

const RETRY_INTERVAL: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(1);
/// Long enough for the coordinator to give up on a predecessor that has frozen, on its default settings.
const WAIT_FOR_NAME: Duration = Duration::from_secs(15);
/// A generation makes a report for each task, and a few more. Signals add to those.
const SPARE_REPORTS: usize = 256;

/// How this host gets into the job.
pub struct Door {
    pub builder: Box<dyn Fn() -> Result<StoreBuilder>>,
    pub offer: Offer,
    pub timeout: Duration,
    /// The signal that has ended a wait for the coordinator.
    pub ending_signal: Arc<OnceLock<Signal>>,
}

impl Door {
    /// Waits for the coordinator, until the timeout or a signal.
    pub fn enter(&self, signals: &Receiver<Signal>) -> Result<Link> {
        let began = Instant::now();
        let mut has_warned = false;
        loop {
            let builder = (self.builder)()?.connect_timeout(self.timeout);
            let heard = signals.clone();
            let ending = self.ending_signal.clone();
            let enlisted = interruptible(
                move || heard.try_iter().any(|signal| is_the_end(signal, &ending)),
                || Host::enlist(builder.connect()?, self.offer.clone()),
            );
            let refusal = match enlisted {
                Ok(host) => return Link::start(host, self.offer.tasks),
                Err(error) if error.code() == Code::Cancelled => return Err(interrupted()),
                Err(error) => error,
            };
            if refusal.code() != Code::AlreadyExists
                || began.elapsed() >= WAIT_FOR_NAME.min(self.timeout)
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
    pub fn enter_again(&self, former: &Link, signals: &Receiver<Signal>) -> Result<Link> {
        if former.host.is_relayed() {
            return self.enter(signals);
        }
        let address = former.address();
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
        self.enter(signals)
    }

    fn pause(&self, signals: &Receiver<Signal>) -> Result<()> {
        match signals.recv_timeout(RETRY_INTERVAL) {
            Ok(signal) if is_the_end(signal, &self.ending_signal) => Err(interrupted()),
            _ => Ok(()),
        }
    }

    /// The status to exit with, and the words for that, if SIGTERM has ended the wait and there is one.
    pub fn preemption(&self, status: Option<u8>) -> Option<(u8, String)> {
        let status = status.filter(|_| self.ending_signal.get() == Some(&Signal::TERM))?;
        let words = format!(
            "SIGTERM came while this host was trying to join, so the exit status is {status}"
        );
        Some((status, words))
    }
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

pub struct Link {
    host: Arc<Host>,
    /// An error is the last.
    pub orders: Receiver<Result<Order>>,
    reports: Sender<Report>,
}

impl Link {
    fn start(host: Host, tasks: usize) -> Result<Link> {
        let host = Arc::new(host);
        let (order_sender, orders) = bounded(1);
        let (reports, report_receiver) = bounded(tasks + SPARE_REPORTS);

        let (fetcher, sender) = (host.clone(), order_sender.clone());
        thread::Builder::new().spawn(move || {
            loop {
                let order = fetcher.next_order();
                let is_last = matches!(order, Err(_) | Ok(Order::Exit { .. }));
                if sender.send(order).is_err() || is_last {
                    return;
                }
            }
        })?;
        let reporter = host.clone();
        thread::Builder::new().spawn(move || {
            let mut reports = report_receiver.iter();
            if let Err(cause) = reports.try_for_each(|report| reporter.report(report)) {
                let _ = order_sender.send(Err(cause));
            }
        })?;
        Ok(Link {
            host,
            orders,
            reports,
        })
    }

    pub fn policy(&self) -> &Policy {
        self.host.policy()
    }

    pub fn local_ip(&self) -> IpAddr {
        self.host.local_ip()
    }

    pub fn job(&self) -> u64 {
        self.host.job()
    }

    pub fn longest_pause(&self) -> Option<Duration> {
        self.host.longest_pause()
    }

    pub fn address(&self) -> SocketAddr {
        self.host.coordinator_address()
    }

    /// An order to exit may have come just before the coordinator stopped, so any order goes first.
    pub fn lease(&self) -> Result<Duration> {
        match self.host.lease() {
            Err(cause) if cause.code() != Code::DeadlineExceeded => Ok(Duration::from_millis(50)),
            lease => lease,
        }
    }

    /// It never waits. Only a flood of signals could fill the queue, and those repeat each other.
    pub fn report(&self, report: Report) {
        let _ = self.reports.try_send(report);
    }

    pub fn leave(&self) {
        self.host.leave();
    }
}
