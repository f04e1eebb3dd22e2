//! Hosts: which of them run the job's tasks, and when the job restarts, changes its size or ends.
//!
//! A host is a client that starts tasks. The coordinator gives it one order at a time, and it
//! reports what its processes do. The job goes round three stages:
//!
//! | Stage | Ends when | In |
//! |---|---|---|
//! | gathering | enough hosts have answered a roll call | `gather` |
//! | running | no task is left, or the generation fails | `running` |
//! | stopping | every host has ended its tasks, or is lost | `ending` |
//!
//! So a generation starts only when each host of the last has said that it has no tasks, or has
//! had the time to notice that it is cut off. This part lists its [`Decision`]s, and changes no other.

mod checkpoint;
mod describe;
mod ending;
mod gather;
mod jobs;
mod pause;
mod placement;
mod running;
mod saving;
mod stage;
mod table;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use self::jobs::Jobs;
use self::pause::Pauses;
use self::placement::Slot;
use self::stage::{Gathering, Stage};
use self::table::{Fitness, HostTable, Leaving};
use super::answer::Answer;
use super::call::{CallId, Caller, ClientId, Completed, Outcome, Step, Time, Wait};
use super::membership::Membership;
use super::sessions::Sessions;
use crate::budget::{Budget, Payload};
use crate::error::{Error, Result, error};
use crate::protocol::hosts::{Admission, Failure, Offer, Order, Policy, Report};
use crate::protocol::{Wire, encode};
use crate::text::{Printable, clip, counted, quoted};

/// How much is kept of a host's own words.
const WORDS_BYTES: usize = 1 << 10;

/// What the other parts must do.
pub enum Decision {
    /// Make the cluster this size, for this generation.
    Open {
        generation: u64,
        tasks: usize,
        /// Whether every rank is on the host that had it before.
        is_placed_as_before: bool,
    },
    /// Give the tasks a preemption notice.
    Notice,
    /// Fail the generation. `rank` is the task whose own process has ended.
    Fail { cause: Error, rank: Option<u32> },
    /// Ask a host for a heartbeat, which shows that it has outlived the failure.
    Probe(ClientId),
    /// The generation's processes are all gone, so their sessions end.
    Close,
    /// The job is over. `words` say how, and `has_finished` is false after a failure or a preemption.
    End {
        outcome: Result<()>,
        has_finished: bool,
        words: String,
    },
    /// Something for the history and the log.
    Note {
        host: Option<Arc<str>>,
        message: String,
    },
}

/// What this part may read while it decides.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub now: Time,
    pub sessions: &'a Sessions,
    pub membership: &'a Membership,
}

pub struct Hosts {
    policy: Policy,
    heartbeat_timeout: Duration,
    budget: Arc<Budget>,
    table: HostTable,
    stage: Stage,
    jobs: Jobs,
    /// A host has said that this coordinator lives in its process, and so ends with the job.
    is_held: bool,
    /// Where relays on other hosts reach the coordinator's.
    own_ip: Option<IpAddr>,
    pauses: Pauses,
    /// The latest tasks that could do any work have all checkpointed and exited, as they were asked to.
    is_checkpointed: bool,
    /// The latest generation that was opened, and its hosts in rank order.
    generation: u64,
    slots: Vec<Slot>,
    roll_call: u64,
    restarts: u64,
    /// Of the latest generation, if it failed.
    failure: Option<Failure>,
    /// When a host last came, if one has since that generation was opened.
    latest_arrival: Option<Time>,
    /// Until then, a host that was lost may still be ending its tasks.
    fenced_until: Time,
    /// When to look again, although nothing has happened.
    next_review: Time,
    needs_review: bool,
    decisions: Vec<Decision>,
    completed: Completed,
}

impl Hosts {
    pub fn new(policy: Policy, heartbeat_timeout: Duration, budget: Arc<Budget>) -> Hosts {
        Hosts {
            table: HostTable::new(policy.max_hosts),
            policy,
            heartbeat_timeout,
            budget,
            stage: Stage::Gathering(Gathering::default()),
            jobs: Jobs::default(),
            is_held: false,
            own_ip: None,
            pauses: Pauses::new(heartbeat_timeout),
            is_checkpointed: false,
            generation: 0,
            slots: Vec::new(),
            roll_call: 1,
            restarts: 0,
            failure: None,
            latest_arrival: None,
            fenced_until: Time::ZERO,
            next_review: Time::MAX,
            needs_review: false,
            decisions: Vec::new(),
            completed: Completed::new(),
        }
    }

    pub fn note_reachable_at(&mut self, ip: IpAddr) {
        self.own_ip = Some(ip);
    }

    /// What has been decided since this was last called.
    pub fn take_decisions(&mut self) -> Vec<Decision> {
        std::mem::take(&mut self.decisions)
    }

    /// The calls that have been answered since this was last called.
    pub fn take_completed(&mut self) -> Completed {
        std::mem::take(&mut self.completed)
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn next_deadline(&self) -> Time {
        self.next_review
    }

    /// Call it before each input.
    pub fn compare_clocks(&mut self, now: Time, real_now: Time) {
        self.pauses.compare_clocks(now, real_now);
    }

    /// Moves the job on, if anything has happened that could. Tasks' calls do not pay for this.
    pub fn review(&mut self, context: Context<'_>) {
        if !std::mem::take(&mut self.needs_review) && context.now < self.next_review {
            return;
        }
        self.next_review = Time::MAX;
        match &self.stage {
            Stage::Gathering(_) => self.review_gathering(context),
            Stage::Running(_) => self.review_run(context),
            Stage::Ended(_) => {}
        }
    }

    fn review_at(&mut self, time: Time) {
        self.next_review = self.next_review.min(time);
    }

    /// Takes a host into the job. The answer is an [`Admission`].
    pub fn enlist(&mut self, now: Time, caller: &Caller, offer: Offer, ip: IpAddr) -> Outcome {
        if caller.rank.is_some() {
            return Err(error!(InvalidArgument, "a task cannot be a host"));
        }
        let client = caller.call.client;
        if let Some(job) = offer.job
            && let Some(exit) = self.jobs.end_of(job, self.stage.exit())
        {
            let name = quoted(&offer.name);
            self.note_of_job(format!("host {name} has come back to a job that has ended"));
            return Ok(self.admission(job, Some(exit)));
        }
        let is_new_job = self.has_ended() && !self.is_held;
        self.is_held |= offer.holds_coordinator;
        let tasks = counted(offer.tasks, "task");
        self.table.add(client, offer, ip)?;
        if is_new_job {
            self.begin_another_job();
        }
        self.latest_arrival = Some(now);
        self.needs_review = true;
        self.note(client, &format!("has come, with room for {tasks}"));
        let order = match &self.stage {
            Stage::Ended(exit) => exit.clone(),
            Stage::Gathering(gathering) => self.wait_order(gathering.note.clone()),
            Stage::Running(_) => self.wait_order(Some(self.why_a_newcomer_waits())),
        };
        self.order(client, order);
        let job = self.jobs.number(client);
        Ok(self.admission(job, None))
    }

    /// A coordinator that no host holds outlives its job, and serves the next hosts that come.
    fn begin_another_job(&mut self) {
        if let Some(exit) = self.stage.exit() {
            self.jobs.close(exit.clone());
        }
        self.stage = Stage::Gathering(Gathering::default());
        self.slots.clear();
        self.restarts = 0;
        self.failure = None;
        self.is_checkpointed = false;
        self.table.forget_the_past();
    }

    fn admission(&self, job: u64, exit: Option<Order>) -> Step {
        let policy = self.policy.clone();
        Step::Done(self.answer(&Admission { policy, job, exit }))
    }

    /// Answers with the host's order, as soon as it has one that it has not been given.
    pub fn next_order(&mut self, call: CallId) -> Outcome {
        let host = self.table.enlisted(call.client)?;
        if host.waiting_call.is_some() {
            return Err(error!(
                FailedPrecondition,
                "the host is waiting for an order already"
            ));
        }
        if let Some(order) = host.next_order.take() {
            return Ok(Step::Done(self.answer(&order)));
        }
        host.waiting_call = Some(call);
        Ok(Step::Wait(Wait::Order))
    }

    /// Forgets a call that has stopped waiting.
    pub fn withdraw(&mut self, call: CallId) {
        if let Ok(host) = self.table.enlisted(call.client) {
            host.waiting_call.take_if(|waiting| *waiting == call);
        }
    }

    /// A report about an earlier roll call or generation is ignored.
    pub fn take_report(
        &mut self,
        context: Context<'_>,
        client: ClientId,
        report: Report,
    ) -> Result<()> {
        let holds_coordinator = self.table.enlisted(client)?.holds_coordinator;
        self.needs_review = true;
        match report {
            Report::Ready { roll_call, port } if roll_call == self.roll_call => {
                self.take_fitness(client, Fitness::Ready { port });
            }
            Report::Unfit { roll_call, reason } if roll_call == self.roll_call => {
                self.take_fitness(client, Fitness::Unfit(clip(reason, WORDS_BYTES)));
            }
            Report::Exited {
                generation,
                rank,
                how,
                kind,
            } if generation == self.generation => {
                self.take_exit(context, client, rank, &clip(how, WORDS_BYTES), kind)?;
            }
            Report::Idle { generation } if generation == self.generation => self.take_idle(client),
            Report::Stopped { generation, output } if generation == self.generation => {
                self.take_stopped(client, output);
            }
            Report::HoldsCoordinator => {
                self.table.enlisted(client)?.holds_coordinator = true;
                self.is_held = true;
            }
            Report::BacksOff { pause } => {
                if let Stage::Gathering(gathering) = &mut self.stage {
                    let end = context.now.saturating_add(pause);
                    gathering.backs_off_until = gathering.backs_off_until.max(end);
                }
            }
            Report::Terminated if holds_coordinator => self.preempt_job(context),
            Report::Interrupted if holds_coordinator => self.interrupt_job(context.now),
            Report::Terminated | Report::Interrupted => {
                self.retire(context, client, Leaving::Preempted);
            }
            _ => {}
        }
        Ok(())
    }

    /// An operator retires a host.
    pub fn drain(&mut self, context: Context<'_>, name: &str) -> Result<()> {
        let client = self.table.find(name)?;
        self.retire(context, client, Leaving::Drained);
        Ok(())
    }

    /// A client's session has ended. `how` follows a host's name, and is `None` after a goodbye.
    pub fn client_gone(&mut self, context: Context<'_>, client: ClientId, how: Option<String>) {
        let Some(host) = self.table.get(client) else {
            return;
        };
        let was_dismissed = host.is_dismissed;
        self.needs_review = true;
        let words = match &how {
            Some(how) => format!("was lost: it {how}"),
            None => "has left".to_owned(),
        };
        if !was_dismissed {
            self.note(client, &words);
            self.lose_member(context, client, &words);
        }
        self.table
            .remove(client, how.filter(|_| !was_dismissed).map(|_| words));
    }

    /// Whether the job is over, so that its hosts are about to go.
    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    pub fn is_gathering(&self) -> bool {
        matches!(self.stage, Stage::Gathering(_))
    }

    pub fn is_empty(&self) -> bool {
        self.table.is_empty()
    }

    fn wait_order(&self, note: Option<String>) -> Order {
        Order::Wait {
            roll_call: self.roll_call,
            failure: None,
            note,
        }
    }

    /// Gives a host an order, in the place of any that it has not fetched.
    fn order(&mut self, client: ClientId, mut order: Order) {
        let Ok(host) = self.table.enlisted(client) else {
            return;
        };
        // Every host of a generation must hear why it failed.
        if let Order::Wait { failure, .. } = &mut order
            && let Some(Order::Wait {
                failure: unheard, ..
            }) = &mut host.next_order
        {
            *failure = failure.take().or(unheard.take());
        }
        host.is_dismissed = matches!(order, Order::Exit { .. });
        match host.waiting_call.take() {
            Some(call) => self.completed.push((call, self.answer(&order))),
            None => host.next_order = Some(order),
        }
    }

    fn answer(&self, message: &impl Wire) -> Answer {
        Answer::value(Payload::new(encode(message), &self.budget).keep_anyway())
    }

    /// `words` follow the host's name.
    fn note(&mut self, client: ClientId, words: &str) {
        let Some(host) = self.table.get(client) else {
            return;
        };
        self.decisions.push(Decision::Note {
            message: format!("host {} {words}", Printable(&host.name)),
            host: Some(host.name.clone()),
        });
    }

    fn note_of_job(&mut self, message: String) {
        let host = None;
        self.decisions.push(Decision::Note { host, message });
    }

    #[cfg(test)]
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, sessions: &Sessions) {
        assert!(self.decisions.is_empty() && self.completed.is_empty());
        assert!(self.restarts <= self.policy.max_restarts);
        assert!(self.slots.len() <= self.policy.max_hosts);
        for (client, host) in self.table.iter() {
            assert!(sessions.has_lease(client));
            assert!(host.waiting_call.is_none() || host.next_order.is_none());
            assert!(host.part.is_none() || matches!(self.stage, Stage::Running(_)));
            assert!(host.is_dismissed || !self.has_ended());
        }
    }

    #[cfg(test)]
    pub fn waiting_count(&self) -> usize {
        let hosts = self.table.iter();
        hosts.filter_map(|(_, host)| host.waiting_call).count()
    }
}
