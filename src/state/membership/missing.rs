//! Which tasks a cluster that is forming still lacks.

use super::{Context, Membership, NeverCame, Phase};
use crate::cluster::task::TaskList;
use crate::state::call::{ClientId, Time};
use crate::state::sessions::Sessions;

impl Membership {
    /// The tasks that the next generation lacks. A candidate whose connection has ended counts as
    /// absent: it has probably died, and would fail the generation at once.
    pub fn absent_ranks(&self, sessions: &Sessions) -> Vec<u32> {
        self.tasks.ranks(|entry| match &entry.candidate {
            Some(candidate) => !sessions.is_connected(candidate.process.client),
            None => true,
        })
    }

    /// Whether any process waits to join.
    pub fn has_candidates(&self) -> bool {
        self.tasks.counts().candidates > 0
    }

    /// Since when candidates have waited for the next generation, if any do.
    pub fn forming_since(&self) -> Option<Time> {
        if self.phase == Phase::Running {
            return None;
        }
        let candidates = self
            .tasks
            .iter()
            .filter_map(|entry| entry.candidate.as_ref());
        candidates.map(|candidate| candidate.since).min()
    }

    /// Until when a task whose join has timed out still counts as having come.
    fn counts_as_come_until(&self, rank: u32) -> Time {
        match self.tasks[rank].gave_up {
            Some(at) => at.saturating_add(self.config.heartbeat_timeout),
            None => Time::ZERO,
        }
    }

    /// The absent tasks. Those that have just timed out did come, and would hide the culprit.
    /// If there are no others, it is those that gave up first.
    ///
    /// So one timeout does not change what the next is told. The list is kept until something else
    /// changes it, and thousands of joins that time out together look through the tasks only once.
    pub fn never_came(&mut self, context: Context<'_>) -> TaskList {
        if let Some(known) = &self.never_came
            && context.now < known.until
        {
            return known.tasks.clone();
        }
        let mut never_came = Vec::new();
        let mut gave_up_first = Vec::new();
        let latest = context.now.saturating_add(self.config.heartbeat_timeout);
        let mut until = latest;
        for rank in self.absent_ranks(context.sessions) {
            let end = self.counts_as_come_until(rank);
            if end <= context.now {
                never_came.push(rank);
            } else if end < until {
                until = end;
                gave_up_first = vec![rank];
            } else if end == until {
                gave_up_first.push(rank);
            }
        }
        if never_came.is_empty() {
            never_came = gave_up_first;
            if until == latest {
                // They gave up at this very moment, so the next timeout adds to them.
                until = context.now;
            }
        }
        let tasks = self.config.layout.names(never_came);
        self.never_came = Some(NeverCame {
            tasks: tasks.clone(),
            until,
        });
        tasks
    }

    /// A client has lost or regained its control connection.
    pub fn connection_changed(&mut self, sessions: &Sessions, client: ClientId) {
        if let Some(rank) = sessions.get(client).and_then(|session| session.rank())
            && self.tasks[rank].candidate.is_some()
        {
            self.never_came = None;
        }
    }
}
