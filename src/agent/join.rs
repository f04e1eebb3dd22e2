//! Joining. Until it has joined a task has nothing to lose, so it outlives any number of coordinators.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use super::arrivals::GivenUp;
use super::session::{Backoff, Call, Session, SessionManager, unexpected};
use crate::cluster::layout::Layout;
use crate::cluster::task::TaskId;
use crate::cluster::topology::Topology;
use crate::error::{Code, Error, Reason, Result};
use crate::logging;
use crate::protocol::{Joined, LateJoin, Reply, Request, decode};
use crate::text::clip;
use crate::transport::deadline::Deadline;
use crate::transport::lock::Mutex;

pub struct Identity {
    pub task: TaskId,
    pub host_name: String,
    /// What the launcher says, if it does.
    pub local_rank: Option<usize>,
    /// The cluster as the environment describes it.
    pub stated: Option<Layout>,
    /// What may keep other tasks from joining the coordinator that this one hosts.
    pub obstacle: Option<String>,
}

/// What a successful `connect` has learnt.
pub struct Membership {
    pub joined: Joined,
    /// Set if the generation was already running.
    pub late: Option<LateJoin>,
    pub has_taken_a_step: AtomicBool,
    pub session: Arc<Session>,
    /// The one-shot barriers at which this task has arrived.
    pub used_barriers: Mutex<HashSet<String>>,
    pub given_up: GivenUp,
    /// The result of the device exchange, once there has been one.
    pub topology: Mutex<Option<Topology>>,
}

/// Tries for the whole connect timeout, unless the coordinator gives a reason not to.
pub fn join(sessions: &Arc<SessionManager>, identity: &Identity) -> Result<Membership> {
    let mut timeout = sessions.connect_timeout;
    let deadline = Deadline::after(timeout);
    let mut backoff = Backoff::up_to(Duration::from_secs(1));
    let mut setback: Option<Error> = None;
    loop {
        if let Some(session) = sessions.open_session()
            && session.has_failed()
        {
            sessions.renew(&session);
        }
        let session = match sessions.session(timeout) {
            Ok(session) => session,
            // Why the last coordinator went says more than that no other came.
            Err(error) if error.code() == Code::DeadlineExceeded => {
                return Err(setback.unwrap_or(error));
            }
            Err(error) => return Err(error),
        };
        let error = match ask_to_join(sessions, &session, identity, deadline) {
            Ok(membership) => return Ok(membership),
            Err(error) => error,
        };
        if error.code() == Code::Aborted && error.reason() != Reason::Late {
            session.fail(&error, true);
        }
        if let (Code::DeadlineExceeded, Some(obstacle)) = (error.code(), &identity.obstacle) {
            let message = format!("{}. {obstacle}", error.message());
            return Err(error.with_message(message));
        }
        if !may_pass(&error) || deadline.has_passed() {
            return Err(error);
        }
        if setback.as_ref() != Some(&error) {
            logging::warn!(
                "{} has not joined, and keeps trying: {error}",
                identity.task
            );
        }
        setback = Some(error);
        sessions.sleep(backoff.pause().min(deadline.time_left()))?;
        timeout = deadline.time_left();
    }
}

/// Whether another attempt may fare better. An abort, a reported exit and a duplicate are final.
fn may_pass(error: &Error) -> bool {
    match error.reason() {
        // This task was paused, or the coordinator was replaced, or it is about to be.
        Reason::Forgotten | Reason::Restarted | Reason::Late => true,
        _ => matches!(error.code(), Code::Unavailable | Code::Unknown),
    }
}

fn ask_to_join(
    sessions: &Arc<SessionManager>,
    session: &Arc<Session>,
    identity: &Identity,
    deadline: Deadline,
) -> Result<Membership> {
    sessions.await_head_starts(deadline.time_left())?;
    let request = Request::Join {
        host: clip(identity.host_name.clone(), 255),
        pid: std::process::id(),
        stated: identity.stated.clone(),
        timeout: deadline.time_left(),
    };
    let response = Call::on(sessions, session.clone())?.wait(request, &[])?;
    let Reply::Joined(joined) = response.reply else {
        return Err(unexpected());
    };
    // Later calls rely on these.
    let task = &identity.task;
    joined.layout.rank(task.job(), task.index())?;
    joined.layout.check(&joined.neighbours)?;
    let late = if response.payload.is_empty() {
        None
    } else {
        Some(decode(&response.payload)?)
    };
    Ok(Membership {
        joined,
        late,
        has_taken_a_step: AtomicBool::new(false),
        session: session.clone(),
        used_barriers: Mutex::default(),
        given_up: GivenUp::default(),
        topology: Mutex::default(),
    })
}
