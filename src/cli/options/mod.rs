//! The groups of flags that several commands share.

pub mod gpus;
pub mod history;
pub mod job;
pub mod settings;
pub mod tls;
