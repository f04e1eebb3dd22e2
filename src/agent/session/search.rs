//! Finding the coordinator for the first time: resolve afresh, try every address, back off, and again.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use crossbeam_channel::RecvTimeoutError;

use super::dial::{Backoff, Connection, DialError, Patience, Target, dial};
use crate::error::{Code, Result, error};
use crate::limits::HANDSHAKE_TIMEOUT;
use crate::protocol::SessionParams;
use crate::text::{read_line_file, show_duration};
use crate::transport::address::Address;
use crate::transport::deadline::Deadline;
use crate::transport::interrupt;
use crate::transport::net::{deadline_after, spawn};
use crate::transport::stream::Stream;

const CONNECT_ATTEMPT: Duration = Duration::from_secs(4);
/// Even a timeout of zero gets one real attempt.
const SHORTEST_SEARCH: Duration = Duration::from_millis(100);
/// An attempt that had less time than this, and ran out of it, says less than the one before.
const TELLING_ATTEMPT: Duration = Duration::from_secs(1);
/// How long each of several calls is waited for in turn.
const CALL_TURN: Duration = Duration::from_millis(5);
const LOG_INTERVAL: Duration = Duration::from_secs(15);

/// A control connection to a coordinator that has been found.
pub struct Contact {
    pub connection: Connection,
    pub params: SessionParams,
    pub peer: SocketAddr,
    /// The number of the attempt that got through.
    pub attempt: u64,
}

struct Search<'a> {
    target: &'a Target,
    client: u64,
    deadline: Deadline,
    attempts: &'a AtomicU64,
    /// How far the most telling attempt got.
    finding: String,
}

/// `deadline` is where `timeout` ends. `pause` sleeps, or fails if the search has been called off or interrupted.
/// `attempts` goes on from the last search, which may have left its last attempt on the coordinator.
pub fn search(
    target: &Target,
    client: u64,
    attempts: &AtomicU64,
    timeout: Duration,
    deadline: Deadline,
    pause: impl Fn(Duration) -> Result<()>,
) -> Result<Contact> {
    let address = &target.address;
    let deadline = deadline.max(Deadline::after(SHORTEST_SEARCH));
    let mut search = Search {
        target,
        client,
        deadline,
        attempts,
        finding: String::new(),
    };
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    let mut next_log = deadline_after(LOG_INTERVAL);
    loop {
        if let Some(contact) = search.try_every_address()? {
            return Ok(contact);
        }
        let finding = &search.finding;
        if Instant::now() >= next_log {
            crate::logging::warn!("still trying to reach the coordinator at {address}: {finding}");
            next_log = deadline_after(4 * LOG_INTERVAL);
        }
        pause(backoff.pause().min(deadline.time_left()))?;
        if deadline.has_passed() {
            let waited = show_duration(timeout);
            return Err(error!(
                DeadlineExceeded,
                "could not reach the coordinator at {address} within {waited}: {finding}"
            ));
        }
    }
}

impl Search<'_> {
    /// Fails only if trying again could not help.
    fn try_every_address(&mut self) -> Result<Option<Contact>> {
        let address = &self.target.address;
        let allowed = self.deadline.time_left();
        let peers = match resolve(self.target, self.deadline) {
            Ok(peers) => peers,
            Err(cause) => {
                self.note(
                    format!("cannot resolve the name: {cause}"),
                    allowed,
                    self.deadline,
                );
                return Ok(None);
            }
        };
        let mut all_are_foreign = true;
        for (tried, &peer) in peers.iter().enumerate() {
            // One dead address must not use up the time of the rest.
            let share = self.deadline.time_left() / (peers.len() - tried) as u32;
            let deadline = Deadline::after(share);
            let error = match self.try_address(peer, deadline) {
                Ok(contact) => return Ok(Some(contact)),
                Err(DialError::Rejected(refusal)) if !may_pass(refusal.code(), self.target) => {
                    return Err(refusal);
                }
                Err(fault @ DialError::Untrusted(_)) => {
                    return Err(error!(Unauthenticated, "cannot use {address}: {fault}"));
                }
                Err(error) => error,
            };
            all_are_foreign &= matches!(error, DialError::Foreign(_));
            let finding = match address.literal() {
                Some(_) => error.to_string(),
                None => format!("{peer}: {error}"),
            };
            self.note(finding, share, deadline);
        }
        if all_are_foreign {
            return Err(error!(
                InvalidArgument,
                "cannot use {address}: {}", self.finding
            ));
        }
        Ok(None)
    }

    fn try_address(&mut self, peer: SocketAddr, deadline: Deadline) -> Result<Contact, DialError> {
        let attempt = self.attempts.fetch_add(1, Relaxed) + 1;
        let hello = self.target.hello(self.client, None, attempt, None);
        let patience = Patience {
            connect: CONNECT_ATTEMPT,
            answer: HANDSHAKE_TIMEOUT,
            deadline,
            on_progress: &|| (),
        };
        let (connection, params) = dial(peer, &hello, self.target, &patience, |_| ())?;
        Ok(Contact {
            connection,
            params,
            peer,
            attempt,
        })
    }

    /// Records how far an attempt got in the time that it was `allowed`, which ends at `deadline`.
    fn note(&mut self, finding: String, allowed: Duration, deadline: Deadline) {
        let was_cut_short = allowed < TELLING_ATTEMPT && deadline.has_passed();
        if self.finding.is_empty() || !was_cut_short {
            self.finding = finding;
        }
    }
}

/// Whether a refusal may be gone on the next attempt. A task's reserved place may still be its predecessor's.
fn may_pass(code: Code, target: &Target) -> bool {
    matches!(code, Code::Unavailable | Code::DeadlineExceeded)
        || (code == Code::ResourceExhausted && target.task.is_some())
}

/// At least one address. The system's resolver has no timeout, so it runs on a thread that can be left behind.
pub fn resolve(target: &Target, deadline: Deadline) -> Result<Vec<SocketAddr>, String> {
    if let (Some(literals), None) = (target.address.literals(), &target.address_file) {
        return Ok(literals);
    }
    let (sender, receiver) = crossbeam_channel::bounded(1);
    let resolver = target.resolver.clone();
    let address = target.address.clone();
    let address_file = target.address_file.clone();
    let look_up = move || {
        let filed = address_file.and_then(|path| peers_in(&path));
        let _ = sender.send(match (filed, resolver(&address)) {
            (Some(filed), named) => Ok([filed, named.unwrap_or_default()].concat()),
            (None, named) => named,
        });
    };
    spawn("coord-resolve", None, look_up).map_err(|error| error.message().to_owned())?;
    let answer = interrupt::wait_until(deadline, |until| match receiver.recv_deadline(until) {
        Err(RecvTimeoutError::Timeout) => None,
        answer => Some(answer),
    });
    match answer {
        Ok(Some(Ok(Ok(peers)))) if peers.is_empty() => Err("it has no address".into()),
        Ok(Some(Ok(peers))) => peers.map_err(|error| error.to_string()),
        // If this was an interrupt, the pause that follows reports it.
        _ => Err("the resolver does not answer".into()),
    }
}

/// Chooses the next address to dial. It calls all at once, since each host that is down would cost a whole timeout,
/// and takes out the first that listens. If none does, it takes them all out, and returns one that at least refuses
/// quickly. A lone address is taken without a call.
pub fn take_first_to_answer(
    peers: &mut Vec<SocketAddr>,
    deadline: Deadline,
    is_called_off: impl Fn() -> bool,
) -> Option<SocketAddr> {
    if peers.len() <= 1 {
        return peers.pop();
    }
    let mut refusing = None;
    let mut calls = Vec::new();
    for &peer in peers.iter() {
        let Ok(stream) = Stream::unconnected(peer) else {
            continue;
        };
        match stream.start_connect(peer) {
            Ok(()) => calls.push((peer, stream)),
            Err(_) => refusing = Some(peer),
        }
    }
    while !calls.is_empty() && !deadline.has_passed() && !is_called_off() {
        let (peer, stream) = calls.remove(0);
        match stream.finish_connect(Deadline::after(CALL_TURN)) {
            Ok(()) => {
                peers.retain(|other| *other != peer);
                return Some(peer);
            }
            Err(cause) if cause.kind() == ErrorKind::TimedOut => calls.push((peer, stream)),
            Err(_) => refusing = Some(peer),
        }
    }
    peers.clear();
    refusing
}

/// The file is absent between one coordinator and the next.
fn peers_in(path: &Path) -> Option<Vec<SocketAddr>> {
    let address = Address::parse(&read_line_file(path, "address").ok()?).ok()?;
    address.resolve().ok()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use socket2::SockRef;

    use super::*;

    #[test]
    fn a_silent_address_does_not_hold_up_one_that_listens() {
        let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
        let [silent, listening] = [0, 1].map(|index| listeners[index].local_addr().unwrap());
        // With its backlog full, a listener drops calls as a host that is down does.
        SockRef::from(&listeners[0]).listen(0).unwrap();
        let filler = TcpStream::connect(silent).unwrap();
        // The port of a connection is taken, and nothing listens on it.
        let refusing = filler.local_addr().unwrap();

        let mut peers = vec![silent, refusing, listening];
        let chosen =
            take_first_to_answer(&mut peers, Deadline::after(Duration::from_secs(30)), || {
                false
            });
        assert_eq!(
            (chosen, &peers[..]),
            (Some(listening), &[silent, refusing][..])
        );
        let chosen = take_first_to_answer(
            &mut peers,
            Deadline::after(Duration::from_millis(500)),
            || false,
        );
        assert_eq!((chosen, peers.len()), (Some(refusing), 0));
    }
}
