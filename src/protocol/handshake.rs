//! The messages that open every connection.

use std::time::Duration;

use super::codec::{Wire, choice, malformed, record};
use super::link::{BULK_LANE, MAIN_LANE};
use crate::cluster::task::TaskId;
use crate::error::{Error, Result, error};
use crate::protocol::token::Proof;

/// The tag of a hello and the magic number, which every version of the protocol starts with.
pub const MAGIC: [u8; 6] = *b"\x01COORD";
/// The one version of the protocol that this program speaks.
pub const VERSION: u16 = 2;

/// The attempt number of a connection that is to be a sentinel. It is too low to replace any other.
pub const SENTINEL_ATTEMPT: u64 = 0;

#[derive(Clone, Debug, PartialEq)]
pub struct Hello {
    pub nonce: [u8; 16],
    pub run_id: String,
    /// The client's incarnation.
    pub client: u64,
    pub task: Option<TaskId>,
    /// `None` for the control connection.
    pub slot: Option<u32>,
    /// Rises with each connection, so that a delayed one cannot displace its successor.
    pub attempt: u64,
    /// The coordinator's incarnation and the session id, once the client has been welcomed.
    pub resume: Option<(u64, u64)>,
}

/// Refuses a peer that does not speak this program's version. Each end is given by its range of versions.
pub fn check_versions(client: (u16, u16), coordinator: (u16, u16)) -> Result<()> {
    let speaks_ours = |(oldest, newest)| (oldest..=newest).contains(&VERSION);
    if speaks_ours(client) && speaks_ours(coordinator) {
        return Ok(());
    }
    let [client, coordinator] =
        [client, coordinator].map(|(oldest, newest)| match oldest == newest {
            true => format!("version {oldest}"),
            false => format!("versions {oldest} to {newest}"),
        });
    Err(error!(
        InvalidArgument,
        "the client speaks {client} of the protocol, and the coordinator {coordinator}; \
         install the same release of coordination-service at both ends"
    ))
}

/// What a connection is for. The wire says so by the hello's slot and attempt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Control,
    Calls {
        slot: u32,
    },
    Sentinel,
    /// One of the two connections of a relay's link.
    Lane {
        is_main: bool,
    },
}

impl Hello {
    pub fn role(&self) -> Role {
        match self.slot {
            None => Role::Control,
            Some(MAIN_LANE) => Role::Lane { is_main: true },
            Some(BULK_LANE) => Role::Lane { is_main: false },
            // A client's control connection comes first, so no call connection has this attempt.
            Some(_) if self.attempt == SENTINEL_ATTEMPT => Role::Sentinel,
            Some(slot) => Role::Calls { slot },
        }
    }
}

impl Wire for Hello {
    fn put(&self, out: &mut Vec<u8>) {
        MAGIC.put(out);
        (VERSION, VERSION).put(out);
        self.nonce.put(out);
        self.run_id.put(out);
        self.client.put(out);
        self.task.put(out);
        self.slot.put(out);
        self.attempt.put(out);
        self.resume.put(out);
    }

    fn take(input: &mut &[u8]) -> Result<Hello> {
        if Wire::take(input) != Ok(MAGIC) {
            return Err(malformed("the first frame is not a hello"));
        }
        let (oldest, newest): (u16, u16) = Wire::take(input)?;
        check_versions((oldest, newest), (VERSION, VERSION))?;
        let hello = Hello {
            nonce: Wire::take(input)?,
            run_id: Wire::take(input)?,
            client: Wire::take(input)?,
            task: Wire::take(input)?,
            slot: Wire::take(input)?,
            attempt: Wire::take(input)?,
            resume: Wire::take(input)?,
        };
        if newest > VERSION {
            // Later versions may append fields.
            *input = &[];
        }
        Ok(hello)
    }
}

/// What the coordinator tells every client about itself.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SessionParams {
    pub version: u16,
    /// The coordinator's.
    pub incarnation: u64,
    /// Tells this record of the client from any earlier one that was forgotten.
    pub session_id: u64,
    pub heartbeat_timeout: Duration,
    pub reconnect_grace: Duration,
    pub value_bytes: u64,
    pub key_bytes: u64,
    pub calls_in_flight: usize,
    /// How long to wait for the coordinator if it goes. It is zero for one that cannot come back.
    pub recovery_timeout: Duration,
    /// The peer is a relay, whose end says nothing of the coordinator.
    pub is_relay: bool,
}
record!(SessionParams: version, incarnation, session_id, heartbeat_timeout, reconnect_grace, value_bytes, key_bytes, calls_in_flight; optional: recovery_timeout, is_relay);

impl SessionParams {
    /// What to call the peer in a message.
    pub fn peer_noun(&self) -> &'static str {
        if self.is_relay {
            "relay"
        } else {
            "coordinator"
        }
    }
}

/// Every handshake message after the hello.
#[derive(Clone, Debug, PartialEq)]
pub enum Handshake {
    Challenge {
        nonce: [u8; 16],
    },
    Response {
        proof: Proof,
    },
    Welcome {
        proof: Option<Proof>,
        params: SessionParams,
    },
    Refusal(Error),
}
choice!(Handshake, "handshake message":
    0x02 => Challenge { nonce }, 0x03 => Response { proof }, 0x04 => Welcome { proof, params }, 0x05 => Refusal(error));
