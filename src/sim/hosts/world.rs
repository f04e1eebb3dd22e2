//! Virtual time, the coordinator, the machines and their faults.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use rand::{RngExt, SeedableRng};

use super::checker::{Checker, Fault};
use super::client::DELAY_MS;
use super::hello;
use super::host::Host;
use super::network::{Delivery, Network};
use super::task::{Habit, Program};
use super::{Surroundings, TURN, settings};
use crate::protocol::Request;
use crate::protocol::hosts::{Offer, Policy, Report};
use crate::sim::disk::Disk;
use crate::sim::workload::{one_in, pick};
use crate::sim::{HEARTBEAT_TIMEOUT, Promise, Random, ensure, ms, recovery_timeout};
use crate::state::{CallId, ClientId, Config, Event, Input, Response, State, Time};
use crate::status::HostStatus;

const FAULTS_END: Time = Duration::from_secs(7);
const ALL_IS_OVER: Time = Duration::from_secs(60);

struct Machine {
    offer: Offer,
    starts_at: Option<Time>,
    host: Option<Host>,
    frozen_until: Time,
    /// Its tasks crash again and again while faults last.
    is_bad: bool,
}

/// One thing that the server does, at once or when the disk has caught up.
enum Effect {
    Deliver(ClientId, Delivery),
    Announce(Event),
    /// The generation and its hosts, as they were when something happened to them.
    Show(u64, Vec<HostStatus>),
}

pub struct World {
    around: Surroundings,
    config: Config,
    state: State,
    /// It remembers the `sequences`.
    disk: Option<Disk<Vec<Effect>, BTreeMap<CallId, u64>>>,
    /// When the commit that is on its way lands.
    lands_at: Time,
    down_until: Option<Time>,
    /// That of each slot's latest request, which a reply is for.
    sequences: BTreeMap<CallId, u64>,
    next_tick: Time,
    paused_until: Time,
    machines: Vec<Machine>,
    /// The kinds that this run has, and one in how many turns has one.
    faults: Vec<Fault>,
    rarity: u32,
    has_one_fault: bool,
    /// When the host that holds the coordinator gets SIGTERM, which chance alone would seldom send it.
    preempt_at: Option<Time>,
    is_traced: bool,
}

impl World {
    pub fn new(seed: u64) -> World {
        let mut random = Random::seed_from_u64(seed);
        let min_hosts = random.random_range(1..=2);
        let policy = Policy {
            settle: ms(300),
            max_restarts: [0, 2, 5, u64::MAX][random.random_range(0..4)],
            connect_timeout: ms(4000),
            preempt_grace: ms(1500),
            preempt_status: one_in(&mut random, 3).then_some(75),
            ..Policy::new(min_hosts, min_hosts + random.random_range(0..=2))
        };
        let habits = [
            Habit::Stops,
            Habit::Stops,
            Habit::SavesAndGoesOn,
            Habit::Ignores,
            Habit::IsNoAgent,
        ];
        let habit = habits[random.random_range(0..habits.len())];
        let is_recoverable = habit != Habit::IsNoAgent && one_in(&mut random, 3);
        let program = Program {
            habit,
            is_recoverable,
        };
        let has_holder = one_in(&mut random, 2);
        let machine = |place: usize| {
            let is_late = place >= min_hosts && one_in(&mut random, 2);
            let (name, tasks) = (format!("n{place}"), random.random_range(1..=2));
            let offer = match is_recoverable || !one_in(&mut random, 4) {
                true => Offer::of_jobs(name, vec![("worker".to_owned(), tasks)]),
                false => Offer::new(name, tasks),
            };
            Machine {
                offer: Offer {
                    order: one_in(&mut random, 3).then_some(place),
                    holds_coordinator: has_holder && place == 0,
                    ..offer
                },
                starts_at: Some(ms(random.random_range(0..if is_late { 4000 } else { 200 }))),
                host: None,
                frozen_until: Time::ZERO,
                is_bad: one_in(&mut random, 12),
            }
        };
        let machines = Vec::from_iter((0..policy.max_hosts + seed as usize % 3).map(machine));
        // The culprit is known only when there is one fault, which is rare among many kinds.
        let has_one_fault = !is_recoverable && one_in(&mut random, 4);
        let mut faults = match has_one_fault {
            true => vec![pick(&mut random, &[Fault::Freeze, Fault::Partition])],
            false => Vec::from_iter(Fault::ALL.into_iter().filter(|_| one_in(&mut random, 3))),
        };
        faults.extend(is_recoverable.then_some(Fault::Crash));
        let is_traced = std::env::var_os("SIMULATION_TRACE").is_some();
        if is_traced {
            println!("{policy:?} {program:?}");
        }
        let config = Config {
            recovery_timeout: recovery_timeout(seed),
            recoverable: Vec::from_iter(is_recoverable.then(|| "worker".to_owned())),
            ..settings(policy.clone())
        };
        let has_disk = !config.recovery_timeout.is_zero();
        let mut state = State::new(config.clone());
        let disk = has_disk.then(|| {
            state.start_saving();
            Disk::create(&mut state, BTreeMap::new())
        });
        World {
            rarity: [15, 50, 150][random.random_range(0..3)],
            preempt_at: (has_holder && one_in(&mut random, 5))
                .then(|| ms(random.random_range(0..2000))),
            around: Surroundings {
                now: Time::ZERO,
                network: Network::new(state.budget().clone()),
                checker: Checker::new(policy, program),
                program,
                has_disk,
                steps: random.random_range(3..25),
                saved_steps: 0,
                random,
            },
            config,
            state,
            disk,
            lands_at: Time::ZERO,
            down_until: None,
            sequences: BTreeMap::new(),
            next_tick: Time::ZERO,
            paused_until: Time::ZERO,
            machines,
            faults,
            has_one_fault,
            is_traced,
        }
    }

    /// Returns the cases that it has reached.
    pub fn run(mut self) -> BTreeSet<&'static str> {
        while !self.is_over() {
            ensure!(
                Promise::Hosts,
                self.around.now < ALL_IS_OVER,
                "the job has not ended: {:?}",
                self.state.waits(self.around.now, Duration::ZERO)
            );
            self.around.now += TURN;
            if self.around.now < FAULTS_END {
                self.cause_faults();
            }
            self.run_machines();
            self.run_coordinator();
        }
        let end = self
            .around
            .now
            .max(self.paused_until)
            .max(self.down_until.unwrap_or_default())
            + 8 * HEARTBEAT_TIMEOUT;
        while self.around.now < end
            && (self.down_until.is_some()
                || self.state.next_deadline() != Time::MAX
                || !self.state.sessions().clients().is_empty())
        {
            self.around.now += 5 * TURN;
            self.run_coordinator();
        }
        let left = self.state.leftovers();
        let has_hosts = self.state.hosts().is_some_and(|hosts| !hosts.is_empty());
        let sessions = self.state.sessions();
        let mut known = sessions
            .clients()
            .into_iter()
            .filter_map(|it| sessions.get(it));
        let has_deadline =
            self.state.next_deadline() != Time::MAX || !known.all(|it| it.has_expired());
        let is_clean = left.is_empty() && !has_hosts && !has_deadline;
        ensure!(
            Promise::NothingLeft,
            is_clean,
            "a host, a deadline or {left:?} is left"
        );
        self.around.checker.finish()
    }

    fn is_over(&self) -> bool {
        let checker = &self.around.checker;
        let is_late = self.around.now > FAULTS_END + ms(3000);
        let never_began = is_late && !checker.has_job_begun();
        (checker.has_job_ended() || never_began) && self.machines.iter().all(|it| it.host.is_none())
    }

    fn run_machines(&mut self) {
        let around = &mut self.around;
        for (place, machine) in self.machines.iter_mut().enumerate() {
            if around.now < machine.frozen_until {
                continue;
            }
            // A host that came after the end would begin another job.
            if machine.starts_at.take_if(|at| *at <= around.now).is_some()
                && !around.checker.has_job_ended()
            {
                machine.host = Some(Host::start(around, place, machine.offer.clone()));
            }
            if let Some(host) = machine.host.as_mut().filter(|host| !host.has_exited) {
                host.act(around);
            }
            machine.host.take_if(|host| host.has_exited);
        }
    }

    fn run_coordinator(&mut self) {
        if self.around.now < self.paused_until {
            return;
        }
        let now = self.around.now;
        if self.down_until.take_if(|end| *end <= now).is_some() {
            self.restart();
        }
        if self.down_until.is_none() && now >= self.next_tick {
            self.apply(Input::Tick);
        }
        for (client, input) in self.around.network.arrivals(now) {
            self.use_disk();
            if self.down_until.is_some() {
                break;
            }
            if self.would_begin_another_job(&input) {
                let refusal = Response::Refusal(crate::state::forgotten());
                self.deliver(client, Delivery::Response(refusal));
            } else {
                self.serve(client, input);
            }
        }
        self.use_disk();
    }

    fn serve(&mut self, client: ClientId, input: Input) {
        let is_new_session =
            matches!(&input, Input::Attach { hello, .. } if hello.resume.is_none());
        let Some(mut response) = self.apply(input) else {
            return;
        };
        match (&mut self.disk, &mut response) {
            (Some(disk), Response::Welcome(_)) if is_new_session => {
                let welcome = Effect::Deliver(client, Delivery::Response(response));
                return disk.hold_welcome(vec![welcome]);
            }
            (Some(disk), Response::Heartbeat(news)) if disk.lacks_news(&self.state) => {
                news.agreement = Default::default();
                news.failure = None;
            }
            _ => {}
        }
        self.deliver(client, Delivery::Response(response));
    }

    /// Between any two steps the coordinator may crash, or a commit may land or begin.
    fn use_disk(&mut self) {
        let Some(disk) = self.disk.as_mut().filter(|_| self.down_until.is_none()) else {
            return;
        };
        let (now, random) = (self.around.now, &mut self.around.random);
        if now < FAULTS_END && one_in(random, 200) {
            let is_long = one_in(random, 3);
            let end = now + ms(random.random_range(if is_long { 2000..5000 } else { 0..400 }));
            let checker = &mut self.around.checker;
            checker.reach_if(disk.is_behind(&self.state), "a crash that loses changes");
            checker.reach_if(is_long, "an outage longer than a lease");
            checker.coordinator_delayed(now..end);
            if self.is_traced {
                println!("{now:?} the coordinator crashes, until {end:?}");
            }
            disk.crash();
            self.down_until = Some(end);
        } else if disk.is_committing() {
            if now >= self.lands_at {
                for effects in disk.land() {
                    self.perform(effects);
                }
            }
        } else if disk.is_awaited(&self.state)
            || self.state.has_writes_due_soon() && one_in(random, 10)
        {
            disk.begin_commit(&mut self.state, self.sequences.clone());
            self.lands_at = now + ms(random.random_range(0..40));
        }
    }

    fn restart(&mut self) {
        let (disk, now) = (self.disk.as_ref().unwrap(), self.around.now);
        self.state = disk.restore(self.config.clone(), &[], now);
        self.sequences = disk.memo().clone();
        self.next_tick = now;
        let random = &mut self.around.random;
        self.around
            .network
            .hang_up_all(|| now + ms(random.random_range(0..200)));
    }

    /// A run has one job, so no host may enlist that would begin the next. The reference model has several.
    fn would_begin_another_job(&self, input: &Input) -> bool {
        let hosts = self.state.hosts();
        matches!(
            input,
            Input::Request {
                request: Request::Enlist { .. } | Request::EnlistJobs { .. },
                ..
            }
        ) && hosts.is_some_and(|hosts| hosts.has_ended() && (hosts.is_empty() || !hosts.is_held()))
    }

    fn deliver(&mut self, client: ClientId, delivery: Delivery) {
        let due = self.around.now + ms(self.around.random.random_range(0..=DELAY_MS));
        self.around.network.deliver(client, due, delivery);
    }

    fn apply(&mut self, input: Input) -> Option<Response> {
        let now = self.around.now;
        if let Input::Request {
            call,
            sequence,
            request,
            ..
        } = &input
        {
            self.sequences.insert(*call, *sequence);
            if self.is_traced {
                println!("{now:?} client {} asks {request:?}", call.client);
            }
        }
        let output = self.state.apply(now, input);
        self.next_tick = output.next_tick.unwrap_or(self.next_tick);
        let mut effects = Vec::new();
        for (call, answer) in output.replies {
            effects.push(Effect::Deliver(
                call.client,
                Delivery::Reply(self.sequences[&call], answer),
            ));
        }
        for (client, notice) in output.notices {
            effects.push(Effect::Deliver(
                client,
                Delivery::Response(Response::Heartbeat(notice)),
            ));
        }
        for client in output.disconnects {
            effects.push(Effect::Deliver(client, Delivery::Hangup));
        }
        for event in output.events {
            if self.is_traced {
                println!("{now:?} {event:?}");
            }
            effects.push(match (event, &self.state.hosts()) {
                (Event::Hosts(_), Some(hosts)) => {
                    Effect::Show(hosts.generation(), hosts.statuses())
                }
                (event, _) => Effect::Announce(event),
            });
        }
        let ready = match &mut self.disk {
            Some(disk) => disk.hold(&self.state, effects),
            None => Some(effects),
        };
        self.perform(ready.unwrap_or_default());
        output.response
    }

    fn perform(&mut self, effects: Vec<Effect>) {
        for effect in effects {
            let checker = &mut self.around.checker;
            match effect {
                Effect::Deliver(client, delivery) => self.deliver(client, delivery),
                Effect::Announce(Event::JobEnded(_)) => checker.job_ended(),
                Effect::Announce(Event::Ended(Err(_))) => checker.generation_failed(),
                Effect::Announce(Event::SyncPoint { .. }) => checker.sync_point_agreed(),
                Effect::Announce(_) => {}
                Effect::Show(generation, hosts) => {
                    checker.status_shown(self.around.now, generation, &hosts)
                }
            }
        }
    }

    fn cause_faults(&mut self) {
        if self
            .preempt_at
            .take_if(|at| *at <= self.around.now)
            .is_some()
        {
            self.cause(Fault::Sigterm, 0);
        }
        for place in 0..self.machines.len() {
            if self.machines[place].is_bad && one_in(&mut self.around.random, 30) {
                self.cause(Fault::Crash, place);
            }
        }
        let random = &mut self.around.random;
        if !self.faults.is_empty() && one_in(random, self.rarity) {
            let fault = self.faults[random.random_range(0..self.faults.len())];
            let place = random.random_range(0..self.machines.len());
            self.cause(fault, place);
        }
    }

    fn cause(&mut self, mut fault: Fault, place: usize) {
        let (around, machine) = (&mut self.around, &mut self.machines[place]);
        let now = around.now;
        let longest = if one_in(&mut around.random, 2) {
            600
        } else {
            8000
        };
        let until = now + ms(around.random.random_range(0..longest));
        let is_awake = now >= machine.frozen_until && now >= self.paused_until;
        let Some(host) = machine
            .host
            .as_mut()
            .filter(|host| is_awake && !host.has_exited)
        else {
            return;
        };
        let is_holder = machine.offer.holds_coordinator;
        match fault {
            Fault::Kill | Fault::Freeze | Fault::Stop | Fault::Partition if is_holder => return,
            Fault::Pause | Fault::Drain | Fault::Abort if self.down_until.is_some() => return,
            Fault::Kill => {
                host.kill(around);
                machine.starts_at = one_in(&mut around.random, 2).then_some(until);
            }
            Fault::Freeze => machine.frozen_until = until,
            Fault::Stop => host.stopped_until = until,
            Fault::Partition => {
                around.network.partition(place, until);
                if one_in(&mut around.random, 3) && self.down_until.is_none() {
                    let close = host.client.half_close();
                    host.cut_connections(around);
                    self.apply(close);
                }
            }
            Fault::Cut => host.cut_connections(around),
            Fault::Crash => host.crash_a_task(around),
            Fault::Unfit => host.unfit_until = until,
            Fault::Sigterm => host.signal(around, Report::Terminated),
            Fault::CtrlC => host.signal(around, Report::Interrupted),
            Fault::Pause => self.paused_until = until,
            Fault::Drain => {}
            Fault::Abort if one_in(&mut around.random, 2) => return,
            Fault::Abort => {
                _ = self.apply(Input::Abort {
                    message: "enough".into(),
                })
            }
            Fault::Preempt => unreachable!("only a signal to the coordinator's host is one"),
        }
        match fault {
            Fault::Sigterm if is_holder => fault = Fault::Preempt,
            Fault::CtrlC if is_holder => fault = Fault::Abort,
            _ => {}
        }
        if self.is_traced {
            println!("{now:?} {fault:?} on n{place}, until {until:?} if it lasts");
        }
        if self.has_one_fault {
            self.faults.clear();
        }
        self.around.checker.fault_caused(fault, place, now..until);
        // It may start a generation at once, so the checker hears of it first.
        if fault == Fault::Drain {
            self.drain(place);
        }
    }

    fn drain(&mut self, place: usize) {
        let client = self.around.network.open(place);
        self.apply(Input::Attach {
            hello: hello(client, None),
            reached_at: None,
        });
        self.apply(Input::Request {
            call: CallId { client, slot: 0 },
            sequence: 1,
            request: Request::Drain {
                host: format!("n{place}"),
            },
            payload: Ok(self.around.network.empty_payload()),
        });
    }
}
