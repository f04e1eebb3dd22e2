//! What a relay and its upstream say on a link. Each message can stand for many clients.

use std::net::IpAddr;
use std::time::Duration;

use super::codec::{choice, record};
use super::control::{Heartbeat, HeartbeatResponse};
use super::handshake::{Hello, Role, SessionParams};
use crate::error::Error;

/// The slots that make a hello the start of a link's lane, and not of a client's connection.
pub const MAIN_LANE: u32 = u32::MAX;
pub const BULK_LANE: u32 = u32::MAX - 1;
/// The most that the fields of a link's message may take.
pub const MESSAGE_BYTES: usize = 32 << 20;
/// The most clients whose heartbeats or requests one message may carry, which bounds its time under a lock.
pub const MOST_CLIENTS: usize = 1024;
/// How many large values the lower end of a link remembers.
pub const PLACES: usize = 4;
/// How many lists of keys the upper end remembers, and how many answers to lists the lower end does.
pub const LIST_PLACES: usize = 16;

impl Hello {
    pub fn is_for_link(&self) -> bool {
        matches!(self.role(), Role::Lane { .. })
    }

    pub fn connection(&self) -> ConnectionId {
        ConnectionId {
            client: self.client,
            slot: self.slot,
            attempt: self.attempt,
        }
    }
}

/// Names a connection of a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ConnectionId {
    pub client: u64,
    pub slot: Option<u32>,
    pub attempt: u64,
}
record!(ConnectionId: client, slot, attempt);

/// Names a control connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Control {
    pub client: u64,
    pub attempt: u64,
}
record!(Control: client, attempt);

/// Names a request of a client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    pub client: u64,
    pub slot: u32,
    pub sequence: u64,
}
record!(Caller: client, slot, sequence);

/// From a relay.
#[derive(Clone, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "most messages are heartbeats")]
pub enum Up {
    /// The relay's host, which a root cause can then name.
    Name {
        host: String,
    },
    Ping,
    /// A connection has proved its token to the relay.
    Attach {
        hello: Hello,
    },
    /// They all sent this. With `may_wait`, a relay further up may hold it back for a moment.
    Heartbeats {
        senders: Vec<Control>,
        may_wait: bool,
        heartbeat: Heartbeat,
    },
    /// They all sent the request in the next frame. With a `refusal`, its payload was refused.
    Requests {
        callers: Vec<Caller>,
        refusal: Option<Error>,
    },
    /// They all sent the read in the next frame, whose list of keys is to be kept in this place. An empty
    /// list stands for the one that is there.
    Reads {
        callers: Vec<Caller>,
        place: u8,
    },
    /// A control connection has ended: by the client's orderly close, or in some other way.
    Ended {
        control: Control,
        was_closed: bool,
    },
    /// A relay further down has gone, and with it these connections. It was last heard `silence` ago.
    Lost {
        host: String,
        silence: Duration,
        controls: Vec<Control>,
    },
}
choice!(Up, "message of a relay":
    0x60 => Name { host },
    0x61 => Ping,
    0x62 => Attach { hello },
    0x63 => Heartbeats { senders, may_wait, heartbeat },
    0x64 => Requests { callers, refusal },
    0x65 => Ended { control, was_closed },
    0x66 => Lost { host, silence, controls },
    0x67 => Reads { callers, place },
);

/// A relay's own request, which follows a `Requests` with no callers. An upper end that does not know it
/// answers nobody.
#[derive(Clone, Debug, PartialEq)]
pub enum OwnRequest {
    /// The relay is on the upper end's host, and other hosts reach that at this address.
    ReachedAt { ip: IpAddr },
    /// The relay can keep lists and their answers, and has forgotten the lists so far.
    KeepLists,
}
choice!(OwnRequest, "request of a relay": 0x6e => KeepLists, 0x6f => ReachedAt { ip });

/// To a relay.
#[derive(Clone, Debug, PartialEq)]
pub enum Down {
    /// A sign of life. On the bulk lane, it also empties the places of values.
    Pong,
    /// The coordinator is alive, though it cannot answer heartbeats just now.
    Busy,
    Welcome {
        connection: ConnectionId,
        rank: Option<u32>,
        params: SessionParams,
    },
    Refusal {
        connection: ConnectionId,
        error: Error,
    },
    Responses {
        clients: Vec<u64>,
        response: HeartbeatResponse,
    },
    /// They all get one reply.
    Replies {
        callers: Vec<Caller>,
        source: Source,
    },
    /// The client's connections through this link are no longer served.
    Dismiss { client: u64 },
    /// The upper end can keep lists, and the relay is to forget all that it has sent and all their answers.
    ForgetLists,
}
choice!(Down, "message to a relay":
    0x70 => Pong,
    0x71 => Busy,
    0x72 => Welcome { connection, rank, params },
    0x73 => Refusal { connection, error },
    0x74 => Responses { clients, response },
    0x75 => Replies { callers, source },
    0x76 => Dismiss { client },
    0x77 => ForgetLists,
);

/// Where a relay finds a reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    NextFrame,
    /// In the next frame, which it is also to keep in this place.
    NextFrameKept {
        place: u8,
    },
    Kept {
        place: u8,
    },
}
choice!(Source, "source of a reply": 0 => NextFrame, 1 => NextFrameKept { place }, 2 => Kept { place });

/// Adds a client's response to the messages for a link, as part of the last if that says the same.
pub fn add_response(messages: &mut Vec<Down>, client: u64, response: HeartbeatResponse) {
    match messages.last_mut() {
        Some(Down::Responses {
            clients,
            response: last,
        }) if *last == response => clients.push(client),
        _ => messages.push(Down::Responses {
            clients: vec![client],
            response,
        }),
    }
}
