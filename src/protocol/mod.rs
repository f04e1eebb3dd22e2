//! Frames and the codec. PROTOCOL.md is the specification.

mod codec;
mod common;
mod control;
mod fingerprint;
mod frame;
mod handshake;
mod key_list;
mod reply;
mod request;

pub mod backoff;
pub mod hosts;
pub mod key;
pub mod lease;
pub mod link;
pub mod progress;
pub mod sync_point;
pub mod token;

pub use codec::{Wire, decode, encode};
pub(crate) use codec::{choice, record};
pub use common::decode_topology;
pub use control::{Heartbeat, HeartbeatResponse, OpenSection, RequestId, Span};
pub use fingerprint::fingerprint;
pub use frame::{
    CHECK_STEP, FrameReader, append_frame, frame_head, listed_keys, small_frame, write_frame,
};
pub use handshake::{
    Handshake, Hello, Role, SENTINEL_ATTEMPT, SessionParams, VERSION, check_versions,
};
pub use key_list::{KeyList, KeyLists};
pub use reply::{Change, Joined, LateJoin, LiveSet, LockHolder, Reply, split_payload};
pub use request::{
    ClosingStage, Element, Operation, QueueOutlook, Reduction, Request, Scope, WriteMode,
};

#[cfg(test)]
mod tests;

/// Reads bytes as a stream of frames and as each message, for the fuzzer. What decodes must encode to its equal.
pub fn exercise(bytes: &[u8]) {
    fn check<T: Wire + PartialEq + std::fmt::Debug>(bytes: &[u8]) {
        if let Ok(value) = decode::<T>(bytes) {
            assert_eq!(decode(&encode(&value)), Ok(value));
        }
    }
    let checks = [
        check::<Hello>,
        check::<Handshake>,
        check::<Heartbeat>,
        check::<HeartbeatResponse>,
        check::<(u64, Request)>,
        check::<Reply>,
        check::<hosts::Order>,
        check::<link::Up>,
        check::<link::Down>,
    ];
    for check in checks {
        check(bytes);
    }
    check::<Vec<crate::Device>>(bytes);

    let mut reader = FrameReader::default();
    let mut source = bytes;
    while let Ok((fields, payload)) = reader.header(&mut source, crate::limits::FRAME_BYTES) {
        let Ok(fields) = reader.whole_body(&mut source, fields) else {
            break;
        };
        for check in checks {
            check(&fields);
        }
        let within_reason = |capacity: usize| {
            assert!(
                capacity <= 8 * bytes.len(),
                "a buffer outgrew the bytes that had arrived"
            );
            true
        };
        let Ok(Some(body)) = reader.body(&mut source, payload, within_reason) else {
            break;
        };
        assert_eq!(body.len(), payload);
    }
}
