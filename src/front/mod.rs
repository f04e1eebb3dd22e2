//! The connection layer, which a coordinator and a relay share: the accept loop, the handshake, and a
//! thread for each connection. It knows what lies behind it only as a [`backend::Backend`].

pub mod accept;
pub mod backend;
pub mod calls;
pub mod capacity;
pub mod connection;
mod control;
pub mod gate;
pub mod handshake;
mod intake;
pub mod link;
pub mod listen;
pub mod registry;
pub mod replies;
mod sentinel;
pub mod throttle;
