//! What the upper end of a link knows that both ends keep, so that it crosses the link only once.

use std::sync::Arc;

use crate::budget::{Budget, Charge, WeakBlob};
use crate::error::Result;
use crate::protocol::link::{LIST_PLACES, PLACES, Source};
use crate::protocol::{KeyList, Reply};
use crate::state::{Answer, WeakAnswer};

/// The largest answer to a list that a relay is asked to keep.
const ANSWER_BYTES: usize = 2 << 20;

/// The replies that the relay has kept. It is told to use one only in place of that very reply, so none is stale.
#[derive(Default)]
pub struct KeptReplies {
    values: [WeakBlob; PLACES],
    next_value: usize,
    /// `None` until the relay has said that it keeps these.
    answers: Option<[WeakAnswer; LIST_PLACES]>,
    next_answer: usize,
}

impl KeptReplies {
    pub fn forget_values(&mut self) {
        self.values = Default::default();
    }

    /// From now on the relay keeps answers to lists, and it has none.
    pub fn restart_answers(&mut self) {
        self.answers = Some(Default::default());
    }

    pub fn source_of(&mut self, answer: &Answer) -> Source {
        match (answer.reply(), answer.blobs(), &mut self.answers) {
            (Reply::Done, [value], _) => {
                let kept = self.values.iter().position(|kept| kept.is(value));
                let place = kept.unwrap_or_else(|| advance(&mut self.next_value, PLACES));
                self.values[place] = value.downgrade();
                source(place, kept.is_some())
            }
            (Reply::Parts { .. }, _, Some(answers)) if answer.frame_length() <= ANSWER_BYTES => {
                let kept = answers.iter().position(|kept| kept.is(answer));
                let place = kept.unwrap_or_else(|| advance(&mut self.next_answer, LIST_PLACES));
                answers[place] = answer.downgrade();
                source(PLACES + place, kept.is_some())
            }
            _ => Source::NextFrame,
        }
    }
}

fn advance(next: &mut usize, places: usize) -> usize {
    std::mem::replace(next, (*next + 1) % places)
}

fn source(place: usize, is_kept: bool) -> Source {
    let place = place as u8;
    match is_kept {
        true => Source::Kept { place },
        false => Source::NextFrameKept { place },
    }
}

/// The lists that the relay has sent on a lane, each with what pays for it, or else why it was refused.
#[derive(Default)]
pub struct KeptLists([Option<Result<ChargedList>>; LIST_PLACES]);

type ChargedList = (KeyList, Arc<Charge>);

impl KeptLists {
    /// Keeps a list, or gives the kept one for an empty list. Returns `None` if that breaks the protocol.
    pub fn resolve(
        &mut self,
        place: u8,
        list: Result<KeyList>,
        budget: &Arc<Budget>,
    ) -> Option<Result<KeyList>> {
        let kept = self.0.get_mut(usize::from(place))?;
        match &list {
            Ok(keys) if keys.is_empty() => {}
            Ok(keys) if !keys.may_be_kept() => return None,
            _ => *kept = Some(list.and_then(|keys| Ok((keys.clone(), keys.charge(budget)?)))),
        }
        Some(kept.clone()?.map(|(list, _)| list))
    }
}
