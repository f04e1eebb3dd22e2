//! What a state directory keeps of the hosts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::jobs::Jobs;
use super::placement::Slot;
use super::stage::Stage;
use super::table::{Host, Record};
use crate::error::Error;
use crate::protocol::hosts::Failure;
use crate::protocol::record;
use crate::state::call::{ClientId, Time};

/// What does not grow with the number of hosts.
pub struct SavedJob {
    pub stage: Stage,
    pub generation: u64,
    pub roll_call: u64,
    pub restarts: u64,
    pub restarted_after: Option<Error>,
    pub failure: Option<Failure>,
    pub arrivals: u64,
    pub latest_arrival: Option<Time>,
    pub fenced_until: Time,
    pub jobs: Jobs,
    pub is_checkpointed: bool,
    pub command: Option<u64>,
    pub may_resume: bool,
}
record!(SavedJob: stage, generation, roll_call, restarts, restarted_after, failure, arrivals, latest_arrival,
    fenced_until, jobs, is_checkpointed, command, may_resume);

pub struct Saved {
    pub job: SavedJob,
    pub hosts: BTreeMap<ClientId, Host>,
    pub names: BTreeMap<Arc<str>, Record>,
    pub slots: Vec<Slot>,
}

/// Which of the records without a key must be written with the next commit.
#[derive(Default)]
pub struct Unsaved {
    pub job: bool,
    pub slots: bool,
    /// The one record of format 1 is to be deleted.
    pub migration: bool,
}
