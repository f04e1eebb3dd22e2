//! What each operation makes of a round's payloads.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::budget::{Blob, Budget, Payload};
use crate::cluster::layout::Layout;
use crate::cluster::ranks::RankSet;
use crate::cluster::topology::Device;
use crate::error::{Result, error};
use crate::protocol::{Element, Operation, Reduction, Reply, Scope, decode, split_payload};
use crate::state::answer::Answer;
use crate::state::call::CallId;

/// Up to this size, a gather is joined into one buffer, which is quicker to send than many small ones.
const JOINED_BYTES: usize = 4 << 20;

/// What keeping a payload costs beyond its bytes.
const PAYLOAD_OVERHEAD: usize = 64;

/// One task's part in a round.
pub struct Contribution {
    pub call: CallId,
    pub operation: Operation,
    pub payload: Option<Blob>,
}

impl Contribution {
    /// Checks what can be judged from one task's request alone.
    pub fn new(
        scope: Scope,
        members: &RankSet,
        rank: u32,
        call: CallId,
        operation: Operation,
        payload: Payload,
    ) -> Result<Contribution> {
        let size = members.len();
        if let Some(root) = root_of(&operation)
            && root >= size
        {
            return Err(error!(
                InvalidArgument,
                "the root {root} is outside the group of {size}"
            ));
        }
        match (scope, &operation) {
            (Scope::OneShot, Operation::Barrier) => {}
            // A list that cannot be decoded would otherwise fail every other task, and not this one.
            (Scope::Devices, Operation::AllGather) => {
                decode::<Vec<Device>>(&payload.bytes)?;
            }
            (Scope::OneShot | Scope::Devices, _) => {
                return Err(error!(InvalidArgument, "this scope has no such operation"));
            }
            (_, Operation::Scatter { root, lengths }) if members.position(rank) == Some(*root) => {
                if lengths.len() != size {
                    let given = lengths.len();
                    return Err(error!(
                        InvalidArgument,
                        "the root gave {given} values for a group of {size}"
                    ));
                }
                split_payload(&payload.bytes, lengths.iter().copied())?;
            }
            (_, Operation::AllReduce { .. }) if !payload.bytes.len().is_multiple_of(8) => {
                return Err(error!(
                    InvalidArgument,
                    "the payload is not a whole number of 8-byte elements"
                ));
            }
            _ => {}
        }
        let payload = if payload.bytes.is_empty() {
            None
        } else {
            Some(payload.keep(PAYLOAD_OVERHEAD, 0)?)
        };
        Ok(Contribution {
            call,
            operation,
            payload,
        })
    }

    /// An arrival that brings nothing.
    pub fn empty(call: CallId) -> Contribution {
        Contribution {
            call,
            operation: Operation::Barrier,
            payload: None,
        }
    }

    fn bytes(&self) -> &[u8] {
        self.payload.as_deref().unwrap_or_default()
    }

    fn signature(&self) -> Signature {
        let reduces = match self.operation {
            Operation::AllReduce { element, reduction } => {
                Some((reduction, self.bytes().len() / 8, element))
            }
            _ => None,
        };
        Signature {
            kind: kind(&self.operation),
            root: root_of(&self.operation),
            reduces,
        }
    }
}

/// What all the members of a round must agree on.
#[derive(PartialEq)]
struct Signature {
    kind: &'static str,
    root: Option<usize>,
    /// How an all-reduce combines how many elements of which type.
    reduces: Option<(Reduction, usize, Element)>,
}

impl fmt::Display for Signature {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.kind)?;
        if let Some(root) = self.root {
            write!(f, " with root {root}")?;
        }
        if let Some((reduction, count, element)) = self.reduces {
            write!(f, " ({reduction:?} of {count} x {element:?})")?;
        }
        Ok(())
    }
}

/// One answer for most members, and their own for some.
pub struct Answers {
    common: Answer,
    own: BTreeMap<usize, Answer>,
}

impl Answers {
    pub fn for_place(&self, place: usize) -> Answer {
        self.own.get(&place).unwrap_or(&self.common).clone()
    }
}

impl From<Answer> for Answers {
    fn from(common: Answer) -> Answers {
        Answers {
            common,
            own: BTreeMap::new(),
        }
    }
}

pub fn kind(operation: &Operation) -> &'static str {
    match operation {
        Operation::Barrier => "barrier",
        Operation::Broadcast { .. } => "broadcast",
        Operation::Gather { .. } => "gather",
        Operation::Scatter { .. } => "scatter",
        Operation::AllGather => "all_gather",
        Operation::AllReduce { .. } => "all_reduce",
        Operation::Spoil { .. } => "round",
        Operation::CountNewcomers => "has_newcomers",
    }
}

fn root_of(operation: &Operation) -> Option<usize> {
    match operation {
        Operation::Broadcast { root }
        | Operation::Gather { root }
        | Operation::Scatter { root, .. } => Some(*root),
        _ => None,
    }
}

/// Says who said what, if two tasks do not ask for the same thing.
pub fn check_agreement(
    layout: &Layout,
    (rank, one): (u32, &Contribution),
    (other_rank, other): (u32, &Contribution),
) -> Result<()> {
    if one.signature() == other.signature() {
        return Ok(());
    }
    Err(error!(
        InvalidArgument,
        "{} called {}, but {} called {}",
        layout.task(rank),
        one.signature(),
        layout.task(other_rank),
        other.signature()
    ))
}

/// The answers of a complete round whose members agree. The arrivals are in rank order, so the
/// result does not depend on who came first.
pub fn combine(
    arrivals: &BTreeMap<u32, Contribution>,
    budget: &Arc<Budget>,
    count_newcomers: impl FnOnce() -> usize,
) -> Result<Answers> {
    let Some(first) = arrivals.values().next() else {
        return Ok(Answer::done().into());
    };
    let at = |root: usize| arrivals.values().nth(root).unwrap_or(first);
    Ok(match first.operation {
        Operation::Barrier | Operation::Spoil { .. } => Answer::done().into(),
        Operation::Broadcast { root } => {
            let value = at(root).payload.iter().cloned().collect();
            Answer::new(Reply::Done, value).into()
        }
        Operation::CountNewcomers => Answer::number(count_newcomers()).into(),
        Operation::AllGather => gather(arrivals, budget)?.into(),
        Operation::Gather { root } => Answers {
            common: Answer::done(),
            own: BTreeMap::from([(root, gather(arrivals, budget)?)]),
        },
        Operation::Scatter { root, .. } => scatter(at(root), budget)?,
        Operation::AllReduce { element, reduction } => {
            let mut total = copy(first.bytes(), budget)?;
            for contribution in arrivals.values().skip(1) {
                let (sums, _) = total.bytes.as_chunks_mut();
                let (terms, _) = contribution.bytes().as_chunks();
                for (sum, term) in sums.iter_mut().zip(terms) {
                    *sum = reduce(element, reduction, *sum, *term)?;
                }
            }
            Answer::value(total.keep_anyway()).into()
        }
    })
}

/// For bytes that are too few to need room of their own.
fn share(bytes: Vec<u8>, budget: &Arc<Budget>) -> Blob {
    Payload::new(bytes, budget).keep_anyway()
}

/// A copy that may be as large as a value. It is held beside the contributions, so it needs room.
fn copy(bytes: &[u8], budget: &Arc<Budget>) -> Result<Payload> {
    let charge = budget.overdraw(bytes.len())?;
    Ok(Payload {
        charge,
        ..Payload::copy(bytes, budget)?
    })
}

fn gather(arrivals: &BTreeMap<u32, Contribution>, budget: &Arc<Budget>) -> Result<Answer> {
    let parts: Vec<&[u8]> = arrivals.values().map(Contribution::bytes).collect();
    let total: usize = parts.iter().map(|part| part.len()).sum();
    if total <= JOINED_BYTES {
        let lengths = parts.iter().map(|part| part.len() as u32).collect();
        let joined = share(parts.concat(), budget);
        return Ok(Answer::new(Reply::Parts { lengths }, vec![joined]));
    }
    let empty = share(Vec::new(), budget);
    let blobs = arrivals
        .values()
        .map(|part| part.payload.as_ref().unwrap_or(&empty));
    Answer::parts(blobs.cloned().collect())
}

fn scatter(root: &Contribution, budget: &Arc<Budget>) -> Result<Answers> {
    let mut answers = Answers::from(Answer::done());
    if let Operation::Scatter { lengths, .. } = &root.operation {
        let parts = split_payload(root.bytes(), lengths.iter().copied())?;
        for (place, part) in parts.into_iter().enumerate() {
            answers
                .own
                .insert(place, Answer::value(copy(part, budget)?.keep_anyway()));
        }
    }
    Ok(answers)
}

fn reduce(
    element: Element,
    reduction: Reduction,
    left: [u8; 8],
    right: [u8; 8],
) -> Result<[u8; 8]> {
    Ok(match element {
        Element::I64 => reduce_integers(
            reduction,
            i64::from_be_bytes(left),
            i64::from_be_bytes(right),
        )?
        .to_be_bytes(),
        Element::F64 => reduce_floats(
            reduction,
            f64::from_be_bytes(left),
            f64::from_be_bytes(right),
        )
        .to_be_bytes(),
    })
}

fn reduce_integers(reduction: Reduction, left: i64, right: i64) -> Result<i64> {
    match reduction {
        Reduction::Sum => left
            .checked_add(right)
            .ok_or_else(|| error!(OutOfRange, "the sum overflows 64 bits")),
        Reduction::Min => Ok(left.min(right)),
        Reduction::Max => Ok(left.max(right)),
    }
}

fn reduce_floats(reduction: Reduction, left: f64, right: f64) -> f64 {
    match reduction {
        Reduction::Sum => left + right,
        // A NaN marks a step that diverged, and must not be hidden.
        Reduction::Min if right < left || right.is_nan() => right,
        Reduction::Max if right > left || right.is_nan() => right,
        Reduction::Min | Reduction::Max => left,
    }
}
