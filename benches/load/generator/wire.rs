//! The few messages of a link that the generator needs, as PROTOCOL.md has them.

use byteorder::{BigEndian, ByteOrder, ReadBytesExt};

pub const MAIN_LANE: u32 = u32::MAX;
pub const BULK_LANE: u32 = u32::MAX - 1;
const TIMEOUT_MICROSECONDS: u64 = 300_000_000;

/// The fields of a frame. A task's incarnation is [`incarnation`] of its rank.
#[derive(Default)]
pub struct Fields(Vec<u8>);

/// Odd, so that the product can be undone. It scatters the incarnations, as random ones are.
const SCATTER: u64 = 0x9e37_79b9_7f4a_7c15;
const UNSCATTER: u64 = 0xf1de_83e1_9937_733d;

fn incarnation(rank: u32) -> u64 {
    (u64::from(rank) + 1).wrapping_mul(SCATTER)
}

fn rank_of(incarnation: u64) -> u32 {
    (incarnation.wrapping_mul(UNSCATTER) - 1) as u32
}

impl Fields {
    fn bytes(mut self, bytes: &[u8]) -> Fields {
        self.0.extend_from_slice(bytes);
        self
    }

    fn u8(self, number: u8) -> Fields {
        self.bytes(&[number])
    }

    fn u32(self, number: u32) -> Fields {
        self.bytes(&number.to_be_bytes())
    }

    fn u64(self, number: u64) -> Fields {
        self.bytes(&number.to_be_bytes())
    }

    fn text(self, text: &str) -> Fields {
        self.u32(text.len() as u32).bytes(text.as_bytes())
    }

    fn list(self, ranks: &[u32], item: impl Fn(Fields, u64) -> Fields) -> Fields {
        let clients = ranks.iter().map(|rank| incarnation(*rank));
        clients.fold(self.u32(ranks.len() as u32), item)
    }

    fn hello(self, client: u64) -> Fields {
        let versions = [0, 2, 0, 2];
        let start = self.bytes(b"\x01COORD").bytes(&versions);
        start.bytes(&[0; 16]).text("").u64(client)
    }

    pub fn append_to(&self, buffer: &mut Vec<u8>) {
        let length = self.0.len() as u32;
        buffer.extend_from_slice(&(length + 4).to_be_bytes());
        buffer.extend_from_slice(&length.to_be_bytes());
        buffer.extend_from_slice(&self.0);
    }
}

fn tagged(tag: u8) -> Fields {
    Fields::default().u8(tag)
}

pub fn lane_hello(link: u64, lane: u32) -> Fields {
    let hello = Fields::default().hello(link);
    hello.u8(0).u8(1).u32(lane).u64(1).u8(0)
}

pub fn ping() -> Fields {
    tagged(0x61)
}

/// A task's control connection, or, within a session, its first call connection.
pub fn attach(rank: u32, session: Option<[u8; 16]>) -> Fields {
    let hello = tagged(0x62).hello(incarnation(rank));
    let task = hello.u8(1).text("worker").u32(rank);
    match session {
        None => task.u8(0).u64(1).u8(0),
        Some(session) => task.u8(1).u32(0).u64(2).u8(1).bytes(&session),
    }
}

pub fn heartbeats(ranks: &[u32]) -> Fields {
    let senders = tagged(0x63).list(ranks, |fields, client| fields.u64(client).u64(1));
    // It may wait. No probe, three empty lists and three absent fields follow.
    senders.u8(1).bytes(&[0; 8 + 3 * 4 + 3])
}

/// The frame that goes before a request.
pub fn callers(ranks: &[u32], sequence: u64) -> Fields {
    callers_after(0x64, ranks, sequence).u8(0)
}

/// The frame that goes before a read whose list has the first place.
pub fn readers(ranks: &[u32], sequence: u64) -> Fields {
    callers_after(0x67, ranks, sequence).u8(0)
}

fn callers_after(tag: u8, ranks: &[u32], sequence: u64) -> Fields {
    let caller = |fields: Fields, client| fields.u64(client).u32(0).u64(sequence);
    tagged(tag).list(ranks, caller)
}

pub fn keep_lists() -> Fields {
    Fields::default().u64(0).u8(0x6e)
}

pub fn get_many(keys: &[String]) -> Fields {
    let request = Fields::default().u64(0).u8(0x27).u32(keys.len() as u32);
    let listed = keys.iter().fold(request, |fields, key| fields.text(key));
    listed.u64(TIMEOUT_MICROSECONDS)
}

pub fn join(host: &str, pid: u32) -> Fields {
    let request = Fields::default().u64(0).u8(0x10);
    request.text(host).u32(pid).u8(0).u64(TIMEOUT_MICROSECONDS)
}

/// A one-shot barrier among all.
pub fn barrier(name: &str) -> Fields {
    let request = Fields::default().u64(0).u8(0x15);
    request
        .u8(0)
        .text(name)
        .u32(0)
        .u8(0)
        .u64(TIMEOUT_MICROSECONDS)
}

/// The orderly close of a task's control connection, which is what a relay sees of a kill.
pub fn closed(rank: u32) -> Fields {
    tagged(0x65).u64(incarnation(rank)).u64(1).u8(1)
}

pub enum Down {
    SignOfLife,
    Welcome {
        rank: u32,
        is_control: bool,
        /// The coordinator's incarnation and the session id.
        session: [u8; 16],
    },
    Responses {
        has_failure: bool,
    },
    /// The reply is the next frame, unless it is kept.
    Replies {
        callers: usize,
        is_kept: bool,
    },
    ForgetLists,
    Dismiss,
}

pub fn decode(frame: &[u8]) -> Down {
    let mut rest = &frame[1..];
    let count = || BigEndian::read_u32(&frame[1..]) as usize;
    match frame[0] {
        0x70 | 0x71 => Down::SignOfLife,
        0x72 => {
            let rank = rank_of(rest.read_u64::<BigEndian>().unwrap());
            let is_control = rest.read_u8().unwrap() == 0;
            // The slot, the attempt, the rank and the version come first.
            let start = if is_control { 0 } else { 4 } + 8 + 5 + 2;
            Down::Welcome {
                rank,
                is_control,
                session: rest[start..start + 16].try_into().unwrap(),
            }
        }
        // After the incarnations come the probe and the agreement, and then the failure and closed.
        0x74 => Down::Responses {
            has_failure: rest[4 + 8 * count() + 32..][..2] != [0, 0],
        },
        0x75 => Down::Replies {
            callers: count(),
            is_kept: rest[4 + 20 * count()] == 2,
        },
        0x77 => Down::ForgetLists,
        0x76 => Down::Dismiss,
        _ => panic!("unexpected: {}", String::from_utf8_lossy(frame)),
    }
}

/// The text of a reply, if that is an error.
pub fn failure(reply: &[u8]) -> Option<String> {
    (reply[0] == 0x81).then(|| String::from_utf8_lossy(reply).into_owned())
}

/// Takes the next frame off a buffer, if all of it is there.
pub fn next_frame<'a>(buffer: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = BigEndian::read_u32(buffer.get(..4)?) as usize;
    Some(&buffer.split_off(..4 + length)?[8..])
}
