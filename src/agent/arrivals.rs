//! Arrivals at barriers, which stay in step although one is given up while the coordinator is out of reach.
//!
//! Such an arrival may count before its cancel is heard. Its caller was told `Cancelled` and comes again, so that
//! next call gets its outcome, and does not arrive a second time.

use std::sync::{Arc, Condvar};
use std::time::Duration;

use super::join::Membership;
use super::session::Call;
use crate::error::{Code, Error, Reason, Result};
use crate::protocol::Request;
use crate::transport::interrupt;
use crate::transport::lock::Mutex;

/// For each barrier, the arrival that was given up and may have counted.
#[derive(Default)]
pub struct GivenUp {
    arrivals: Mutex<Vec<Unsettled>>,
    settled: Condvar,
}

struct Unsettled {
    /// The request, without its timeout.
    barrier: Request,
    outcome: Option<Result<()>>,
}

impl GivenUp {
    /// Waits until it is known what became of an earlier arrival, and takes its outcome if it counted.
    fn take(&self, barrier: &Request) -> Result<Option<Result<()>>> {
        let is_unknown = |arrivals: &mut Vec<Unsettled>| {
            (arrivals.iter()).any(|it| it.barrier == *barrier && it.outcome.is_none())
        };
        let mut arrivals =
            interrupt::wait_while(&self.arrivals, &self.settled, Duration::MAX, is_unknown)?;
        let place = arrivals.iter().position(|it| it.barrier == *barrier);
        Ok(place.and_then(|place| arrivals.remove(place).outcome))
    }

    /// With no outcome, the arrival is forgotten.
    fn settle(&self, barrier: &Request, outcome: Option<Result<()>>) {
        let mut arrivals = self.arrivals.lock();
        let is_it = |it: &Unsettled| it.barrier == *barrier && it.outcome.is_none();
        if let Some(place) = arrivals.iter().position(is_it) {
            match outcome {
                Some(_) => arrivals[place].outcome = outcome,
                None => drop(arrivals.remove(place)),
            }
        }
        self.settled.notify_all();
    }
}

/// Settles its arrival when dropped, so that no call waits for a thread that could not be started.
struct Settlement {
    membership: Arc<Membership>,
    barrier: Request,
    outcome: Option<Result<()>>,
}

impl Settlement {
    fn finish(mut self, outcome: Result<()>) {
        self.outcome = Some(outcome).filter(has_counted);
    }
}

impl Drop for Settlement {
    fn drop(&mut self) {
        let given_up = &self.membership.given_up;
        given_up.settle(&self.barrier, self.outcome.take());
    }
}

fn has_counted(outcome: &Result<()>) -> bool {
    let was_refused = |error: &Error| {
        error.reason() == Reason::Withdrawn
            || matches!(
                error.code(),
                Code::ResourceExhausted | Code::InvalidArgument
            )
    };
    !outcome.as_ref().is_err_and(was_refused)
}

/// What came of one call of a barrier.
pub struct Passage {
    pub outcome: Result<()>,
    /// If not, the next call is for the same round.
    pub has_taken_turn: bool,
}

impl Passage {
    fn new(outcome: Result<()>) -> Passage {
        Passage {
            has_taken_turn: has_counted(&outcome),
            outcome,
        }
    }

    fn given_up(outcome: Result<()>) -> Passage {
        Passage {
            outcome,
            has_taken_turn: false,
        }
    }
}

/// Waits at the barrier that `request` names.
pub fn arrive(membership: &Arc<Membership>, mut call: Call, request: Request) -> Passage {
    let mut barrier = request.clone();
    if let Request::Round { timeout, .. } = &mut barrier {
        *timeout = Duration::ZERO;
    }
    match membership.given_up.take(&barrier) {
        Ok(None) => {}
        Ok(Some(outcome)) => return Passage::new(outcome),
        Err(interrupted) => return Passage::given_up(Err(interrupted)),
    }
    let outcome = call.wait(request, &[]).map(drop);
    if !call.is_unsettled() {
        return Passage::new(outcome);
    }
    membership.given_up.arrivals.lock().push(Unsettled {
        barrier: barrier.clone(),
        outcome: None,
    });
    let settlement = Settlement {
        membership: membership.clone(),
        barrier,
        outcome: None,
    };
    call.settle(|outcome, _| settlement.finish(outcome.map(drop)));
    Passage::given_up(outcome)
}
