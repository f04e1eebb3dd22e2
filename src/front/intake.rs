//! Reading the parts of a request within the budget. A part that is refused is skipped, so the outer
//! error is the connection's and the inner one is the reply.

use std::io::{self, ErrorKind, Read};
use std::sync::Arc;

use super::backend::Front;
use crate::budget::{Budget, Charge, Payload, Purpose};
use crate::error::Result;
use crate::limits::{BULKY_BYTES, FIELD_BYTES, FRAME_BYTES, check_value};
use crate::protocol::{CHECK_STEP, FrameReader, Request, SessionParams, decode, listed_keys};

/// What a listed key takes beyond its text: an allocation and a place in a list, here and in the rules.
const DECODED_KEY_BYTES: usize = 128;

/// A whole frame. Either part may have been refused, and the connection is usable all the same.
pub struct Received {
    /// With its sequence number.
    pub request: Result<(u64, Request)>,
    pub payload: Result<Payload>,
    /// Pays for the request until the rules have taken it.
    pub decoding: Charge,
}

impl Received {
    /// Whether it has no payload, so that several callers can share it.
    pub fn is_bare(&self) -> bool {
        (self.payload.as_ref()).is_ok_and(|payload| payload.bytes.is_empty())
    }
}

/// Reads one frame whole. A payload that is refused is skipped, so the connection stays usable.
pub fn receive(
    Front { budget, lists, .. }: &Front,
    params: &SessionParams,
    frames: &mut FrameReader,
    source: &mut impl Read,
) -> io::Result<Received> {
    let (fields, length) = frames.header(source, FRAME_BYTES)?;
    if fields > FIELD_BYTES {
        return Err(io::Error::new(
            ErrorKind::InvalidData,
            format!("{fields} bytes of fields, past the limit of {FIELD_BYTES}"),
        ));
    }
    let mut decoding = budget.open();
    let mut request = read_fields(frames, source, fields, &mut decoding)?;
    if let Ok((_, request)) = &mut request
        && let Some(keys) = request.keys_mut()
    {
        lists.intern(keys);
    }
    let payload = match check_value(length, params.value_bytes) {
        Ok(()) => read_payload(frames, source, length, budget)?,
        Err(refusal) => {
            frames.skip(source, length)?;
            Err(refusal)
        }
    };
    Ok(Received {
        request,
        payload,
        decoding,
    })
}

/// The sequence number and the request. A list of short keys takes many times its size on the wire,
/// so that is charged before it is decoded.
fn read_fields(
    frames: &mut FrameReader,
    source: &mut impl Read,
    length: usize,
    charge: &mut Charge,
) -> io::Result<Result<(u64, Request)>> {
    // A small request is never refused, or a full store could not be emptied.
    if length <= 2 * BULKY_BYTES {
        return frames.decode(source, length, |_| true);
    }
    let mut verdict = Ok(());
    let fields = frames.body(source, length, |capacity| {
        verdict = charge.overdraw_to(capacity);
        verdict.is_ok()
    })?;
    Ok(verdict.and_then(|()| {
        let fields = fields.ok_or_else(|| charge.budget().ran_out(length))?;
        charge.overdraw_to(2 * length + listed_keys(&fields) * DECODED_KEY_BYTES)?;
        decode(&fields)
    }))
}

fn read_payload(
    frames: &mut FrameReader,
    source: &mut impl Read,
    length: usize,
    budget: &Arc<Budget>,
) -> io::Result<Result<Payload>> {
    let mut charge = budget.open();
    let mut verdict = Ok(());
    let bytes = frames.body(source, length, |capacity| {
        // Others may have been granted the same room, before any of it was taken.
        verdict = charge
            .raise_to(capacity, 0)
            .and_then(|()| budget.admit(CHECK_STEP as u64, Purpose::Arriving));
        verdict.is_ok()
    })?;
    Ok(verdict.and_then(|()| {
        let bytes = bytes.ok_or_else(|| budget.ran_out(length))?;
        Ok(Payload { bytes, charge })
    }))
}
