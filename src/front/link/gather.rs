//! Equal requests that have come in one read go to the backend together.
//!
//! So the further an upper end falls behind its links, the less each request costs it.

use std::cell::RefCell;
use std::sync::Arc;

use super::Link;
use crate::front::backend::Backend;
use crate::front::intake::Received;
use crate::protocol::link::{Caller, MOST_CLIENTS};

pub struct Gatherer<'a, B> {
    backend: &'a B,
    link: &'a Arc<Link>,
    held: RefCell<Option<(Vec<Caller>, Received)>>,
}

impl<'a, B: Backend> Gatherer<'a, B> {
    pub fn new(backend: &'a B, link: &'a Arc<Link>) -> Self {
        Gatherer {
            backend,
            link,
            held: RefCell::default(),
        }
    }

    pub fn add(&self, mut callers: Vec<Caller>, received: Received) {
        if let Some((others, held)) = &mut *self.held.borrow_mut()
            && held.is_bare()
            && received.is_bare()
            && held.request == received.request
            && others.len() + callers.len() <= MOST_CLIENTS
        {
            return others.append(&mut callers);
        }
        self.pass_on();
        self.held.replace(Some((callers, received)));
    }

    /// Call it before any other message is taken, and before each read.
    pub fn pass_on(&self) {
        let Some((callers, received)) = self.held.take() else {
            return;
        };
        match received.request {
            Ok((_, request)) => {
                (self.backend).relayed_requests(self.link, callers, request, received.payload);
            }
            Err(undecodable) => self.link.post_reply(callers, &undecodable.into()),
        }
    }
}
