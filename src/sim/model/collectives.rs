//! What each operation makes of a round's payloads.

use super::rounds::{Arrival, Series};
use crate::cluster::topology::Device;
use crate::error::Code::OutOfRange;
use crate::protocol::Operation::*;
use crate::protocol::{Element, Reduction, decode};
use crate::sim::outcome::{Outcome, Value};

/// Divides a payload by lengths, if they add up to it.
pub fn split<'a>(mut payload: &'a [u8], lengths: &[u32]) -> Option<Vec<&'a [u8]>> {
    let mut parts = Vec::new();
    for length in lengths {
        let (part, rest) = payload.split_at_checked(*length as usize)?;
        parts.push(part);
        payload = rest;
    }
    payload.is_empty().then_some(parts)
}

pub fn is_well_formed(arrival: &Arrival, payload: &[u8]) -> bool {
    let members = &arrival.members;
    match (&arrival.series, &arrival.operation) {
        (Series::OneShot(_), operation) => *operation == Barrier,
        (Series::Devices, operation) => {
            *operation == AllGather && decode::<Vec<Device>>(payload).is_ok()
        }
        (_, Scatter { root, lengths }) if members.get(*root) == Some(&arrival.rank) => {
            lengths.len() == members.len() && split(payload, lengths).is_some()
        }
        (_, Broadcast { root } | Gather { root } | Scatter { root, .. }) => *root < members.len(),
        (_, AllReduce { .. }) => payload.len().is_multiple_of(8),
        _ => true,
    }
}

pub fn agree(one: &Arrival, other: &Arrival) -> bool {
    match (&one.operation, &other.operation) {
        (Scatter { root, .. }, Scatter { root: theirs, .. }) => root == theirs,
        (AllReduce { .. }, _) if one.payload.len() != other.payload.len() => false,
        (ours, theirs) => ours == theirs,
    }
}

/// Each member's outcome, given all the arrivals by rank.
pub fn results(arrivals: &[Arrival], newcomers: usize) -> Vec<Outcome> {
    let payloads: Vec<Value> = arrivals.iter().map(|one| one.payload.clone()).collect();
    let result = |place: usize| match arrivals[place].operation {
        Broadcast { root } => Outcome::Done(payloads[root].clone()),
        Gather { root } if root == place => Outcome::Parts(payloads.clone()),
        AllGather => Outcome::Parts(payloads.clone()),
        Scatter { root, .. } => {
            let Scatter { lengths, .. } = &arrivals[root].operation else {
                unreachable!("the members agree");
            };
            Outcome::Done(Value::new(split(&payloads[root], lengths).unwrap()[place]))
        }
        AllReduce { element, reduction } => all_reduce(&payloads, element, reduction),
        CountNewcomers => Outcome::Number(newcomers as i64),
        Barrier | Gather { .. } | Spoil { .. } => Outcome::done(),
    };
    (0..arrivals.len()).map(result).collect()
}

fn all_reduce(payloads: &[Value], element: Element, reduction: Reduction) -> Outcome {
    let mut result = Vec::new();
    for start in (0..payloads[0].len()).step_by(8) {
        let column = payloads
            .iter()
            .map(|payload| <[u8; 8]>::try_from(&payload[start..start + 8]).unwrap());
        let reduced = match element {
            Element::I64 => reduce_integers(column.map(i64::from_be_bytes), reduction),
            Element::F64 => reduce_floats(column.map(f64::from_be_bytes).collect(), reduction),
        };
        match reduced {
            Some(bytes) => result.extend(bytes),
            None => return Outcome::Failed(OutOfRange.into()),
        }
    }
    Outcome::Done(Value::new(result))
}

fn reduce_integers(mut column: impl Iterator<Item = i64>, reduction: Reduction) -> Option<[u8; 8]> {
    let reduced = match reduction {
        Reduction::Sum => column.try_fold(0, i64::checked_add),
        Reduction::Min => column.min(),
        Reduction::Max => column.max(),
    };
    reduced.map(i64::to_be_bytes)
}

fn reduce_floats(column: Vec<f64>, reduction: Reduction) -> Option<[u8; 8]> {
    let nan = column.iter().copied().find(|number| number.is_nan());
    let numbers = column.into_iter();
    let reduced = match reduction {
        Reduction::Sum => numbers.reduce(|sum, next| sum + next),
        Reduction::Min => nan.or(numbers.reduce(f64::min)),
        Reduction::Max => nan.or(numbers.reduce(f64::max)),
    };
    reduced.map(f64::to_be_bytes)
}
