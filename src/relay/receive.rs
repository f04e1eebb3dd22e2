//! The thread of a lane at the link's lower end: it hands out what comes down, and blocks on no client.

use std::convert::Infallible;
use std::io::{self, BufReader};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::outage::with_patience;
use super::replies::ReplyReader;
use super::router::Peer;
use super::shared::{Core, Shared};
use crate::error::Result;
use crate::front::link::{Lane, Link};
use crate::front::replies::AddressedReplies;
use crate::limits::link_timeout;
use crate::protocol::link::{Caller, ConnectionId, Control, Down, MESSAGE_BYTES, Up};
use crate::protocol::{FrameReader, Joined, Reply, SessionParams, small_frame};
use crate::state::Answer;

/// Returns why the lane has ended.
pub fn read_lane(
    shared: &Shared,
    lane: &Lane,
    mut frames: Box<FrameReader>,
    heartbeat_timeout: Duration,
) -> io::Error {
    let Err(fault) = read_messages(shared, lane, &mut frames, heartbeat_timeout);
    fault
}

fn read_messages(
    shared: &Shared,
    lane: &Lane,
    frames: &mut FrameReader,
    heartbeat_timeout: Duration,
) -> io::Result<Infallible> {
    let stream = lane.stream();
    // Writes have no timeout, since a busy coordinator reads nothing. Its silence ends them too.
    stream.set_read_timeout(link_timeout(heartbeat_timeout))?;
    let source = &mut BufReader::new(stream.reader());
    let mut replies = ReplyReader::new(shared, heartbeat_timeout);
    loop {
        let (callers, answer) = match frames.message(source, MESSAGE_BYTES)? {
            Down::Pong => {
                replies.forget_values();
                continue;
            }
            Down::ForgetLists => {
                replies.forget_answers();
                if let Some(uplink) = &mut shared.core.lock().uplink {
                    uplink.lists.restart();
                }
                continue;
            }
            Down::Replies {
                callers,
                source: from,
            } => (callers, replies.read(from, frames, source)?),
            message => {
                hand_out(shared, message);
                continue;
            }
        };
        hand_out_reply(shared, callers, answer);
    }
}

/// A task that has come by loopback takes the coordinator's address for its own, so it gets this host's.
fn seen_from(own_ip: Option<IpAddr>, answer: Answer) -> Answer {
    let (Some(_), Reply::Joined(joined)) = (own_ip, answer.reply()) else {
        return answer;
    };
    let joined = Joined {
        coordinator_ip: own_ip,
        ..joined.clone()
    };
    Answer::new(Reply::Joined(joined), answer.blobs().to_vec())
}

fn hand_out_reply(shared: &Shared, callers: Vec<Caller>, answer: Answer) {
    let mut core = shared.core.lock();
    let Some(uplink) = &mut core.uplink else {
        return;
    };
    if let Reply::Parts { .. } = answer.reply() {
        // The lane's reader may have kept it.
        uplink.lists.note_use(shared.now());
    }
    let answer = seen_from(uplink.own_ip, answer);
    let mut own = AddressedReplies::default();
    let mut links = Vec::new();
    for (peer, mut callers) in uplink.router.route_replies(shared.now(), callers) {
        match peer {
            Peer::Own => {
                callers.retain(|it| core.routes.awaited((*it).into()) == Some(it.sequence));
                let replies = callers.into_iter().map(|it| (it.into(), answer.clone()));
                core.routes.address(replies, &mut own);
            }
            Peer::Link(id) => links.extend(core.registry.link(id).map(|it| (it.clone(), callers))),
        }
    }
    shared.release(core);
    for (link, callers) in links {
        link.post_reply(callers, &answer);
        link.flush();
    }
    own.send();
}

fn hand_out(shared: &Shared, message: Down) {
    let mut core = shared.core.lock();
    let Some(uplink) = &mut core.uplink else {
        return;
    };
    let mut links: Vec<Arc<Link>> = Vec::new();
    for (peer, message) in uplink.router.route(message) {
        match peer {
            Peer::Own => take_own(shared, &mut core, message),
            Peer::Link(id) => {
                if let Some(link) = core.registry.link(id) {
                    link.post(&message);
                    links.push(link.clone());
                }
            }
        }
    }
    shared.release(core);
    links.iter().for_each(|link| link.flush());
}

/// Carries out a message for this relay's own clients. Nothing here blocks.
fn take_own(shared: &Shared, core: &mut Core, message: Down) {
    match message {
        Down::Welcome {
            connection, params, ..
        } => {
            let is_taken = answer_hello(core, connection, Ok(params));
            let ConnectionId {
                client,
                slot,
                attempt,
            } = connection;
            if let (false, None, Some(uplink)) = (is_taken, slot, &mut core.uplink) {
                let ended = Up::Ended {
                    control: Control { client, attempt },
                    was_closed: false,
                };
                uplink.router.take_message(shared.now(), Peer::Own, ended);
            }
        }
        Down::Refusal { connection, error } => _ = answer_hello(core, connection, Err(error)),
        Down::Responses { clients, response } => {
            let frame = small_frame(&response);
            for client in clients {
                if let Some(connection) = core.registry.get((client, None)) {
                    connection.post(&frame);
                }
            }
        }
        Down::Dismiss { client } => {
            for connection in core.registry.remove_client(client) {
                connection.retire();
            }
        }
        Down::Pong | Down::Busy | Down::Replies { .. } | Down::ForgetLists => {}
    }
}

/// Gives a waiting connection its answer. Returns whether that has registered it.
fn answer_hello(core: &mut Core, id: ConnectionId, answer: Result<SessionParams>) -> bool {
    let Some(dialling) = core.dialling.remove(&id) else {
        return false;
    };
    let outcome = answer.and_then(|params| {
        core.registry.check_room(&dialling.hello, None)?;
        core.registry
            .take_over(&dialling.hello, &dialling.connection);
        Ok(with_patience(params, &dialling.hello))
    });
    let is_registered = outcome.is_ok();
    let _ = dialling.outcome.send(outcome);
    is_registered
}
