//! Passing on what the hangs' part has decided, and asking the hosts for its looks.

use super::State;
use super::answer::Answer;
use super::call::{ClientId, Outcome, Step};
use super::hangs::{Decision, Present, Verdict};
use super::hosts::Hosts;
use super::io::Event;
use crate::budget::Payload;
use crate::error::error;
use crate::protocol::progress::Sighting;
use crate::status::{Condition, HistoryKind, OpenWait, Status};

impl State {
    pub(super) fn review_hangs(&mut self) {
        match self.hangs.review(
            self.now,
            &self.membership,
            &self.sessions,
            self.hosts.is_some(),
        ) {
            Some(Decision::Look) => self.begin_look(),
            Some(Decision::Report { rank, words }) => {
                self.record(HistoryKind::Hang, self.subject(rank), words.clone());
                self.output.events.push(Event::Hang(words));
            }
            Some(Decision::Fail(verdict)) => self.fail_late_task(verdict),
            None => {}
        }
    }

    /// Call it before the membership hears of a task's failure, so that one that it waited for gets the blame.
    pub(super) fn blame_late_task(&mut self, rank: u32, failure: &str) {
        if let Some(verdict) = self.hangs.explain(&self.membership, rank, failure) {
            self.fail_late_task(verdict);
        }
    }

    fn fail_late_task(&mut self, verdict: Verdict) {
        let Verdict {
            rank,
            cause,
            is_its_fault,
            since,
        } = verdict;
        self.hung_since = Some(since);
        self.ask_hosts(|hosts, _| hosts.take_hang(&cause, is_its_fault));
        self.decide(|membership, context| membership.fail(context, cause, Some(rank)));
        self.route();
    }

    fn begin_look(&mut self) {
        let hosts = self
            .hosts
            .as_ref()
            .map(Hosts::with_tasks)
            .unwrap_or_default();
        hosts.iter().for_each(|host| self.probe(*host));
        self.hangs.begin_look(self.now, &hosts);
    }

    /// Answers with the latest look so far, or with a new one.
    pub(super) fn stacks(&mut self, is_new: bool) -> Outcome {
        if self.hosts.is_none() {
            return Err(error!(
                FailedPrecondition,
                "only tasks that `coordinator run` has started can be looked at"
            ));
        }
        if is_new {
            self.begin_look();
        }
        let Some(stacks) = self.hangs.stacks(self.now, &self.config.layout) else {
            return Err(error!(Aborted, "the job has started new tasks meanwhile"));
        };
        let json = Payload::new(stacks.to_json().into_bytes(), &self.budget);
        Ok(Step::Done(Answer::value(json.keep_anyway())))
    }

    pub(super) fn take_sightings(
        &mut self,
        host: ClientId,
        look: u64,
        mut tasks: Vec<Sighting>,
    ) -> Outcome {
        self.serve_host(|hosts, _| {
            tasks.retain(|task| hosts.own_rank(host, task.rank).is_ok());
            Ok(())
        })?;
        self.hangs.take_sightings(host, look, tasks);
        Ok(Step::Done(Answer::done()))
    }

    /// A hang is the first of the open waits.
    pub(super) fn describe_hang(&self, awake: super::Time, status: &mut Status) {
        self.hangs
            .waiters()
            .for_each(|(rank, waited)| show_as_waiting(status, rank, waited));
        let hang = self.hangs.present(&self.membership);
        if hang.is_some() || status.failure.is_some() {
            status.stacks = self.hangs.stacks(awake, &self.config.layout);
        }
        let Some(Present {
            culprits,
            held_up,
            words,
            waited,
        }) = hang
        else {
            return;
        };
        held_up
            .into_iter()
            .for_each(|rank| show_as_waiting(status, rank, waited));
        for rank in &culprits {
            let activity = &mut status.tasks[*rank as usize].activity;
            "holding the others up".clone_into(&mut activity.text);
            activity.condition = activity.condition.min(Condition::Running);
        }
        status.is_steady = false;
        status.waits.insert(
            0,
            OpenWait::for_hang(words, self.config.layout.names(culprits), waited),
        );
    }
}

fn show_as_waiting(status: &mut Status, rank: u32, waited: std::time::Duration) {
    let activity = &mut status.tasks[rank as usize].activity;
    if activity.condition == Condition::Running {
        "waiting in a collective".clone_into(&mut activity.text);
        (activity.condition, activity.age) = (Condition::Waiting, Some(waited));
    }
}
