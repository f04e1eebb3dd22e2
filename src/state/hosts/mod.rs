//! Hosts: which of them run the job's tasks, and when the job restarts, changes its size or ends.
//!
//! A host is a client that starts tasks. The coordinator gives it one order at a time, and it
//! reports what its processes do. The job goes round three stages:
//!
//! | Stage | Ends when | In |
//! |---|---|---|
//! | gathering | enough hosts have answered a roll call | `gather` |
//! | running | no task is left, or the generation fails | `running`, `losses`; `replace` for recoverable tasks |
//! | stopping | every host has ended its tasks, or is lost | `ending` |
//!
//! So a generation starts only when each host of the last has said that it has no tasks, or has
//! had the time to notice that it is cut off. This part lists its [`Decision`]s, and changes no other.

mod checkpoint;
mod describe;
mod ending;
mod evidence;
mod fences;
mod format1;
mod gather;
mod identity;
mod jobs;
mod losses;
mod orders;
mod pause;
mod placement;
mod processes;
mod replace;
mod running;
mod saved;
mod saving;
mod stage;
mod states;
mod table;
mod torch;

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

pub use self::checkpoint::Checkpoint;
use self::evidence::Evidence;
use self::fences::Fences;
use self::jobs::Jobs;
use self::pause::Pauses;
use self::placement::Slots;
use self::processes::Processes;
use self::saved::Unsaved;
use self::stage::{Gathering, Stage};
use self::states::States;
use self::table::{Fitness, Host, HostTable, Leaving};
use super::answer::Answer;
use super::call::{CallId, Caller, ClientId, Completed, Outcome, Step, Time, Wait};
use super::config::Config;
use super::membership::Membership;
use super::sessions::Sessions;
use crate::budget::{Budget, Payload};
use crate::cluster::layout::Layout;
use crate::cluster::task::DEFAULT_JOB;
use crate::error::{Error, Result, error};
use crate::protocol::hosts::{Admission, Failure, Offer, Order, Policy, Report};
use crate::protocol::{Wire, encode};
use crate::text::{Printable, clip, counted, quoted};

/// How much is kept of a host's own words.
const WORDS_BYTES: usize = 1 << 10;

/// What the other parts must do.
pub enum Decision {
    /// Make this the cluster, for this generation.
    Open {
        generation: u64,
        layout: Layout,
        /// Whether every rank is on the host that had it before.
        is_placed_as_before: bool,
    },
    /// Give the tasks a preemption notice.
    Notice,
    /// Fail the generation. `rank` is the task whose own process has ended.
    Fail { cause: Error, rank: Option<u32> },
    /// A recoverable task has lost its process, and the generation goes on.
    Lose { rank: u32, cause: Error },
    /// A member's process has exited well without a word, which counts as leaving.
    Leave { rank: u32 },
    /// Have the status show a task's new process, or with no pid that it has ended.
    ShowProcess { rank: u32, pid: Option<u32> },
    /// Ask a host for a heartbeat, which shows that it has outlived the failure.
    Probe(ClientId),
    /// The generation's processes are all gone, after this failure or none, so their sessions end.
    Close(Option<Failure>),
    /// The job is over. `words` say how, and `has_finished` is false after a failure or a preemption.
    End {
        outcome: Result<()>,
        has_finished: bool,
        words: String,
    },
    /// For the history: SIGTERM killed a task, and no other task failed because of that.
    NoteCutShort(Error),
    /// Something for the history and the log.
    Note {
        host: Option<Arc<str>>,
        message: String,
    },
}

/// The refusal of a coordinator that has no hosts, or only its own.
pub fn takes_no_hosts() -> Error {
    error!(
        FailedPrecondition,
        "the coordinator takes no hosts, as it was started without --nodes"
    )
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
    recoverable: Vec<String>,
    run_id: String,
    /// The coordinator has a run id or a state directory.
    serves_one_job: bool,
    /// The fingerprint of the job's command, once a host has given one.
    command: Option<u64>,
    /// The job's latest end was a preemption.
    may_resume: bool,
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
    slots: Slots,
    processes: Processes,
    roll_call: u64,
    restarts: u64,
    /// The cause of the latest of those.
    restarted_after: Option<Error>,
    /// Of the latest generation, if it failed.
    failure: Option<Failure>,
    /// When a host last came, if one has since that generation was opened.
    latest_arrival: Option<Time>,
    fences: Fences,
    evidence: Evidence,
    states: States,
    /// When to look again, although nothing has happened.
    next_review: Time,
    needs_review: bool,
    unsaved: Unsaved,
    decisions: Vec<Decision>,
    completed: Completed,
}

impl Hosts {
    pub fn new(policy: Policy, config: &Config, budget: Arc<Budget>) -> Hosts {
        let heartbeat_timeout = config.heartbeat_timeout;
        Hosts {
            table: HostTable::new(policy.max_hosts),
            policy,
            heartbeat_timeout,
            recoverable: config.recoverable.clone(),
            run_id: config.run_id.clone(),
            serves_one_job: !config.run_id.is_empty() || !config.recovery_timeout.is_zero(),
            command: None,
            may_resume: false,
            budget,
            stage: Stage::Gathering(Gathering::default()),
            jobs: Jobs::default(),
            is_held: false,
            own_ip: None,
            pauses: Pauses::new(heartbeat_timeout),
            is_checkpointed: false,
            generation: 0,
            slots: Slots::default(),
            processes: Processes::default(),
            roll_call: 1,
            restarts: 0,
            restarted_after: None,
            failure: None,
            latest_arrival: None,
            fences: Fences::default(),
            evidence: Evidence::default(),
            states: States::default(),
            next_review: Time::MAX,
            needs_review: false,
            unsaved: Unsaved {
                job: true,
                slots: true,
                migration: false,
            },
            decisions: Vec::new(),
            completed: Completed::new(),
        }
    }

    pub fn note_reachable_at(&mut self, ip: IpAddr) {
        self.own_ip = Some(ip);
    }

    /// What has been decided since this was last called.
    pub fn take_decisions(&mut self) -> Vec<Decision> {
        self.unsaved.job |= !self.decisions.is_empty();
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
        // Ctrl-Z stops a standalone job as a whole, and is the cause of nothing.
        if !self.policy.is_standalone {
            self.pauses.compare_clocks(now, real_now);
        }
    }

    /// Moves the job on, if anything has happened that could. Tasks' calls do not pay for this.
    pub fn review(&mut self, context: Context<'_>) {
        if !std::mem::take(&mut self.needs_review) && context.now < self.next_review {
            return;
        }
        self.next_review = Time::MAX;
        self.unsaved.job = true;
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
        self.check_offer(&offer)?;
        let is_new_job = self.may_begin_again();
        let command = match self.is_open_to_any_command() {
            true => offer.identity.as_ref().map(|identity| identity.command),
            false => self.command,
        };
        let (holds_coordinator, tasks) = (offer.holds_coordinator, counted(offer.tasks, "task"));
        self.table.add(client, offer, ip)?;
        self.is_held |= holds_coordinator;
        self.command = command;
        if is_new_job {
            self.begin_another_job();
        }
        self.latest_arrival = Some(now);
        self.needs_review = true;
        self.note(client, &format!("has come, with room for {tasks}"));
        let order = match &self.stage {
            Stage::Ended(exit) => Hosts::for_latecomer(exit.clone()),
            Stage::Gathering(gathering) => self.wait_order(gathering.note.clone()),
            Stage::Running(_) => self.wait_order(Some(self.why_a_newcomer_waits())),
        };
        self.order(client, order);
        let job = self.jobs.number(client);
        Ok(self.admission(job, None))
    }

    fn check_offer(&self, offer: &Offer) -> Result<()> {
        if !offer.holds_coordinator {
            self.require_other_hosts()?;
        }
        if let Some(identity) = &offer.identity {
            self.check_identity(identity)?;
        }
        // A host that has offered only a number knows its tasks by their ranks, and replaces none.
        let has_names = |jobs: &[(String, usize)]| jobs.iter().any(|(job, _)| job != DEFAULT_JOB);
        let any_host =
            |is_meant: &dyn Fn(&Host) -> bool| self.table.iter().any(|(_, it)| is_meant(it));
        let is_misfit = match offer.jobs.is_empty() {
            true => !self.recoverable.is_empty() || any_host(&|host| has_names(&host.jobs)),
            false => has_names(&offer.jobs) && any_host(&|host| !host.takes_task_orders),
        };
        if is_misfit {
            return Err(error!(
                InvalidArgument,
                "with named or recoverable jobs, every host must offer jobs, and not only a number of tasks"
            ));
        }
        Ok(())
    }

    fn require_other_hosts(&self) -> Result<()> {
        match self.policy.is_standalone {
            true => Err(takes_no_hosts()),
            false => Ok(()),
        }
    }

    /// A coordinator that no host holds outlives its job, and serves the next hosts that come.
    fn begin_another_job(&mut self) {
        if let Some(exit) = self.stage.exit() {
            self.jobs.close(exit.clone());
        }
        self.stage = Stage::Gathering(Gathering::default());
        self.slots = Slots::default();
        self.unsaved.slots = true;
        self.processes.clear();
        self.restarts = 0;
        self.restarted_after = None;
        self.failure = None;
        self.is_checkpointed = false;
        self.evidence = Evidence::default();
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
            self.needs_review |= host.part.is_some() && !host.has_tasks();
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
            } if self.runs(generation) => {
                self.take_exit(context, client, rank, &clip(how, WORDS_BYTES), kind)?;
            }
            Report::Started { generation, pids } if self.runs(generation) => {
                self.take_starts(client, pids)?
            }
            Report::Idle { generation } if generation == self.generation => self.take_idle(client),
            Report::Stopped { generation, output } if generation == self.generation => {
                self.take_stopped(client, output);
            }
            Report::Torch {
                role,
                coordinators_ip,
            } => {
                self.own_ip = coordinators_ip.or(self.own_ip);
                self.table.enlisted(client)?.torch_role = Some(clip(role, WORDS_BYTES));
            }
            Report::Expects {
                hang_timeout,
                no_restart_on,
            } => {
                if hang_timeout.is_some() && hang_timeout != self.policy.hang_timeout {
                    self.note(
                        client,
                        "has a --hang-timeout that is ignored, as the coordinator's counts",
                    );
                }
                if !no_restart_on.is_empty() && no_restart_on != self.policy.no_restart_on {
                    self.note(
                        client,
                        "has a --no-restart-on that is ignored, as the coordinator's counts",
                    );
                }
            }
            Report::Warm { is_warm } => self.states.set_warm(client, is_warm),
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

    fn runs(&self, generation: u64) -> bool {
        generation == self.generation && self.run().is_some()
    }

    /// An operator retires a host.
    pub fn drain(&mut self, context: Context<'_>, name: &str) -> Result<()> {
        self.require_other_hosts()?;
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
        self.states.set_warm(client, false);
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
        self.prune_fences(context.now);
    }

    /// Whether the job is over, so that its hosts are about to go.
    pub fn has_ended(&self) -> bool {
        matches!(self.stage, Stage::Ended(_))
    }

    pub fn was_preempted(&self) -> bool {
        self.has_ended() && self.may_resume
    }

    /// The name of a host that is to go, if any is.
    pub fn leaver(&self) -> Option<&str> {
        let leavers = self.table.iter().filter(|(_, host)| host.leaving.is_some());
        // One that holds the coordinator stays for good.
        leavers
            .min_by_key(|(_, host)| host.holds_coordinator)
            .map(|(_, host)| &*host.name)
    }

    pub fn clients(&self) -> impl Iterator<Item = ClientId> {
        self.table.iter().map(|(client, _)| client)
    }

    pub fn with_tasks(&self) -> Vec<ClientId> {
        self.table.clients(Host::has_tasks)
    }

    pub fn is_standalone(&self) -> bool {
        self.policy.is_standalone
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
        let Some(host) = self.table.get(client).filter(|_| !self.is_standalone()) else {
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

    /// The hosts of the generation that runs or stops, in rank order.
    #[cfg(test)]
    pub fn members(&self) -> Vec<String> {
        let slots = self.slots.all().iter().filter(|_| self.run().is_some());
        slots.map(|slot| slot.name.to_string()).collect()
    }

    #[cfg(test)]
    pub fn culprit_name(&self) -> Option<String> {
        self.culprit().map(|(_, name)| name.to_string())
    }

    #[cfg(test)]
    pub fn is_held(&self) -> bool {
        self.is_held
    }

    #[cfg(test)]
    pub fn assert_invariants(&self, sessions: &Sessions) {
        assert!(self.decisions.is_empty() && self.completed.is_empty());
        assert!(self.restarts <= self.policy.max_restarts);
        assert!(self.slots.all().len() <= self.policy.max_hosts);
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
