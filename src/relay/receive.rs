//! The thread of a lane at the link's lower end: it hands out what comes down, and blocks on no client.

use std::convert::Infallible;
use std::io::{self, BufReader, ErrorKind, Read};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use super::outage::with_patience;
use super::router::Peer;
use super::shared::{Core, Shared};
use crate::budget::Payload;
use crate::error::Result;
use crate::front::link::{Lane, Link};
use crate::front::replies::AddressedReplies;
use crate::limits::{FRAME_BYTES, link_timeout};
use crate::protocol::link::{
    Caller, ConnectionId, Control, Down, MESSAGE_BYTES, PLACES, Source, Up,
};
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
    let mut places: [Option<Answer>; PLACES] = Default::default();
    let no_place = || io::Error::new(ErrorKind::InvalidData, "a reply names a wrong place");
    loop {
        let (callers, answer) = match frames.message(source, MESSAGE_BYTES)? {
            Down::Pong => {
                places = Default::default();
                continue;
            }
            Down::Replies {
                callers,
                source: from,
            } => match from {
                Source::NextFrame => (callers, read_reply(shared, frames, source)?),
                Source::NextFrameKept { place } => {
                    let place = places.get_mut(usize::from(place)).ok_or_else(no_place)?;
                    (
                        callers,
                        place.insert(read_reply(shared, frames, source)?).clone(),
                    )
                }
                Source::Kept { place } => {
                    let kept = places.get(usize::from(place)).cloned().flatten();
                    (callers, kept.ok_or_else(no_place)?)
                }
            },
            message => {
                hand_out(shared, message);
                continue;
            }
        };
        hand_out_reply(shared, callers, answer);
    }
}

fn read_reply(
    shared: &Shared,
    frames: &mut FrameReader,
    source: &mut impl Read,
) -> io::Result<Answer> {
    let (fields, length) = frames.header(source, FRAME_BYTES)?;
    let reply = frames.decode(source, fields, |_| true)?;
    let reply = reply.map_err(|fault| io::Error::new(ErrorKind::InvalidData, fault))?;
    let mut parts = Vec::new();
    if length > 0 {
        // It cannot be refused, since its request has been applied.
        let payload = Payload::new(frames.whole_body(source, length)?, &shared.front.budget);
        parts.push(payload.keep_anyway());
    }
    Ok(Answer::new(reply, parts))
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
        Down::Pong | Down::Busy | Down::Replies { .. } => {}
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
