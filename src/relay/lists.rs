//! The lists of keys that the upper end of a link keeps, so that the relay sends each only once.

use std::time::Duration;

use crate::limits::BULKY_BYTES;
use crate::protocol::link::LIST_PLACES;
use crate::protocol::{KeyList, Request};
use crate::state::Time;

/// So long after their first use, both ends free what they have kept.
const KEPT_FOR: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct SentLists {
    /// An upper end from before lists were kept never says so.
    is_offered: bool,
    places: [KeyList; LIST_PLACES],
    next: usize,
    /// `None` while neither end holds anything.
    first_use: Option<Time>,
}

impl SentLists {
    /// The upper end has said that it keeps lists, and that the relay must not count on any so far.
    pub fn restart(&mut self) {
        self.is_offered = true;
        self.places = Default::default();
    }

    /// Gives the list of a read its place. If it is there already, the read's own list is emptied.
    pub fn place(&mut self, now: Time, request: &mut Request) -> Option<u8> {
        let is_bulk = request.is_bulk();
        let keys = request.keys_mut()?;
        // A short list keeps to the main lane, where no large value can be ahead of it.
        if !self.is_offered || !(is_bulk || keys.bytes() > BULKY_BYTES) || !keys.may_be_kept() {
            return None;
        }
        self.note_use(now);
        if let Some(place) = self.places.iter().position(|kept| kept == keys) {
            *keys = KeyList::default();
            return Some(place as u8);
        }
        let place = self.next;
        self.next = (place + 1) % LIST_PLACES;
        self.places[place] = keys.clone();
        Some(place as u8)
    }

    pub fn note_use(&mut self, now: Time) {
        self.first_use.get_or_insert(now);
    }

    /// Forgets the lists if their time is up. Returns whether it did, and the upper end must be told.
    pub fn expire(&mut self, now: Time) -> bool {
        let has_expired = self.first_use.take_if(|it| now - *it >= KEPT_FOR).is_some();
        if has_expired {
            self.places = Default::default();
        }
        has_expired
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The place, and whether the list has to be sent.
    fn send(lists: &mut SentLists, now: Time, name: usize) -> Option<(u8, bool)> {
        let keys = (0..100).map(|key| format!("{name}/{key}")).collect();
        let mut read = Request::Contains {
            keys,
            timeout: None,
        };
        Some((lists.place(now, &mut read)?, !read.keys()?.is_empty()))
    }

    #[test]
    fn a_list_is_named_only_while_the_upper_end_has_it() {
        let (mut lists, now) = (SentLists::default(), Time::ZERO);
        assert_eq!(send(&mut lists, now, 0), None);
        lists.restart();
        assert_eq!(send(&mut lists, now, 0), Some((0, true)));
        assert_eq!(send(&mut lists, now, 0), Some((0, false)));
        (1..=LIST_PLACES).for_each(|name| _ = send(&mut lists, now, name));
        assert_eq!(send(&mut lists, now, 0), Some((1, true)));

        assert!(!lists.expire(KEPT_FOR / 2));
        assert!(lists.expire(KEPT_FOR) && !lists.expire(KEPT_FOR * 3));
        assert_eq!(send(&mut lists, KEPT_FOR * 3, 0), Some((2, true)));
    }
}
