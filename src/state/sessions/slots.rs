//! Slots, which make every request apply once, however often its connection is cut.
//!
//! A client sends one request at a time in a slot, with rising sequence numbers, and resends it
//! under the same number. So the outcome of the latest request is all that a slot must keep.

use std::time::Duration;

use crate::error::{Error, Reason, error};
use crate::protocol::record;
use crate::state::answer::Answer;
use crate::state::call::{Time, Wait};

/// What to do with a request that has come in.
pub enum Admission {
    /// It is new, and must be run.
    Run {
        /// What the slot's previous call, which its client has given up, was waiting for.
        abandoned: Option<Wait>,
        /// Its cancel came first, so it must fail without running.
        is_cancelled: bool,
    },
    /// It is a resend of a call that still waits, under its first deadline.
    KeepWaiting,
    /// It must not run, and gets this answer.
    Reply(Answer),
}

/// How far the slot's latest request has come.
#[derive(Default)]
pub enum Progress {
    /// Nothing is kept. If the request only read, a resend may run again.
    #[default]
    Unkept,
    Waiting {
        wait: Wait,
        since: Time,
        saved: Option<Box<SavedWait>>,
    },
    Kept(Answer),
    /// The outcome has been dropped, and the request must not run again.
    Released,
}

/// A waiting call as a state directory keeps it.
#[derive(Clone, Default)]
pub struct SavedWait {
    /// Its place among the calls that wait.
    pub order: u64,
    /// As on the wire.
    pub request: Vec<u8>,
    pub payload: Vec<u8>,
    /// When its round opened, and with what timeout. The arrival that set those may be gone.
    pub round: Option<(Time, Duration)>,
}
record!(SavedWait: order, request, payload; optional: round);

#[derive(Default)]
pub struct Slot {
    /// Of the latest request.
    pub sequence: u64,
    pub progress: Progress,
    /// The highest sequence number whose cancel has overtaken its request.
    cancelled: u64,
}

/// The answer to a call that its own client took back.
pub fn withdrawn() -> Error {
    error!(Cancelled, "the call was cancelled").with_reason(Reason::Withdrawn)
}

impl Slot {
    pub fn restored(sequence: u64, progress: Progress) -> Slot {
        Slot {
            sequence,
            progress,
            cancelled: 0,
        }
    }

    pub fn admit(&mut self, sequence: u64, only_reads: bool) -> Admission {
        let is_resend = sequence == self.sequence;
        match &self.progress {
            Progress::Waiting { .. } if is_resend => return Admission::KeepWaiting,
            Progress::Kept(answer) if is_resend => return Admission::Reply(answer.clone()),
            Progress::Unkept if is_resend && only_reads => {}
            // It may have been applied already, so to run it could apply it twice.
            _ if sequence <= self.sequence => {
                let lost = error!(Unknown, "the outcome of call {sequence} is no longer kept");
                return Admission::Reply(lost.into());
            }
            _ => {}
        }
        let abandoned = self.waiting().map(|(wait, _)| wait);
        self.sequence = sequence;
        self.progress = Progress::Unkept;
        Admission::Run {
            abandoned,
            is_cancelled: self.cancelled == sequence,
        }
    }

    pub fn wait(&mut self, wait: Wait, since: Time, saved: Option<SavedWait>) {
        debug_assert!(matches!(self.progress, Progress::Unkept));
        let saved = saved.map(Box::new);
        self.progress = Progress::Waiting { wait, since, saved };
    }

    /// What the call waits for, and since when.
    pub fn waiting(&self) -> Option<(Wait, Time)> {
        match self.progress {
            Progress::Waiting { wait, since, .. } => Some((wait, since)),
            _ => None,
        }
    }

    /// Keeps the outcome for a resend.
    pub fn keep(&mut self, answer: Answer) {
        debug_assert!(
            matches!(self.progress, Progress::Unkept | Progress::Waiting { .. }),
            "a call got two outcomes"
        );
        self.progress = Progress::Kept(answer);
    }

    /// Takes a cancel, and returns the wait that it ends, if any.
    ///
    /// An outcome that is decided stays, since others may have seen its effects. So does a
    /// shutdown, which other tasks may already have counted.
    pub fn cancel(&mut self, sequence: u64) -> Option<Wait> {
        if sequence > self.sequence {
            self.cancelled = self.cancelled.max(sequence);
        }
        let (wait, _) = self.waiting()?;
        (sequence == self.sequence && wait != Wait::Shutdown).then_some(wait)
    }

    /// The client has the outcome, and will not ask for it again.
    pub fn acknowledge(&mut self, sequence: u64) {
        if sequence == self.sequence && matches!(self.progress, Progress::Kept(_)) {
            self.progress = Progress::Released;
        }
    }

    /// The client is gone and will acknowledge nothing, so a large outcome must not stay.
    pub fn drop_bulky_outcome(&mut self) {
        if matches!(&self.progress, Progress::Kept(answer) if answer.is_bulky()) {
            self.progress = Progress::Released;
        }
    }
}
