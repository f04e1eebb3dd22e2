//! A call's outcome, encoded once and shared by all who get it.

use std::sync::{Arc, OnceLock, Weak};

use byteorder::{BigEndian, ByteOrder};

use crate::budget::{Blob, Budget, Charge, Payload};
use crate::error::{Error, Result, error};
use crate::limits::{BULKY_BYTES, FRAME_BYTES};
use crate::protocol::{Change, Reply, frame_head};
use crate::text::show_size;

/// A key and its new value, or no value if it was deleted.
pub type Update = (Arc<str>, Option<Blob>);

/// A payload up to this size is copied behind the fields, so that the frame is one buffer.
const INLINE_BYTES: usize = 256;
/// What a change in a listing costs beyond its key.
const CHANGE_BYTES: usize = 48;

#[derive(Clone, Debug)]
pub struct Answer(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    reply: Reply,
    payload: Vec<Blob>,
    /// Filled by the first thread that sends it, outside the state lock.
    head: OnceLock<Vec<u8>>,
    /// Pays for the fields of a long listing.
    listing: Option<Charge>,
}

/// Recognises an answer and its clones, without keeping them.
#[derive(Default)]
pub struct WeakAnswer(Weak<Shared>);

impl WeakAnswer {
    pub fn is(&self, answer: &Answer) -> bool {
        self.0.as_ptr() == Arc::as_ptr(&answer.0)
    }
}

impl Answer {
    pub fn new(reply: Reply, payload: Vec<Blob>) -> Answer {
        Answer(Arc::new(Shared {
            reply,
            payload,
            head: OnceLock::new(),
            listing: None,
        }))
    }

    /// One that was saved. A listing is charged again, and so is dropped when its client expires.
    pub fn restored(reply: Reply, payload: Vec<Blob>, budget: &Arc<Budget>) -> Answer {
        let mut listing = None;
        if let Reply::Changes(changes) = &reply {
            let fields = changes
                .iter()
                .map(|change| change.key.len() + CHANGE_BYTES)
                .sum();
            listing = Some(budget.overdraw(fields).unwrap_or(budget.open()));
        }
        Answer(Arc::new(Shared {
            reply,
            payload,
            head: OnceLock::new(),
            listing,
        }))
    }

    pub fn done() -> Answer {
        Reply::Done.into()
    }

    pub fn value(value: Blob) -> Answer {
        Answer::new(Reply::Done, vec![value])
    }

    pub fn number(number: impl TryInto<i64>) -> Answer {
        Reply::Number(number.try_into().unwrap_or(i64::MAX)).into()
    }

    pub fn parts(parts: Vec<Blob>) -> Result<Answer> {
        check_length(parts.iter().map(|part| 4 + part.len()).sum())?;
        Ok(Answer::new(
            Reply::Parts {
                lengths: parts.iter().map(|part| part.len() as u32).collect(),
            },
            parts,
        ))
    }

    pub fn changes(updates: Vec<Update>, budget: &Arc<Budget>) -> Result<Answer> {
        let fields: usize = updates
            .iter()
            .map(|(key, _)| key.len() + CHANGE_BYTES)
            .sum();
        check_length(
            fields
                + updates
                    .iter()
                    .flat_map(|(_, value)| value)
                    .map(|v| v.len())
                    .sum::<usize>(),
        )?;
        let listing = Some(budget.overdraw(fields)?);
        let mut payload = Vec::new();
        let change = |(key, value): Update| {
            let length = value.as_ref().map(|value| value.len() as u32);
            payload.extend(value);
            Change { key, length }
        };
        let reply = Reply::Changes(updates.into_iter().map(change).collect());
        Ok(Answer(Arc::new(Shared {
            reply,
            payload,
            head: OnceLock::new(),
            listing,
        })))
    }

    /// A listing in which every value is empty.
    pub fn names<'a>(
        keys: impl Iterator<Item = &'a Arc<str>>,
        budget: &Arc<Budget>,
    ) -> Result<Answer> {
        let empty = Payload::new(Vec::new(), budget).keep_anyway();
        let updates = keys.map(|key| (key.clone(), Some(empty.clone())));
        Answer::changes(updates.collect(), budget)
    }

    pub fn reply(&self) -> &Reply {
        &self.0.reply
    }

    pub fn blobs(&self) -> &[Blob] {
        &self.0.payload
    }

    /// The same for an answer and its clones, while any of them lives.
    pub fn identity(&self) -> usize {
        Arc::as_ptr(&self.0).addr()
    }

    pub fn downgrade(&self) -> WeakAnswer {
        WeakAnswer(Arc::downgrade(&self.0))
    }

    pub fn payload(&self) -> impl Iterator<Item = &[u8]> {
        self.0.payload.iter().map(|part| &**part)
    }

    /// One part of a `Parts` reply, whether they are joined in one buffer or each in its own.
    pub fn part(&self, place: usize) -> Option<&[u8]> {
        let Reply::Parts { lengths } = self.reply() else {
            return None;
        };
        let [joined] = self.0.payload.as_slice() else {
            return self.0.payload.get(place).map(|part| &**part);
        };
        let start: usize = lengths
            .get(..place)?
            .iter()
            .map(|length| *length as usize)
            .sum();
        joined.get(start..start + *lengths.get(place)? as usize)
    }

    /// Whether keeping this holds memory that its client should release.
    pub fn is_bulky(&self) -> bool {
        self.0.listing.is_some() || self.payload_length() > BULKY_BYTES
    }

    fn payload_length(&self) -> usize {
        self.payload().map(<[u8]>::len).sum()
    }

    /// Whether the two have one frame, as far as that can be told without comparing large values.
    pub fn is_same_as(&self, other: &Answer) -> bool {
        if Arc::ptr_eq(&self.0, &other.0) {
            return true;
        }
        let ((head, rest), (other_head, other_rest)) = (self.frame(), other.frame());
        let mut pairs = rest.iter().zip(other_rest);
        head == other_head && rest.len() == other_rest.len() && pairs.all(|(one, two)| one.is(two))
    }

    pub fn frame_length(&self) -> usize {
        let (head, _) = self.frame();
        4 + BigEndian::read_u32(head) as usize
    }

    /// The frame, as its first buffer and the parts that follow.
    pub fn frame(&self) -> (&[u8], &[Blob]) {
        let head = self.0.head.get_or_init(|| {
            let length = self.payload_length();
            let mut head = frame_head(self.reply(), length);
            if length <= INLINE_BYTES {
                self.payload().for_each(|part| head.extend_from_slice(part));
            }
            head
        });
        let is_whole = head.len() == 4 + BigEndian::read_u32(head) as usize;
        (head, if is_whole { &[] } else { &self.0.payload })
    }
}

fn check_length(bytes: usize) -> Result<()> {
    if bytes + 64 <= FRAME_BYTES {
        return Ok(());
    }
    let (size, limit) = (show_size(bytes as u64), show_size(FRAME_BYTES as u64));
    Err(error!(
        ResourceExhausted,
        "the reply would be {size}, past the frame limit of {limit}; ask for less at once"
    ))
}

impl From<Reply> for Answer {
    fn from(reply: Reply) -> Answer {
        Answer::new(reply, Vec::new())
    }
}

impl From<Error> for Answer {
    fn from(error: Error) -> Answer {
        Reply::Failed(error).into()
    }
}

impl From<Result<Answer>> for Answer {
    fn from(outcome: Result<Answer>) -> Answer {
        outcome.unwrap_or_else(Answer::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_restored_listing_is_charged_and_bulky() {
        let budget = Budget::new(1 << 20);
        let listing = Answer::changes(vec![("key".into(), None)], &budget).unwrap();
        let cost = budget.used();
        let restored = Answer::restored(listing.reply().clone(), Vec::new(), &budget);
        assert!(restored.is_bulky());
        assert_eq!(budget.used(), 2 * cost);
    }
}
