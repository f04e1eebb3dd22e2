//! What lies below the public calls: connections, heartbeats and retries.
//!
//! A [`SessionManager`] opens a [`Session`] and starts its heartbeat thread. Each [`Call`] borrows
//! one of the session's slots. Every wait goes through [`interrupt`].

mod call;
mod dial;
mod heartbeat;
mod manager;
mod notifier;
mod positions;
mod samples;
mod search;
mod sections;
mod slots;
mod state;
mod transfer;

pub use call::{Call, Response, unexpected};
pub use dial::{Backoff, Connection, DialError, Patience, Resolver, Target, dial};
pub use manager::SessionManager;
pub use notifier::{Callback, FailureNotifier};
pub use search::{resolve, take_first_to_answer};
pub use state::Session;
