//! The start of every connection's thread: who is calling, and may they?

use std::io::{self, ErrorKind};
use std::sync::Arc;

use super::accept::Incoming;
use super::backend::{Backend, Front};
use super::connection::Connection;
use super::link::{Lane, Link, reader};
use super::{calls, control, sentinel};
use crate::error::{Code, Error, Reason, Result, error};
use crate::protocol::link::{ConnectionId, Control};
use crate::protocol::token::{Proof, Prover};
use crate::protocol::{FrameReader, Handshake, Hello, Role, SessionParams, decode, small_frame};
use crate::state::CallId;
use crate::text::show_duration;
use crate::transport::deadline::Deadline;
use crate::transport::fork::random;
use crate::transport::stream::ReadHalf;
use crate::transport::tls::HANDSHAKE_RECORD;

/// A connection that has been welcomed.
struct Welcomed {
    id: ConnectionId,
    params: SessionParams,
    purpose: Purpose,
}

enum Purpose {
    Control,
    Calls { slot: u32 },
    Sentinel,
    Lane(Arc<Link>, Arc<Lane>),
}

pub fn serve(backend: &impl Backend, incoming: &Incoming) {
    let connection = &incoming.connection;
    let frames = &mut FrameReader::default();
    let Welcomed {
        id,
        params,
        purpose,
    } = match shake_hands(backend, incoming, frames) {
        Ok(Some(welcomed)) => welcomed,
        Ok(None) => return,
        Err(refusal) => return refuse(backend, connection, refusal),
    };
    let ConnectionId {
        client,
        slot,
        attempt,
    } = id;
    let control = Control { client, attempt };
    let ended = match purpose {
        Purpose::Control => control::serve(backend, connection, frames, control, &params),
        Purpose::Calls { slot } => {
            let call = CallId { client, slot };
            calls::serve(backend, connection, frames, call, &params)
        }
        Purpose::Sentinel => return sentinel::declare(backend, connection, frames, client),
        Purpose::Lane(link, lane) => {
            reader::serve(backend, connection, frames, (link, lane), &params)
        }
    };
    let mut was_closed_by_peer = false;
    if let Err(error) = ended {
        // The stream reports every other end as some other kind of error.
        was_closed_by_peer = error.kind() == ErrorKind::UnexpectedEof;
        if error.kind() == ErrorKind::InvalidData {
            let peer = connection.peer;
            let log = &backend.front().log;
            log.warn(format_args!("closed the connection from {peer}: {error}"));
        }
    }
    if slot.is_none() && !was_closed_by_peer {
        backend.control_broken(connection, control);
        was_closed_by_peer = sentinel::saw_a_death(backend, connection, client);
    }
    backend.detach(connection, id, was_closed_by_peer);
}

fn refuse(backend: &impl Backend, connection: &Connection, refusal: Error) {
    if !is_routine(&refusal) {
        let peer = connection.peer;
        let log = &backend.front().log;
        log.warn(format_args!("refused a connection from {peer}: {refusal}"));
        backend.note_refusal(peer.ip().to_canonical().to_string(), &refusal);
    }
    connection.post(&small_frame(&Handshake::Refusal(refusal)));
}

/// A client that reconnects meets these in the ordinary course of things.
pub fn is_routine(refusal: &Error) -> bool {
    refusal.code() == Code::Unavailable || refusal.reason() == Reason::Forgotten
}

/// Returns `None` if the peer just went away, as a port scan or a health check does.
/// It is not inlined, since its locals would stay on the stack of every parked thread.
#[inline(never)]
fn shake_hands(
    backend: &impl Backend,
    incoming: &Incoming,
    frames: &mut FrameReader,
) -> Result<Option<Welcomed>> {
    let front = backend.front();
    let connection = &incoming.connection;
    let stream = &connection.stream;
    let deadline = Deadline::after(front.handshake_timeout);
    if let Some(tls) = &front.gate.tls
        && let Err(error) = tls.accept(stream, deadline)
    {
        return refusal_for(front, &error).map_or(Ok(None), Err);
    }
    let mut source = stream.reader_until(deadline);
    let Some(hello_bytes) = next_frame(front, frames, &mut source)? else {
        return Ok(None);
    };
    if stream.binding().is_none() {
        front.gate.check_plain(connection.peer.ip())?;
    }
    let hello: Hello = decode(&hello_bytes)?;

    let mut own_proof = None;
    if let Some(token) = &front.gate.token {
        let token = token.bound_to(stream.binding());
        let nonce = random();
        connection.post(&small_frame(&Handshake::Challenge { nonce }));
        let Some(response) = next_frame(front, frames, &mut source)? else {
            return Ok(None);
        };
        let is_proven = match decode(&response)? {
            Handshake::Response { proof } => {
                token.verify(Prover::Client, &nonce, &hello_bytes, &proof)
            }
            _ => false,
        };
        if !is_proven {
            let other_cause = match stream.binding() {
                Some(_) => ", or something between the two has opened the TLS session",
                None => "",
            };
            return Err(error!(
                Unauthenticated,
                "the token is not the coordinator's{other_cause}; copy ~/.coordinator-token from the coordinator's \
                 host, or give both ends one token (--token-file, COORDINATOR_TOKEN_FILE)"
            ));
        }
        own_proof = Some(token.prove(Prover::Coordinator, &nonce, &hello_bytes));
    }
    // A sentinel can be pushed out for as long as it has a thread.
    if hello.role() != Role::Sentinel && !incoming.identify() {
        return Ok(None);
    }
    if hello.is_for_link() {
        incoming.note_relay();
    }
    welcome(backend, connection, &hello, own_proof).map(Some)
}

/// The fields of the peer's next handshake frame, or `None` if it has gone.
fn next_frame(
    front: &Front,
    frames: &mut FrameReader,
    source: &mut ReadHalf<'_>,
) -> Result<Option<Vec<u8>>> {
    match frames.fields(source, front.handshake_bytes) {
        Ok(fields) => Ok(Some(fields)),
        Err(_) if frames.unread().starts_with(&[HANDSHAKE_RECORD, 3]) => Err(error!(
            InvalidArgument,
            "that was no handshake of this coordinator's: the client uses TLS, and the coordinator does not \
             (--no-tls, COORDINATOR_TLS=0)"
        )),
        Err(error) => refusal_for(front, &error).map_or(Ok(None), Err),
    }
}

/// What to say of a handshake that has failed, unless the peer just went away.
fn refusal_for(front: &Front, error: &io::Error) -> Option<Error> {
    match error.kind() {
        ErrorKind::InvalidData => Some(error!(
            InvalidArgument,
            "this is a coordinator's port, and that was no handshake: {error}"
        )),
        ErrorKind::TimedOut => Some(error!(
            DeadlineExceeded,
            "no handshake within {}",
            show_duration(front.handshake_timeout)
        )),
        ErrorKind::PermissionDenied => {
            Some(error!(Unauthenticated, "no TLS with the client: {error}"))
        }
        _ => None,
    }
}

/// Has the backend take the connection, and welcomes it.
fn welcome(
    backend: &impl Backend,
    connection: &Arc<Connection>,
    hello: &Hello,
    proof: Option<Proof>,
) -> Result<Welcomed> {
    let params = backend.attach(connection, hello)?;
    let id = hello.connection();
    let purpose = match hello.role() {
        Role::Control => Purpose::Control,
        Role::Calls { slot } => Purpose::Calls { slot },
        Role::Sentinel => Purpose::Sentinel,
        Role::Lane { is_main } => {
            let opened = reader::open(backend, connection, hello.client, is_main);
            let (link, lane) = opened.inspect_err(|_| {
                backend.detach(connection, id, false);
                connection.post_first(&[]);
            })?;
            Purpose::Lane(link, lane)
        }
    };
    // A read timeout would cost a kernel timer for every request, so only reads within a frame
    // have deadlines.
    if connection
        .stream
        .set_write_timeout(params.heartbeat_timeout)
        .is_err()
    {
        connection.cut();
    }
    connection.post_first(&small_frame(&Handshake::Welcome {
        proof,
        params: params.clone(),
    }));
    Ok(Welcomed {
        id,
        params,
        purpose,
    })
}
