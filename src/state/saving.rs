//! Saving the state, and carrying on from what was saved.
//!
//! Each part keeps track of what has changed in it. [`State::take_writes`] turns that into writes, which
//! must be committed all or none. So whatever is on the disk is the state as it was after some input.
//! No reply may be sent until the [`State::version`] that it was given at has been committed.

use std::sync::Arc;
use std::time::Duration;

use super::State;
use super::call::{CallId, Step, Time, Wait};
use super::config::Config;
use super::history::Subject;
use super::io::Event;
use super::membership::Phase;
use super::protection::Protection;
use super::records::{Kind, Records, Saving, Source, Urgency, Writes};
use super::sessions::SavedWait;
use crate::budget::{Budget, Payload};
use crate::clock::AwakeClock;
use crate::cluster::layout::Layout;
use crate::error::{Result, error};
use crate::protocol::{Request, decode, encode, record};
use crate::status::HistoryKind;
use crate::text::{quoted, show_duration};

/// A waiting call with a larger payload is not saved. Its client sends it again, and its timeout starts again.
const WAITING_PAYLOAD_BYTES: usize = 4 << 10;

/// Which job a saved state is of, and what its clients have been told.
#[derive(Default)]
struct Job {
    incarnation: u64,
    run_id: String,
    jobs: Vec<(String, usize)>,
    recoverable: Vec<String>,
    has_hosts: bool,
    heartbeat_timeout: Duration,
    calls_in_flight: usize,
    protection: Protection,
    presets: Option<u64>,
}
record!(Job: incarnation, run_id, jobs, recoverable, has_hosts, heartbeat_timeout, calls_in_flight;
    optional: protection, presets);

#[derive(Default)]
struct Counts {
    /// By the awake clock, which goes on from here.
    now: Time,
    last_session: u64,
    last_fence: u64,
    /// The store's latest generation, and the latest for which it has restored its presets.
    store: (u64, u64),
    /// The history's generation and its last id.
    history: (u64, u64),
    are_locks_held_back: bool,
}
record!(Counts: now, last_session, last_fence, store, history; optional: are_locks_held_back);

impl Job {
    fn of(config: &Config) -> Job {
        let mut recoverable = config.recoverable.clone();
        recoverable.sort();
        recoverable.dedup();
        Job {
            incarnation: config.incarnation,
            run_id: config.run_id.clone(),
            jobs: config.layout.counts(),
            recoverable,
            has_hosts: config.hosts.is_some(),
            heartbeat_timeout: config.heartbeat_timeout,
            calls_in_flight: config.limits.calls_in_flight,
            protection: config.protection,
            presets: config.presets,
        }
    }

    /// What must be the same for a coordinator to carry on from it, each with its name.
    fn settings(&self) -> [(&'static str, String); 5] {
        let jobs = self
            .jobs
            .iter()
            .map(|(job, tasks)| format!("{job}={tasks}"));
        let cluster = match (self.has_hosts, Vec::from_iter(jobs).join(",")) {
            (true, _) => "that of its hosts".to_owned(),
            (false, jobs) if jobs.is_empty() => "none".to_owned(),
            (false, jobs) => jobs,
        };
        [
            ("run id", quoted(&self.run_id)),
            ("cluster", cluster),
            (
                "list of recoverable jobs",
                quoted(&self.recoverable.join(",")),
            ),
            ("heartbeat timeout", format!("{:?}", self.heartbeat_timeout)),
            ("limit on calls in flight", self.calls_in_flight.to_string()),
        ]
    }

    fn check_is(&self, ours: &Job) -> Result<()> {
        for ((name, theirs), (_, ours)) in self.settings().into_iter().zip(ours.settings()) {
            if theirs != ours {
                return Err(error!(
                    InvalidArgument,
                    "it is another job's, or a setting has changed: its {name} is {theirs}, and this coordinator's is {ours}"
                ));
            }
        }
        if self
            .presets
            .zip(ours.presets)
            .is_some_and(|(theirs, ours)| theirs != ours)
        {
            return Err(error!(
                InvalidArgument,
                "it is another job's: it began with other keys (--set), and its store would hide this coordinator's"
            ));
        }
        ours.protection.check_matches(self.protection)
    }
}

impl State {
    /// Keeps track of changes from now on. Call it on a new state before any preset.
    pub fn start_saving(&mut self) {
        let saving = Saving::default();
        let marks = &saving.marks;
        self.sessions.start_saving(marks);
        self.membership.start_saving(marks);
        self.rounds.start_saving(marks);
        self.store.start_saving(marks);
        self.locks.start_saving(marks);
        self.history.start_saving(marks);
        if let Some(hosts) = &mut self.hosts {
            hosts.start_saving(marks);
        }
        self.saving = Some(saving);
    }

    /// Whether it keeps track of changes.
    pub fn is_saving(&self) -> bool {
        self.saving.is_some()
    }

    /// The id of the history's last entry.
    pub fn last_entry(&self) -> u64 {
        self.history.last_id()
    }

    /// The id of the last entry that the history had when it was restored, or 0.
    pub fn last_restored_entry(&self) -> u64 {
        self.history.last_restored_id()
    }

    /// Rises with each change that a reply could tell of.
    pub fn version(&self) -> u64 {
        self.saving
            .as_ref()
            .map_or(0, |saving| saving.marks.version())
    }

    /// The same for the failures and sync points in heartbeat responses.
    pub fn news_version(&self) -> u64 {
        self.saving.as_ref().map_or(0, |saving| saving.news_version)
    }

    /// Whether there are other changes that should not wait for long.
    pub fn has_writes_due_soon(&self) -> bool {
        self.saving
            .as_ref()
            .is_some_and(|saving| saving.marks.is_due_soon())
    }

    /// The membership has changed, or the hosts have.
    pub(super) fn note_news(&mut self) {
        if let Some(saving) = &mut self.saving {
            saving.marks.note(Urgency::BeforeReplies);
            saving.news_version = saving.marks.version();
        }
    }

    /// What is saved of a request, should it have to wait.
    pub(super) fn to_saved_wait(
        &self,
        request: &Request,
        payload: &Result<Payload>,
    ) -> Option<SavedWait> {
        self.saving.as_ref()?;
        let payload = &payload.as_ref().ok()?.bytes;
        // Each rank's copy of a long list would be saved. Its resend only reads, and so runs again.
        let is_small = !request.is_bulk() && payload.len() <= WAITING_PAYLOAD_BYTES;
        (request.may_wait() && is_small).then(|| SavedWait {
            order: self.counters.calls,
            request: encode(request),
            payload: payload.clone(),
            round: None,
        })
    }

    /// Records that a call waits, with what is saved of it.
    pub(super) fn begin_wait(&mut self, call: CallId, wait: Wait, mut saved: Option<SavedWait>) {
        if let Some(saved) = &mut saved {
            saved.round = self.rounds.opening(call);
        }
        self.sessions.wait(call, wait, self.now, saved);
    }

    /// What brings the saved state up to this one.
    pub fn take_writes(&mut self) -> Writes {
        let holder = (self.config.host.clone(), self.date_at(self.real_now));
        let Some(saving) = &mut self.saving else {
            return Writes::default();
        };
        saving.marks.clear_due_soon();
        let counts = Counts {
            now: self.now,
            last_session: self.sessions.last_id(),
            last_fence: self.locks.last_fence(),
            store: self.store.generations(),
            history: self.history.position(),
            are_locks_held_back: self.locks.are_held_back(),
        };
        let mut writes = Writes::default();
        writes.set(Kind::Job, &(), Some(Job::of(&self.config)));
        writes.set(Kind::Counts, &(), Some(counts));
        writes.set(Kind::Holder, &(), Some(holder));
        self.membership.save_generation(&mut writes);
        self.rounds.save_live_sets(&mut writes);
        writes.retain(|write| {
            let fields = write.fields.unwrap_or_default().to_vec();
            saving.last_written.insert(write.kind, fields).as_deref() != write.fields
        });

        self.sessions.save(&mut writes);
        self.membership.save_tasks(&mut writes);
        self.rounds.save(&mut writes);
        self.store.save(&mut writes);
        self.locks.save(&mut writes);
        self.history.save(&mut writes);
        self.ledger.save(&mut writes);
        if let Some(hosts) = &mut self.hosts {
            hosts.save(&mut writes);
        }
        writes
    }

    /// Every record, whether or not it is marked. Call it right after [`State::take_writes`].
    #[cfg(test)]
    pub fn save_everything(&mut self) -> Writes {
        self.saving.as_mut().unwrap().last_written.clear();
        self.membership.mark_all();
        self.rounds.mark_all();
        self.store.mark_all();
        self.locks.mark_all();
        self.history.mark_all();
        self.ledger.mark_all();
        if let Some(hosts) = &mut self.hosts {
            hosts.mark_all();
        }
        let mut writes = self.take_writes();
        self.sessions.save_everything(&mut writes);
        writes
    }

    /// Carries on from a saved state, at the real time `now`. No deadline counts the time in between,
    /// and every client has a whole heartbeat timeout to come back.
    pub fn restore(
        config: Config,
        budget: Arc<Budget>,
        presets: &[(String, Vec<u8>)],
        saved: &dyn Source,
        now: Time,
    ) -> Result<State> {
        State::restore_noting(config, budget, presets, saved, now, None)
    }

    /// As [`State::restore`]. A coordinator that goes back to its own saved state gives the words of a `refusal`.
    pub fn restore_noting(
        mut config: Config,
        budget: Arc<Budget>,
        presets: &[(String, Vec<u8>)],
        saved: &dyn Source,
        now: Time,
        refusal: Option<String>,
    ) -> Result<State> {
        let mut records = Records::new(saved, budget.clone())?;
        let job: Job = records.take_only(Kind::Job)?;
        job.check_is(&Job::of(&config))?;
        config.incarnation = job.incarnation;
        config.presets = config.presets.or(job.presets);
        if !job.jobs.is_empty() {
            config.layout = Layout::new(job.jobs)?;
        }
        let counts: Counts = records.take_only(Kind::Counts)?;

        let mut state = State::with_budget(config, budget);
        for (key, value) in presets {
            state.preset(key, value.clone())?;
        }
        state.clock = AwakeClock::resumed(now, counts.now);
        (state.real_now, state.now) = (now, counts.now);
        // The keys come first, so that outcomes can share their values.
        state.store.restore(&mut records, counts.store)?;
        let waits = state
            .sessions
            .restore(&mut records, counts.now, counts.last_session)?;
        state.membership.restore(&mut records, counts.now)?;
        let agreement = state.membership.agreement();
        if agreement.settled > 0 {
            state.checkpoint.settle(agreement.step);
        }
        state.rounds.restore(&mut records)?;
        state.locks.restore(
            &mut records,
            &state.sessions,
            counts.now,
            (counts.last_fence, counts.are_locks_held_back),
        )?;
        state.history.restore(&mut records, counts.history)?;
        state.ledger.restore(&mut records)?;
        let holder = records.take::<(), (String, Duration)>(Kind::Holder)?.pop();
        if let Some(hosts) = &mut state.hosts {
            hosts.restore(&mut records)?;
        }

        state.start_saving();
        for (call, sequence, since, wait) in waits {
            state.now = since;
            state.resume_wait(call, sequence, wait)?;
        }
        state.now = counts.now;
        // They come after the pops, which get them only when their clients are back.
        state.store.restore_items(&mut records)?;
        state.store.serve_gets_of_queues();
        let known_entries = state.history.last_id();
        if let Some(refusal) = refusal {
            state.record(HistoryKind::Refused, Subject::default(), refusal);
        } else {
            let timeout = show_duration(state.config.heartbeat_timeout);
            let mut message =
                format!("the coordinator is back, and its clients have {timeout} to return");
            if let Some(((), (host, until), _)) = holder {
                message += &format!(": {}", state.succeed(host, until));
            }
            state.record(HistoryKind::Reconnected, Subject::default(), message);
        }
        state.finish_recording(known_entries);
        state.store.flush_watches();
        state.route();
        // Nobody is connected. Outcomes are kept for resends, and notices are repeated.
        state.notify.clear();
        state.output = Default::default();
        Ok(state)
    }

    /// Makes room for the saved state that is about to replace this one. Returns the store, for the
    /// caller to drop.
    ///
    /// Meanwhile this one still answers heartbeats. It stays ahead of the disk, so no reply gets out,
    /// and its writes must never be committed.
    pub fn abandon(&mut self) -> impl Sized + use<> {
        self.note_news();
        self.stop();
        self.route();
        self.notify.clear();
        self.output = Default::default();
        self.sessions.drop_bulky_outcomes();
        self.store.take_contents()
    }

    /// Has a call wait as it did, in its old place and under its old deadline.
    fn resume_wait(&mut self, call: CallId, sequence: u64, wait: SavedWait) -> Result<()> {
        let request = decode(&wait.request)?;
        self.counters.calls += 1;
        self.sessions.admit(call, sequence, false);
        let outcome = match request {
            // It has had its effect on the membership.
            Request::Shutdown => Ok(Step::Wait(Wait::Shutdown)),
            _ => self.caller(call).and_then(|mut caller| {
                caller.is_resumed = true;
                let payload = Payload::new(wait.payload.clone(), &self.budget);
                self.dispatch(&caller, request, Ok(payload))
            }),
        };
        match outcome {
            Ok(Step::Wait(kind)) => {
                if let Some(opening) = wait.round {
                    self.rounds.set_opening(call, opening);
                }
                let order = self.counters.calls;
                self.begin_wait(call, kind, Some(SavedWait { order, ..wait }));
            }
            Ok(Step::Done(answer)) => self.sessions.keep(call, answer),
            Err(error) => self.sessions.keep(call, error.into()),
        }
        self.route();
        Ok(())
    }

    /// How a state that was restored had ended, as the event that said so.
    pub fn ending(&self) -> Option<Event> {
        if let Some(hosts) = &self.hosts {
            let outcome = hosts.failure().cloned().map_or(Ok(()), Err);
            let is_over = hosts.has_ended() && !hosts.awaits_requeue();
            return is_over.then_some(Event::JobEnded(outcome));
        }
        match self.membership.phase() {
            Phase::Failed(cause) => Some(Event::Ended(Err(cause.clone()))),
            Phase::Finished => Some(Event::Ended(Ok(()))),
            Phase::Forming | Phase::Running => None,
        }
    }

    /// The status that the hosts of a job that has ended exit with.
    pub fn hosts_exit_status(&self) -> Option<u8> {
        self.hosts.as_ref()?.exit_status()
    }

    /// Without hosts, whether tasks have stopped at a notice's sync point, and not at the end of their work.
    /// Their last heartbeats can still change the answer.
    #[cfg(feature = "cli")]
    pub fn has_stopped_at_notice(&self) -> bool {
        self.hosts.is_none() && self.checkpoint.has_stopped_them()
    }

    /// Whether the rules have not seen this request before.
    pub fn is_new_request(&self, call: CallId, sequence: u64) -> bool {
        self.sessions.is_new(call, sequence)
    }
}
