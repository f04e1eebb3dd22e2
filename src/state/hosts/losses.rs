//! Hosts that are lost: when that is the root cause, and when the job goes on without one.

use super::processes::Life;
use super::table::{Fitness, Host, Part, Progress};
use super::{Context, Decision, Hosts};
use crate::error::{Error, error};
use crate::limits::heartbeat_interval;
use crate::state::call::{ClientId, Time};
use crate::state::membership::{Phase, TaskPhase};
use crate::state::sessions::Session;
use crate::text::{Printable, show_duration};

impl Hosts {
    /// A root cause that is a host's, and is laid on one of its tasks. `words` follow the host's name.
    fn blame_host(&self, place: usize, rank: u32, words: &str) -> Error {
        let layout = self.slots.layout();
        let tasks = layout.names(self.slots.ranks(place));
        let name = Printable(&self.slots.all()[place].name);
        error!(Unavailable, "host {name} ({tasks}) {words}")
            .into_root(Some(layout.task(rank)), false)
    }

    fn loss_of(&self, place: usize, words: &str) -> Error {
        self.blame_host(place, self.slots.first_run(place).start, words)
    }

    /// A task is about to fail. Returns true if a host's loss is behind that, and fails the generation instead.
    ///
    /// A host's tasks die with it, and their peers report broken connections, all before the host's
    /// own session has expired. `silent` is the rank of a task that has itself fallen silent.
    pub fn blame_dying_host(&mut self, context: Context<'_>, silent: Option<u32>) -> bool {
        let Some(loss) = self.dying_host(context, silent) else {
            return false;
        };
        self.fail_with_loss(loss);
        true
    }

    fn fail_with_loss(&mut self, cause: Error) {
        if let Some(run) = self.run_mut() {
            run.has_lost_host = true;
            self.decisions.push(Decision::Fail { cause, rank: None });
        }
    }

    fn dying_host(&self, context: Context<'_>, silent: Option<u32>) -> Option<Error> {
        // The one host of a standalone job is the coordinator's own process.
        if !self.is_running() || self.policy.is_standalone {
            return None;
        }
        let session_at = |place: usize| {
            let client = self.slots.all()[place].client;
            self.table.get(client).filter(|host| host.has_tasks())?;
            context.sessions.get(client)
        };
        let places = 0..self.slots.all().len();
        let is_fatal = |place: &usize| !self.can_go_on_without(context, *place);
        let is_closed = |place: &usize| session_at(*place).is_some_and(|it| it.is_closed());
        if let Some(place) = places.clone().filter(is_closed).find(is_fatal) {
            let words = "was lost: it closed its connection; its `run` has probably died";
            return Some(self.loss_of(place, words));
        }
        // Any host may be behind it: tasks fall silent too when their coordinator's host is lost.
        let own = self.slots.place_of(silent?);
        own.into_iter().chain(places).find_map(|place| {
            let silence = context.now.saturating_sub(session_at(place)?.last_heard());
            let is_overdue = silence > 2 * heartbeat_interval(self.heartbeat_timeout);
            (is_overdue && is_fatal(&place)).then(|| {
                let client = self.slots.all()[place].client;
                let how = context.sessions.describe_silence(client, silence);
                self.loss_of(place, &format!("was lost: it {how}"))
            })
        })
    }

    fn can_go_on_without(&self, context: Context<'_>, place: usize) -> bool {
        let membership = context.membership;
        let mut ranks = self.slots.ranks(place);
        *membership.phase() != Phase::Forming && ranks.all(|rank| membership.task(rank).recoverable)
    }

    /// A host has gone without being told to. `words` follow its name.
    pub(super) fn lose_member(&mut self, context: Context<'_>, client: ClientId, words: &str) {
        let (Some(host), Some(session)) = (self.table.get(client), context.sessions.get(client))
        else {
            return;
        };
        let (name, has_tasks) = (host.name.clone(), host.has_tasks());
        let Some(Part {
            host_rank: place, ..
        }) = host.part
        else {
            return;
        };
        // A cluster that has yet to form cannot do without a replacement that is due.
        if !has_tasks && !self.has_due_replacement(place) {
            return;
        }
        self.fence(context.now, client, session);
        let cause = self.loss_of(place, words);
        if !self.is_running() {
            self.reconsider_cause(cause, session.last_heard());
        } else if self.can_go_on_without(context, place)
            && !self.restarts_after_pause(context, &cause)
        {
            self.table.count_failure(&name);
            self.lose_tasks_of(context, place, words);
        } else {
            self.fail_with_loss(cause);
        }
    }

    /// Keeps other hosts from starting a lost host's tasks until its lease is over. One that has left has ended them.
    fn fence(&mut self, now: Time, client: ClientId, session: &Session) {
        let lease_end = session.last_heard().saturating_add(self.heartbeat_timeout);
        // Without a timeout there is no lease, and no wait would prove anything.
        if self.heartbeat_timeout == Time::MAX || (lease_end > now && !session.is_closed()) {
            return;
        }
        // The tenth is the time that it has to pause its tasks in.
        let until = (lease_end.max(now)).saturating_add(self.heartbeat_timeout / 10);
        if self.fences.raise(client, until) && lease_end > now {
            let wait = show_duration(until - now);
            let words =
                format!("may still be running its tasks, so no other starts them for up to {wait}");
            self.note(client, &words);
        }
    }

    /// A host's reaper has seen its `run` and all its tasks end.
    pub fn take_end_of(&mut self, now: Time, client: ClientId) {
        self.fences.lift(client);
        self.prune_fences(now);
        self.look_again();
    }

    pub(super) fn prune_fences(&mut self, now: Time) {
        self.fences
            .prune(now, |host| self.table.get(host).is_some());
    }

    fn lose_tasks_of(&mut self, context: Context<'_>, place: usize, words: &str) {
        for rank in self.slots.ranks(place) {
            self.process(context, rank).life = Life::Gone;
            if context.membership.task(rank).phase != TaskPhase::Left {
                let cause = self.blame_host(place, rank, words);
                self.lose_task(context, rank, &cause);
            }
        }
    }

    /// Whether the slot at this place has no host any more.
    pub(super) fn is_vacant(&self, place: usize) -> bool {
        let host = self.table.get(self.slots.all()[place].client);
        host.is_none_or(|host| host.part.is_none())
    }

    /// Has spares start the recoverable tasks of hosts that have gone. Each spare uses up one restart.
    pub(super) fn fill_vacancies(&mut self, context: Context<'_>) {
        if *context.membership.phase() != Phase::Running {
            return;
        }
        for rank in Vec::from_iter(self.processes.lost()) {
            let Some(place) = self.slots.place_of(rank).filter(|it| self.is_vacant(*it)) else {
                continue;
            };
            if let Some(spare) = self
                .spare_for(context, place)
                .filter(|_| self.may_replace())
            {
                if context.now < self.fences.end() {
                    return self.review_at(self.fences.end());
                }
                self.fill(context, place, spare);
            }
        }
    }

    fn spare_for(&self, context: Context<'_>, place: usize) -> Option<ClientId> {
        let fits = |(client, host): &(ClientId, &Host)| {
            host.part.is_none()
                && host.is_candidate()
                && host.fitness != Fitness::Unknown
                && host.jobs == self.slots.all()[place].jobs
                && context.sessions.is_connected(*client)
        };
        let spares = self.table.iter().filter(fits);
        let best = spares.min_by_key(|(_, host)| (self.suspicion(host), host.seniority));
        best.map(|(client, _)| client)
    }

    fn fill(&mut self, context: Context<'_>, place: usize, spare: ClientId) {
        let Ok(host) = self.table.enlisted(spare) else {
            return;
        };
        host.part = Some(Part {
            host_rank: place,
            progress: Progress::Running,
        });
        self.slots.hand_to(place, spare, host.name.clone());
        self.unsaved.slots = true;
        let loss_of = |rank| Some((rank, self.processes.get(rank)?.loss.clone()?.1));
        let losses = Vec::from_iter(self.slots.ranks(place).filter_map(loss_of));
        if let Some((_, cause)) = losses.first() {
            self.use_restart(cause);
        }
        let tasks = self
            .slots
            .layout()
            .names(losses.iter().map(|(rank, _)| *rank));
        self.note(spare, &format!("takes over {tasks}"));
        for (rank, cause) in losses {
            self.begin_process(context, rank, Some(cause));
        }
        self.update_task_orders(context, [place]);
    }
}
