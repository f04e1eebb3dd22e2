//! A hang in words.

use std::collections::BTreeMap;
use std::time::Duration;

use super::chain::{Fault, Stall, Track};
use super::looks::Look;
use crate::state::membership::Membership;
use crate::text::{Printable, counted, show_duration};

/// What is known of the tasks during one hang.
pub struct Scene<'a> {
    pub membership: &'a Membership,
    pub tracks: &'a BTreeMap<u32, Track>,
    pub look: Option<&'a Look>,
}

impl Scene<'_> {
    pub fn of_stall(&self, stall: &Stall, waited: Duration) -> String {
        let Stall { size, number, .. } = stall;
        let (first, operation) = (stall.culprits[0], Printable(&stall.operation));
        let (mut words, waited) = (self.membership.holder_name(first), show_duration(waited));
        words += &match &stall.fault {
            Fault::Unfinished => {
                let members = self
                    .membership
                    .layout()
                    .names(stall.culprits.iter().copied());
                return format!(
                    "{members} have all entered {operation} {number} of their group, and none has finished it in {waited}; \
                     look at their network and devices"
                );
            }
            Fault::Mismatch { operation: own, .. } => {
                format!(
                    " has entered {} in the place of {operation} {number}",
                    Printable(own)
                )
            }
            Fault::Unjoined => " has not joined the others".to_owned(),
            Fault::Late | Fault::Cycle => format!(" has not entered {operation} {number}"),
        };
        words += &format!(" of the group of {size}");
        if let more @ 1.. = stall.culprits.len() - 1 {
            words += &format!(", like {}", counted(more, "more task"));
        }
        words += &match stall.waiters {
            1 => format!("; one other has waited for {waited}"),
            waiters => format!("; {waiters} others have waited for {waited}"),
        };
        if let behind @ 1.. = stall.held_up.len().saturating_sub(stall.waiters) {
            words += &format!(", and {behind} more behind that");
        }
        if stall.fault == Fault::Cycle {
            words += ", while it waits for them in another group";
        }
        words + &self.doing(first)
    }

    /// For a job in which nobody is behind, and all are idle.
    pub fn of_quiet(&self, odd_one: u32, waited: Duration) -> String {
        let (waited, name) = (show_duration(waited), self.membership.holder_name(odd_one));
        format!(
            "all tasks are idle, and none has entered an operation for {waited}; the first to look at is {name}"
        ) + &self.doing(odd_one)
    }

    fn doing(&self, rank: u32) -> String {
        let mut words = String::new();
        if let Some(seen) = self.look.and_then(|look| look.seen.get(&rank)) {
            words += &format!(". It is {}", seen.work.words());
            if !seen.place.is_empty() {
                words += &format!(", in {}", Printable(&seen.place));
            }
        }
        if let Some(section) = self.tracks.get(&rank).and_then(|it| it.section.as_ref()) {
            // The Python package opens such a section while an exception is in hand.
            words += &match section.starts_with("handling ") {
                true => format!(". It is still {}", Printable(section)),
                false => format!(". Its section is \"{}\"", Printable(section)),
            };
        }
        words
    }
}
