//! Reading the replies that come down a lane, within the relay's memory.

use std::io::{self, ErrorKind, Read};
use std::thread;
use std::time::Duration;

use super::shared::Shared;
use crate::budget::{Payload, Purpose};
use crate::error::{Result, error};
use crate::limits::{FRAME_BYTES, heartbeat_interval};
use crate::protocol::link::{LIST_PLACES, PLACES, Source};
use crate::protocol::{CHECK_STEP, FrameReader};
use crate::state::Answer;
use crate::text::{Printable, show_size};
use crate::transport::deadline::Deadline;

/// How often a reply that does not fit looks for room, and for how long at most.
const LOOK_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_WAIT: Duration = Duration::from_secs(2);

pub struct ReplyReader<'a> {
    shared: &'a Shared,
    /// The large values, and then the answers to lists, that the upper end may name in place of sending them again.
    places: [Option<Answer>; PLACES + LIST_PLACES],
    /// How long the lane may go unread.
    patience: Duration,
}

impl ReplyReader<'_> {
    pub fn new(shared: &Shared, heartbeat_timeout: Duration) -> ReplyReader<'_> {
        ReplyReader {
            shared,
            places: Default::default(),
            patience: heartbeat_interval(heartbeat_timeout).min(LONGEST_WAIT),
        }
    }

    pub fn forget_values(&mut self) {
        self.places[..PLACES].fill(None);
    }

    pub fn forget_answers(&mut self) {
        self.places[PLACES..].fill(None);
    }

    /// The reply, or a refusal if it does not fit. The error is the lane's.
    pub fn read(
        &mut self,
        from: Source,
        frames: &mut FrameReader,
        source: &mut impl Read,
    ) -> io::Result<Answer> {
        let no_place = || {
            io::Error::new(
                ErrorKind::InvalidData,
                "a reply names a place that is not kept",
            )
        };
        match from {
            Source::NextFrame => self.read_frame(frames, source),
            Source::NextFrameKept { place } => {
                let answer = self.read_frame(frames, source)?;
                let place = self.places.get_mut(usize::from(place));
                Ok(place.ok_or_else(no_place)?.insert(answer).clone())
            }
            Source::Kept { place } => {
                let kept = self.places.get(usize::from(place));
                kept.cloned().flatten().ok_or_else(no_place)
            }
        }
    }

    fn read_frame(
        &mut self,
        frames: &mut FrameReader,
        source: &mut impl Read,
    ) -> io::Result<Answer> {
        let (fields, length) = frames.header(source, FRAME_BYTES)?;
        let reply = frames.decode(source, fields, |_| true)?;
        let reply = reply.map_err(|fault| io::Error::new(ErrorKind::InvalidData, fault))?;
        if length == 0 {
            return Ok(Answer::new(reply, Vec::new()));
        }
        Ok(match self.read_payload(frames, source, length)? {
            Ok(payload) => Answer::new(reply, vec![payload.keep_anyway()]),
            Err(shortage) => {
                let (host, size) = (Printable(&self.shared.host_name), show_size(length as u64));
                let shortage = shortage.message();
                error!(
                    ResourceExhausted,
                    "a reply of {size} cannot pass the relay on {host}: {shortage}"
                )
                .into()
            }
        })
    }

    /// Its request has been applied, so only a real lack of memory refuses it, and no budget.
    fn read_payload(
        &mut self,
        frames: &mut FrameReader,
        source: &mut impl Read,
        length: usize,
    ) -> io::Result<Result<Payload>> {
        let budget = &self.shared.front.budget;
        let is_large = length > CHECK_STEP;
        if is_large {
            self.make_room(length);
        }
        let mut verdict = Ok(());
        // A cgroup refuses no allocation, and kills as that is filled.
        let bytes = frames.body(source, length, |_| {
            if is_large {
                verdict = budget.admit(CHECK_STEP as u64, Purpose::Bookkeeping);
            }
            verdict.is_ok()
        })?;
        Ok(verdict.and_then(|()| {
            let bytes = bytes.ok_or_else(|| budget.ran_out(length))?;
            Ok(Payload::new(bytes, budget))
        }))
    }

    /// If memory is short, drops the kept values and lets those on their way go out first.
    ///
    /// Should the upper end name a dropped value, the link ends, and the value comes by the next.
    fn make_room(&mut self, length: usize) {
        let budget = &self.shared.front.budget;
        let deadline = Deadline::after(self.patience);
        // A buffer that grows may be copied.
        while budget.admit(2 * length as u64, Purpose::Arriving).is_err() {
            self.places.fill(None);
            if budget.used() <= CHECK_STEP as u64 || deadline.has_passed() {
                return;
            }
            thread::sleep(LOOK_INTERVAL);
        }
    }
}
