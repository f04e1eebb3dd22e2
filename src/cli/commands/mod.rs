//! One file for each command, or for a few that belong together: its flags, and what it prints.

pub mod barrier;
pub mod completions;
pub mod helpers;
pub mod history;
pub mod keys;
pub mod lock;
pub mod operate;
pub mod queues;
pub mod relay;
pub mod run;
pub mod serve;
pub mod token;
pub mod torchrun;
