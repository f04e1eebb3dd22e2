//! How a client command finds its coordinator.

pub mod client;
mod locate;
pub mod runs;
