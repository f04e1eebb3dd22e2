//! Gives each input to the rules and to the model, and requires the same step from both.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::disk::Disk;
use super::model::Model;
use super::outcome::{Event, Notice, Reader, Response, Step};
use super::workload::LARGE;
use super::{Promise, ensure};
use crate::budget::Budget;
use crate::protocol::Request;
use crate::state::{self, CallId, ClientId, Config, Input, State, Time};
use crate::status::HistoryKind;

const PRESET: (&str, &[u8]) = ("a/c", b"1");

/// What the checker goes back to after a crash.
pub struct Checkpoint {
    model: Model,
    last_entry: u64,
}

impl Checkpoint {
    pub fn has_decided(&self, call: CallId, sequence: u64, session_id: Option<u64>) -> bool {
        self.model.has_decided(call, sequence, session_id)
    }
}

pub struct Checker {
    config: Config,
    state: State,
    model: Model,
    /// When the rules last asked to be ticked.
    next_tick: Time,
    /// Each slot's highest sequence number, and the promise that a wrong reply there would break.
    calls: BTreeMap<CallId, (u64, Promise)>,
    /// The id of the history's latest entry.
    last_entry: u64,
    is_tracing: bool,
}

impl Checker {
    pub fn new(config: Config) -> Checker {
        let mut state = State::new(config.clone());
        let mut model = Model::new(config.clone());
        if !config.recovery_timeout.is_zero() {
            state.start_saving();
        }
        let (key, value) = PRESET;
        state.preset(key, value.to_vec()).unwrap();
        model.preset(key, value);
        Checker {
            state,
            model,
            next_tick: Time::ZERO,
            calls: BTreeMap::new(),
            last_entry: 0,
            is_tracing: std::env::var_os("SIMULATION_TRACE").is_some(),
            config,
        }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn state_mut(&mut self) -> &mut State {
        &mut self.state
    }

    pub fn checkpoint(&self) -> Checkpoint {
        Checkpoint {
            model: self.model.clone(),
            last_entry: self.last_entry,
        }
    }

    /// The rules carry on from the disk, and the model from how it was when that was written.
    pub fn recover<E, M>(&mut self, now: Time, disk: &Disk<E, M>, checkpoint: &Checkpoint) {
        if self.is_tracing {
            println!(
                "{now:?} back from a crash, as of {:?}",
                checkpoint.model.now()
            );
        }
        let (key, value) = PRESET;
        self.state = disk.restore(self.config.clone(), &[(key.into(), value.into())], now);
        self.model = checkpoint.model.clone();
        self.model.recover(now);
        self.last_entry = checkpoint.last_entry;
        self.next_tick = now;
        for (call, (_, promise)) in &self.calls {
            let mut waiting = self.state.sessions().waiting_calls(call.client).into_iter();
            let is_waiting = waiting.any(|waiting| waiting.call == *call);
            ensure!(
                *promise,
                is_waiting == self.model.is_waiting(*call),
                "after the crash, whether {call:?} waits is {is_waiting}"
            );
        }
    }

    pub fn session_id(&self, client: ClientId) -> Option<u64> {
        self.model.session_id(client)
    }

    pub fn is_waiting(&self, call: CallId) -> bool {
        self.model.is_waiting(call)
    }

    pub fn budget(&self) -> &Arc<Budget> {
        self.state.budget()
    }

    pub fn next_tick(&self) -> Time {
        self.next_tick
    }

    /// Whether nothing more can time out.
    pub fn is_at_rest(&self) -> bool {
        self.model.next_deadline().is_none()
    }

    pub fn apply(&mut self, now: Time, input: Input) -> Step {
        if self.is_tracing {
            println!("{now:?} {}", describe(&input));
        }
        let is_tick = matches!(input, Input::Tick);
        self.note_requests(&input);
        let predicted = self.model.predict(now, &input);
        let output = self.state.apply(now, input);
        self.check_history(&output.events);
        self.next_tick = output.next_tick.unwrap_or(self.next_tick);
        let step = Reader(&self.config.layout).step(output);
        if self.is_tracing && step != Step::default() {
            println!("    {step:?}");
        }
        ensure!(
            self.promise_broken_by(&step, &predicted),
            step == predicted,
            "at {now:?}\nthe rules gave  {step:?}\nbut it should be {predicted:?}"
        );
        drop(predicted);
        self.check_next_tick(now, is_tick);
        self.check_memory();
        step
    }

    /// Every generation's start and end is in the history at once, in order, and ids have no gaps.
    fn check_history(&mut self, events: &[state::Event]) {
        let entries = self.state.history_after(self.last_entry);
        for entry in &entries {
            self.last_entry += 1;
            assert_eq!(entry.id, self.last_entry);
        }
        let mut entries = entries.iter();
        for event in events {
            let is_recorded = match event {
                state::Event::Formed { generation } => entries.any(|entry| {
                    entry.kind == HistoryKind::Formed && entry.generation == *generation
                }),
                state::Event::Ended(Ok(())) => {
                    entries.any(|entry| entry.kind == HistoryKind::Finished)
                }
                state::Event::Ended(Err(cause)) => entries.any(|entry| {
                    entry.kind == HistoryKind::Failed
                        && entry.task.as_ref() == cause.origin()
                        && entry.message.ends_with(cause.message())
                }),
                _ => true,
            };
            ensure!(
                Promise::RootCause,
                is_recorded,
                "the history lacks {event:?}"
            );
        }
    }

    fn note_requests(&mut self, input: &Input) {
        match input {
            Input::Request {
                call,
                sequence,
                request,
                ..
            } => self.note_request(call, sequence, request),
            Input::Requests { callers, request } => {
                for caller in callers {
                    self.note_request(&(*caller).into(), &caller.sequence, request);
                }
            }
            _ => {}
        }
    }

    fn note_request(&mut self, call: &CallId, sequence: &u64, request: &Request) {
        let highest = self.calls.get(call).map_or(0, |(highest, _)| *highest);
        let promise = match request {
            _ if *sequence <= highest => Promise::OneOutcome,
            _ if self.model.has_ended(call.client) => Promise::Fencing,
            Request::Join { .. }
            | Request::Shutdown
            | Request::Leave
            | Request::HandOver
            | Request::LiveGroup { .. }
            | Request::Round { .. }
            | Request::CancelBarrier { .. } => Promise::Rounds,
            Request::TaskStates { .. } => Promise::Liveness,
            Request::Abort { .. } | Request::Evict { .. } => Promise::RootCause,
            Request::Preempt | Request::IsSyncPoint { .. } => Promise::SyncPoints,
            Request::Lock { .. } | Request::LockHolder { .. } => Promise::Locks,
            _ => Promise::Store,
        };
        self.calls.insert(*call, (highest.max(*sequence), promise));
    }

    /// One fault can change many outputs, so this looks first at those that are nearest to a cause.
    fn promise_broken_by(&self, step: &Step, predicted: &Step) -> Promise {
        if step.disconnects != predicted.disconnects {
            return Promise::Liveness;
        }
        match first_difference(&step.events, &predicted.events) {
            Some(Event::Failed(_) | Event::Lost(_)) => return Promise::RootCause,
            Some(Event::SyncPoint(_)) => return Promise::SyncPoints,
            Some(_) => return Promise::Rounds,
            None => {}
        }
        if let Some((call, _)) = first_difference(&step.replies, &predicted.replies) {
            let is_answered = predicted.replies.iter().any(|(id, _)| id == call);
            if !is_answered && !self.model.is_waiting(*call) {
                // That call had ended, so the rules must have kept its waiter.
                return Promise::NothingLeft;
            }
            return self
                .calls
                .get(call)
                .map_or(Promise::OneOutcome, |(_, promise)| *promise);
        }
        let notices = [notices_in(step), notices_in(predicted)];
        let [failures, predicted_failures] = notices.each_ref().map(|notices| {
            Vec::from_iter(notices.iter().filter_map(|notice| notice.failure.as_ref()))
        });
        let [agreements, predicted_agreements] = notices.each_ref().map(|notices| {
            let agreements = notices.iter().map(|notice| notice.agreement);
            Vec::from_iter(agreements.filter(|agreement| agreement.notices > 0))
        });
        if failures != predicted_failures || matches!(step.response, Some(Response::RootCause(_))) {
            Promise::RootCause
        } else if agreements != predicted_agreements {
            Promise::SyncPoints
        } else {
            Promise::Liveness
        }
    }

    fn check_next_tick(&self, now: Time, is_tick: bool) {
        let (asked, due) = (self.next_tick, self.model.tick_due());
        ensure!(
            Promise::Liveness,
            !is_tick || asked == due,
            "the tick at {now:?} asked for the next at {asked:?}, and not at {due:?}"
        );
        if let Some(deadline) = self.model.next_deadline() {
            ensure!(
                Promise::Liveness,
                asked <= deadline.max(now),
                "at {now:?} the next tick is at {asked:?}, after the deadline at {deadline:?}"
            );
        }
    }

    /// A tight store has room for two and a half large values. The model counts only those, which
    /// predicts each refusal exactly so long as all else takes less than the spare half.
    fn check_memory(&self) {
        if self.config.limits.store_bytes < 3 * LARGE as u64 {
            let (used, large) = (self.budget().used(), self.model.large_bytes());
            ensure!(
                Promise::NothingLeft,
                (large..large + LARGE as u64 / 2).contains(&used),
                "{used} bytes are charged, while large values take {large}"
            );
        }
    }

    /// Checks for leaks, once every client has gone.
    pub fn finish(self, now: Time) {
        let left = self.state.leftovers();
        ensure!(
            Promise::NothingLeft,
            left.is_empty(),
            "the rules still hold {left:?}"
        );
        let (keys, expected) = (self.state.snapshot(now).keys, self.model.key_count());
        ensure!(
            Promise::NothingLeft,
            keys == expected,
            "{keys} keys are left, and not {expected}"
        );
        let budget = self.budget().clone();
        drop(self.state);
        let used = budget.used();
        ensure!(Promise::NothingLeft, used == 0, "{used} bytes stay charged");
    }
}

fn first_difference<'a, T: PartialEq>(one: &'a [T], other: &'a [T]) -> Option<&'a T> {
    let lacking = other.iter().find(|item| !one.contains(item));
    lacking.or(one.iter().find(|item| !other.contains(item)))
}

fn notices_in(step: &Step) -> Vec<&Notice> {
    let mut notices = Vec::from_iter(step.notices.iter().map(|(_, notice)| notice));
    match &step.response {
        Some(Response::Heartbeat(notice)) => notices.push(notice),
        Some(Response::Heartbeats(several)) => notices.extend(several),
        _ => {}
    }
    notices
}

fn describe(input: &Input) -> String {
    let from = |client: &ClientId, attempt: &u64| format!("client {client}, attempt {attempt}");
    match input {
        Input::Tick => "tick".into(),
        Input::Attach { hello, .. } => format!("{hello:?}"),
        Input::ControlClosed { client, attempt } => format!("{}: close", from(client, attempt)),
        Input::ControlBroken { client, attempt } => format!("{}: reset", from(client, attempt)),
        Input::Heartbeat {
            client,
            attempt,
            heartbeat,
        } => format!("{}: {heartbeat:?}", from(client, attempt)),
        Input::Heartbeats { senders, heartbeat } => format!("{senders:?}: {heartbeat:?}"),
        Input::Requests { callers, request } => format!("{callers:?}: {request:?}"),
        Input::Request {
            call,
            sequence,
            request,
            payload,
        } => {
            let length = payload.as_ref().map(|payload| payload.bytes.len());
            format!("{call:?} #{sequence}: {request:?}, payload {length:?}")
        }
        Input::ProcessExited {
            rank,
            since_generation,
            ..
        } => format!("rank {rank} exited, having started after generation {since_generation}"),
        Input::ShowProcess { rank, pid } => format!("rank {rank} has the process {pid:?}"),
        Input::Abort { .. } => "abort".into(),
        Input::Evict { rank, .. } => format!("evict rank {rank}"),
        Input::Preempt => "preempt".into(),
        Input::Refused { host, .. } => format!("refuse {host}"),
        Input::ProbeMembers => "probe".into(),
        Input::EndBursts => "end the bursts".into(),
        Input::RelayLost {
            host,
            silence,
            controls,
        } => format!("the relay on {host}, silent for {silence:?}, is lost with {controls:?}"),
        Input::Stop => "stop".into(),
    }
}
