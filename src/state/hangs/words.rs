//! A hang in words.

use std::time::Duration;

use super::chain::{Fault, Stall};
use super::looks::Look;
use crate::state::membership::Membership;
use crate::text::{Printable, counted, show_duration};

/// `look` is one that was taken during the stall.
pub fn of_stall(
    stall: &Stall,
    waited: Duration,
    look: Option<&Look>,
    membership: &Membership,
) -> String {
    let Stall { size, number, .. } = stall;
    let (first, operation) = (stall.culprits[0], Printable(&stall.operation));
    let (mut words, waited) = (membership.holder_name(first), show_duration(waited));
    words += &match &stall.fault {
        Fault::Mismatch { operation: own, .. } => {
            format!(
                " has entered {} in the place of {operation} {number}",
                Printable(own)
            )
        }
        _ => format!(" has not entered {operation} {number}"),
    };
    words += &format!(" of the group of {size}");
    if let more @ 1.. = stall.culprits.len() - 1 {
        words += &format!(", like {} more", counted(more, "task"));
    }
    words += &match stall.waiters {
        1 => format!("; one other has waited for {waited}"),
        waiters => format!("; {waiters} others have waited for {waited}"),
    };
    if stall.behind > 0 {
        words += &format!(", and {} more behind that", stall.behind);
    }
    if stall.fault == Fault::Cycle {
        words += ", while it waits for them in another group";
    }
    words + &doing(first, look)
}

/// For a job in which nobody is behind, and all are idle.
pub fn of_quiet(
    odd_one: u32,
    waited: Duration,
    look: Option<&Look>,
    membership: &Membership,
) -> String {
    let (waited, name) = (show_duration(waited), membership.holder_name(odd_one));
    format!(
        "all tasks are idle, and none has entered an operation for {waited}; the first to look at is {name}"
    ) + &doing(odd_one, look)
}

fn doing(rank: u32, look: Option<&Look>) -> String {
    match look.and_then(|look| look.seen.get(&rank)) {
        Some(seen) if seen.place.is_empty() => format!(". It is {}", seen.work.words()),
        Some(seen) => format!(
            ". It is {}, in {}",
            seen.work.words(),
            Printable(&seen.place)
        ),
        None => String::new(),
    }
}
