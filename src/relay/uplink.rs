//! The thread that keeps a link upstream open, and judges a coordinator that stays away as an agent would.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::outage::Outage;
use super::receive::read_lane;
use super::router::Router;
use super::shared::{Shared, Uplink, post_own_request};
use crate::agent::session::{
    Backoff, Connection, DialError, Patience, dial, resolve, take_first_to_answer,
};
use crate::error::{Code, Error, Reason, error};
use crate::front::link::{Lane, time_to_finish};
use crate::limits::{HEARTBEAT_TIMEOUT, heartbeat_interval, link_timeout};
use crate::logging;
use crate::protocol::SessionParams;
use crate::protocol::link::{BULK_LANE, MAIN_LANE, OwnRequest, Up};
use crate::text::{clip, show_duration};
use crate::transport::deadline::Deadline;
use crate::transport::fork::random;
use crate::transport::net::SMALL_STACK;

const LONGEST_PAUSE: Duration = Duration::from_millis(400);
const FINDING_BYTES: usize = 500;

/// Both lanes, past their handshakes.
struct Opened {
    peer: SocketAddr,
    params: SessionParams,
    main: Connection,
    bulk: Connection,
}

/// The wait for an upstream that has been linked to.
#[derive(Clone)]
struct Absence {
    peer: SocketAddr,
    params: SessionParams,
    /// Its link ended in silence, so its host may be down.
    fell_silent: bool,
    /// When it has been silent for too long.
    silence_ends: Deadline,
    /// When it has refused connections for too long, if it refuses them.
    grace_ends: Option<Deadline>,
}

pub fn run(shared: &Shared) {
    let mut absence = None;
    while let Some(opened) = open(shared, absence.clone()) {
        let (peer, params) = (opened.peer, opened.params.clone());
        match absence {
            Some(_) => logging::info!("the relay has a link to {peer} again"),
            None => logging::debug!("the relay has a link to {peer}"),
        }
        let mut silence = longest_silence(&params);
        let fault = serve(shared, opened);
        let fell_silent = fault.kind() == ErrorKind::TimedOut;
        if fell_silent {
            silence = silence.saturating_sub(link_timeout(params.heartbeat_timeout));
        }
        absence = Some(Absence {
            peer,
            params,
            fell_silent,
            silence_ends: Deadline::after(silence),
            grace_ends: None,
        });
    }
}

fn longest_silence(params: &SessionParams) -> Duration {
    params.heartbeat_timeout.max(params.recovery_timeout)
}

/// Serves a link until it ends. Its clients' connections end with it, and they resume through the next.
fn serve(shared: &Shared, opened: Opened) -> io::Error {
    let [(main, main_frames), (bulk, bulk_frames)] =
        [opened.main, opened.bulk].map(|it| (Lane::new(it.stream), it.frames));
    let (peer, params) = (opened.peer, opened.params);
    let timeout = params.heartbeat_timeout;
    let time_to_finish = time_to_finish(&params);
    let host = shared.host_name.clone();
    main.post().message(&Up::Name { host });
    post_own_request(&bulk, OwnRequest::KeepLists);

    let mut core = shared.core.lock();
    if core.stopped {
        return ErrorKind::ConnectionAborted.into();
    }
    let (_, awaiting_verdict) = core.drop_uplink();
    awaiting_verdict.iter().for_each(|it| it.retire());
    core.outage = Outage {
        params: Some(params.clone()),
        finding: "its link has ended".to_owned(),
        ..Outage::default()
    };
    core.uplink = Some(Uplink {
        own_ip: main.stream().reached_at(),
        told_ip: None,
        main: main.clone(),
        bulk: bulk.clone(),
        router: Router::new(shared.now(), timeout),
        params,
        lists: Default::default(),
        pings: 0,
    });
    shared.release(core);
    shared.changed.notify_all();

    let (lanes_ended, lane_ended) = (Mutex::new(0), Condvar::new());
    let read = |lane: &Lane, frames| {
        let fault = read_lane(shared, lane, frames, timeout);
        lane.cut();
        let mut ended = lanes_ended.lock();
        *ended += 1;
        lane_ended.notify_one();
        if fault.kind() != ErrorKind::TimedOut {
            // The other lane may still hold a reply, or the reason for the end.
            lane_ended.wait_while_for(&mut ended, |ended| *ended < 2, time_to_finish);
        }
        main.cut();
        bulk.cut();
        fault
    };
    let fault = thread::scope(|scope| {
        let reader = thread::Builder::new().name("coord-uplink".to_owned());
        let reader = reader.stack_size(2 * SMALL_STACK);
        let bulk_reader = reader.spawn_scoped(scope, || read(&bulk, bulk_frames))?;
        let fault = read(&main, main_frames);
        // The lane that ended first has cut the other.
        match bulk_reader.join() {
            Ok(first) if fault.kind() == ErrorKind::ConnectionAborted => Ok(first),
            _ => Ok(fault),
        }
    });
    let (_, connections) = shared.core.lock().drop_uplink();
    connections
        .iter()
        .for_each(|connection| connection.retire());
    let fault = fault.unwrap_or_else(|no_thread| no_thread);
    // A coordinator that has stopped is no news to a relay whose clients have gone.
    if !connections.is_empty() && !shared.core.lock().stopped {
        logging::warn!("the relay has lost its link to {peer}: {fault}");
    }
    fault
}

/// Dials until there is a link. Returns `None` once the relay has stopped.
fn open(shared: &Shared, mut absence: Option<Absence>) -> Option<Opened> {
    let timeout = absence.as_ref().map(|it| it.params.heartbeat_timeout);
    let interval = heartbeat_interval(timeout.unwrap_or(HEARTBEAT_TIMEOUT));
    let grace = absence.as_ref().map(|it| it.params.reconnect_grace);
    let mut backoff = Backoff::up_to(LONGEST_PAUSE.min(interval / 4));
    // A host that has closed the link answers at once, one way or the other.
    let mut untried = Vec::from_iter(
        absence
            .iter()
            .filter(|it| !it.fell_silent)
            .map(|it| it.peer),
    );
    let mut pause = Duration::ZERO;
    while sleep(shared, pause) {
        if untried.is_empty() {
            untried = candidates(shared, absence.as_ref(), interval);
        }
        if !untried.is_empty() {
            let deadline = absence
                .as_ref()
                .map_or(Deadline::NEVER, |it| it.silence_ends);
            let error = match open_at_next(shared, &mut untried, interval, deadline) {
                Ok(opened) => return Some(opened),
                Err(error) => error,
            };
            note_failure(shared, &error, untried.is_empty());
            if let Some(verdict) = absence.as_mut().and_then(|it| it.judge(shared, error)) {
                let words = verdict.message();
                logging::warn!("the relay tells its clients that {words}; it waits for the next");
                shared.core.lock().outage.verdict = Some(verdict);
                shared.changed.notify_all();
                absence = None;
            }
        }
        pause = backoff.pause();
        if let (
            Some(grace),
            Some(Absence {
                grace_ends: Some(_),
                ..
            }),
        ) = (grace, &absence)
        {
            pause = pause.min(grace / 16);
        }
    }
    None
}

/// Returns false once the relay has stopped.
fn sleep(shared: &Shared, pause: Duration) -> bool {
    let mut core = shared.core.lock();
    let stopped = Deadline::after(pause).wait(|until| {
        (shared.changed).wait_while_until(&mut core, |core| !core.stopped, until);
        core.stopped.then_some(())
    });
    stopped.is_none()
}

/// The addresses to try. That of the last link comes last, since a frozen coordinator still takes calls.
fn candidates(shared: &Shared, absence: Option<&Absence>, timeout: Duration) -> Vec<SocketAddr> {
    let mut peers = Vec::from_iter(absence.map(|it| it.peer));
    // Only a coordinator with a state directory, or a relay, may come back elsewhere.
    if absence.is_none_or(|it| !it.params.recovery_timeout.is_zero()) {
        match resolve(&shared.target, Deadline::after(timeout)) {
            Ok(found) => {
                let last = peers.first().copied();
                peers.extend(found.into_iter().filter(|peer| Some(*peer) != last));
            }
            Err(cause) => {
                let outage = &mut shared.core.lock().outage;
                outage.finding = format!("cannot resolve the name: {cause}");
                outage.has_begun = true;
                shared.changed.notify_all();
            }
        }
    }
    if absence.is_some() {
        peers.rotate_left(1);
    }
    peers
}

/// Opens a link to the first of the `untried` addresses that answers.
fn open_at_next(
    shared: &Shared,
    untried: &mut Vec<SocketAddr>,
    timeout: Duration,
    deadline: Deadline,
) -> Result<Opened, DialError> {
    let has_stopped = || shared.core.lock().stopped;
    let peer = take_first_to_answer(untried, deadline.min(Deadline::after(timeout)), has_stopped)
        .filter(|_| !has_stopped())
        .ok_or_else(|| DialError::Stalled("none of its addresses answers".to_owned()))?;
    let id = random();
    let patience = Patience {
        connect: timeout,
        answer: timeout,
        deadline,
        on_progress: &|| (),
    };
    let open_lane = |lane| {
        let hello = shared.target.hello(id, Some(lane), 1, None);
        dial(peer, &hello, &shared.target, &patience, |stream| {
            let mut core = shared.core.lock();
            (core.opening, core.opening_id) = (Arc::downgrade(stream), Some(id));
        })
    };
    let (main, params) = open_lane(MAIN_LANE)?;
    let (bulk, _) = open_lane(BULK_LANE)?;
    Ok(Opened {
        peer,
        params,
        main,
        bulk,
    })
}

/// Keeps what went wrong, for the clients that ask. `is_last` means that every address has been tried.
fn note_failure(shared: &Shared, error: &DialError, is_last: bool) {
    let address = &shared.target.address;
    let code = match error {
        DialError::Rejected(refusal) => Some(refusal.code())
            .filter(|code| matches!(code, Code::Unauthenticated | Code::InvalidArgument)),
        DialError::Untrusted(_) => Some(Code::Unauthenticated),
        DialError::Foreign(_) => Some(Code::InvalidArgument).filter(|_| is_last),
        _ => None,
    };
    // Relays that dial each other in a circle quote each other without end.
    let finding = clip(error.to_string(), FINDING_BYTES);
    let mut core = shared.core.lock();
    let outage = &mut core.outage;
    // A refusal ends a relay that has never had a link. After one, its clients log a mere absence.
    let is_news = outage.params.is_some() == code.is_some();
    if finding != outage.finding && is_news {
        let log = &shared.front.log;
        log.warn(format_args!(
            "the relay is waiting for {address}: {finding}"
        ));
    }
    outage.refusal = code.map(|code| Error::new(code, format!("cannot use {address}: {finding}")));
    outage.finding = finding;
    outage.has_begun = true;
    shared.changed.notify_all();
}

impl Absence {
    /// Returns why the coordinator is given up on, if it is.
    fn judge(&mut self, shared: &Shared, error: DialError) -> Option<Error> {
        let address = &shared.target.address;
        let peer = self.params.peer_noun();
        let is_recoverable = !self.params.recovery_timeout.is_zero();
        match error {
            // A relay further up has judged.
            DialError::Rejected(verdict) if verdict.reason() == Reason::Fatal => {
                return Some(verdict.with_reason(Reason::Plain));
            }
            DialError::Rejected(refusal) if refusal.code() == Code::Unauthenticated => {
                return Some(error!(
                    Unavailable,
                    "the coordinator at {address} has restarted"
                ));
            }
            DialError::Refused if !is_recoverable => {
                let grace = self.params.reconnect_grace;
                let grace_ends = self.grace_ends.get_or_insert(Deadline::after(grace));
                if grace_ends.has_passed() {
                    return Some(error!(
                        Unavailable,
                        "the coordinator at {address} refuses connections; its process has probably died"
                    ));
                }
            }
            _ => self.grace_ends = None,
        }
        let silence = show_duration(longest_silence(&self.params));
        let what = match is_recoverable {
            true => "did not come back within",
            false => "was silent for",
        };
        let verdict = error!(DeadlineExceeded, "the {peer} at {address} {what} {silence}");
        self.silence_ends.has_passed().then_some(verdict)
    }
}
