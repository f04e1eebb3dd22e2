//! Virtual time and the network: the events of a run, in their order.

mod faults;
mod links;
mod outages;
mod relay_faults;
mod relayed;
mod relays;
mod server;

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use rand::{RngExt, SeedableRng};

use self::links::{Frame, Lane, Links};
use self::outages::Memo;
use self::relay_faults::{Gentle, random_relays};
use self::relayed::Relayed;
use self::relays::Relay;
use super::checker::Checker;
use super::coverage::Coverage;
use super::disk::Disk;
use super::history::History;
use super::outcome::Outcome;
use super::process::{Call, Process, ToClient, ToServer};
use super::workload::{LOCKS, one_in, pick, random_config};
use super::{Promise, Random, ensure, has_relays, ms, recovery_timeout};
use crate::front::link::LinkId;
use crate::limits::Limits;
use crate::protocol::Request;
use crate::state::{CallId, ClientId, Config, Input, Time};

const FAULTS_END: Time = Duration::from_millis(6500);
const WORK_ENDS: Time = Duration::from_secs(8);
const ALL_IS_OVER: Time = Duration::from_secs(30);

/// A client, and the attempt number of one of its connections.
type Connection = (ClientId, u64);

enum Event {
    Fault,
    Start(Option<u32>),
    Act(ClientId),
    ToClient(Connection, Box<ToClient>),
    ToServer(Connection, ToServer),
    /// From an operator, a launcher or a stranger, none of whom acts on the response.
    Outside(Box<Input>),
    /// Of the coordinator, after a crash.
    Restart,
    Reconnect(ClientId),
    ToRelay(Connection, ToServer),
    Frame(Lane),
    RelayTimer(usize),
    /// That of a link's upper end.
    LinkTimer(LinkId),
    /// The clients behind this relay have waited for it for long enough.
    GiveUp(usize),
}

/// One thing that the server does, at once or when the disk has caught up.
enum Effect {
    Reply {
        route: Route,
        outcome: Outcome,
        is_resend: bool,
    },
    Send(Connection, ToClient),
    Post(LinkId, Frame),
    Formed(u64),
}

/// What the server's threads know of one client.
#[derive(Default)]
struct Peer {
    session_id: u64,
    control: u64,
    /// The last generation that had formed when its process was started.
    since_generation: u64,
    /// Until then the network holds back all that it sends or is sent, while it runs on.
    cut_off_until: Time,
    /// Its connections up to this one were to a coordinator that has crashed.
    lost_attempts: u64,
    /// The relay that it connects to.
    relay: Option<usize>,
}

/// The newest request in a slot.
#[derive(Clone)]
struct Route {
    call: Rc<Call>,
    /// That of its client when it came.
    session_id: Option<u64>,
    /// Its attempt number, or for a client behind a relay its link.
    connection: u64,
    is_waiting: bool,
    has_outlasted_crash: bool,
}

pub struct World<'a> {
    config: Config,
    random: Random,
    script: u64,
    now: Time,
    /// By time, and then in the order in which they were scheduled.
    events: BTreeMap<(Time, u64), Event>,
    serial: u64,
    /// When the last message on each connection arrives, which keeps a connection in order.
    last_arrivals: BTreeMap<Connection, Time>,
    /// The longest time between two faults, in milliseconds.
    calm: u64,
    coordinator_paused_until: Time,
    has_stopped: bool,
    generation: u64,
    processes: BTreeMap<ClientId, Process>,
    peers: BTreeMap<ClientId, Peer>,
    routes: BTreeMap<CallId, Route>,
    checker: Checker,
    disk: Option<Disk<Vec<Effect>, Memo>>,
    /// When a commit next begins or lands.
    next_commit: Time,
    is_down: bool,
    relays: Vec<Relay>,
    links: Links,
    relayed: Relayed,
    gentle: Option<Gentle>,
    history: History,
    coverage: &'a mut Coverage,
}

impl World<'_> {
    pub fn new(seed: u64, coverage: &mut Coverage) -> World<'_> {
        let mut random = Random::seed_from_u64(seed);
        let mut config = random_config(&mut random);
        config.may_have_predecessor = seed % 7 == 5;
        config.recovery_timeout = recovery_timeout(seed);
        let has_disk = !config.recovery_timeout.is_zero();
        if has_disk {
            // The model finds what takes room by who holds it, which its saved copies would upset.
            config.limits.store_bytes = Limits::default().store_bytes;
        }
        let mut checker = Checker::new(config.clone());
        let memo = Memo {
            checkpoint: checker.checkpoint(),
            routes: BTreeMap::new(),
        };
        let (mut relays, mut gentle) = (Vec::new(), None);
        if has_relays(seed) {
            relays = random_relays(&mut random);
            gentle = one_in(&mut random, 3).then(Gentle::default);
        }
        World {
            script: random.random(),
            now: Time::ZERO,
            events: BTreeMap::new(),
            serial: 0,
            last_arrivals: BTreeMap::new(),
            calm: pick(&mut random, &[120, 300, 700]),
            coordinator_paused_until: Time::ZERO,
            has_stopped: false,
            generation: 0,
            processes: BTreeMap::new(),
            peers: BTreeMap::new(),
            routes: BTreeMap::new(),
            disk: has_disk.then(|| Disk::create(checker.state_mut(), memo)),
            next_commit: Time::MAX,
            is_down: false,
            relays,
            links: Links::default(),
            relayed: Relayed::default(),
            gentle,
            checker,
            history: History::default(),
            coverage,
            config,
            random,
        }
    }

    /// Returns a number that depends on every random choice of the run.
    pub fn run(mut self) -> u64 {
        self.schedule(ms(100), Event::Fault);
        (0..self.relays.len()).for_each(|relay| self.tend(relay));
        self.start_soon(None);
        for rank in 0..self.config.layout.size() {
            self.start_soon(Some(rank));
        }
        while self.now < ALL_IS_OVER && !self.is_at_rest() {
            self.advance();
            self.crash_now_and_then();
        }
        let waiting = self.routes.values().filter(|route| route.is_waiting);
        let waiting = Vec::from_iter(waiting.map(|route| &route.call));
        ensure!(
            Promise::NothingLeft,
            waiting.is_empty() && self.processes.is_empty() && self.checker.is_at_rest(),
            "the clients {:?} never exited, and these calls never ended: {waiting:?}",
            self.processes.keys()
        );
        self.finish_relays();
        self.checker.finish(self.now);
        self.random.random()
    }

    fn is_at_rest(&self) -> bool {
        // Relays go on pinging for ever.
        let is_timer = |event: &Event| matches!(event, Event::RelayTimer(_) | Event::LinkTimer(_));
        self.events.values().all(is_timer)
            && self.next_commit == Time::MAX
            && self.checker.is_at_rest()
            && self.are_relays_up_to_date()
    }

    /// Whether anything but a relay or its link may fail now.
    fn has_faults(&self) -> bool {
        self.now < FAULTS_END && self.gentle.is_none()
    }

    fn advance(&mut self) {
        let tick = match self.is_down {
            true => Time::MAX,
            false => self.checker.next_tick().max(self.coordinator_paused_until),
        };
        let next = self.events.first_key_value().map(|((at, _), _)| *at);
        let commit = self.next_commit.max(self.coordinator_paused_until);
        if commit < tick && next.is_none_or(|at| commit < at) {
            self.now = self.now.max(commit);
            return self.commit();
        }
        // When they are due together, as after a pause, the staleness thread may run first or not.
        if next.is_none_or(|at| tick < at || (tick == at && self.random.random())) {
            self.now = self.now.max(tick);
            self.apply(Input::Tick);
        } else if let Some(((at, _), event)) = self.events.pop_first() {
            self.now = at;
            self.handle(event);
        }
    }

    fn schedule(&mut self, at: Time, event: Event) {
        self.serial += 1;
        self.events.insert((at, self.serial), event);
    }

    fn after(&mut self, millis: Range<u64>) -> Time {
        self.now + ms(self.random.random_range(millis))
    }

    fn start_soon(&mut self, rank: Option<u32>) {
        let at = self.after(1..400);
        self.schedule(at, Event::Start(rank));
    }

    fn transmit(&mut self, connection: Connection, event: Event) {
        let is_delayed = self.has_faults() && one_in(&mut self.random, 60);
        let arrival = self.after(if is_delayed { 20..600 } else { 1..8 });
        let arrival = arrival.max(self.peers[&connection.0].cut_off_until);
        let last = self.last_arrivals.entry(connection).or_default();
        *last = arrival.max(*last);
        let at = *last;
        self.schedule(at, event);
    }

    fn send(&mut self, connection: Connection, message: ToClient) {
        if !self.is_lost(connection) {
            self.transmit(connection, Event::ToClient(connection, message.into()));
        }
    }

    fn is_lost(&self, (client, attempt): Connection) -> bool {
        self.is_down || attempt <= self.peers[&client].lost_attempts
    }

    fn handle(&mut self, event: Event) {
        let paused_until = match &event {
            Event::ToServer(..) | Event::Outside(_) => self.coordinator_paused_until,
            Event::Frame(Lane {
                link,
                is_upward: true,
                ..
            })
            | Event::LinkTimer(link)
                if self.upstream_of(*link).is_none() =>
            {
                self.coordinator_paused_until
            }
            Event::Act(id) | Event::Reconnect(id) | Event::ToClient((id, _), _) => {
                match self.processes.get(id) {
                    Some(process) => process.paused_until,
                    None => return,
                }
            }
            _ => Time::ZERO,
        };
        if paused_until > self.now {
            return self.schedule(paused_until, event);
        }
        match event {
            Event::Fault if self.now < FAULTS_END => {
                if self.has_faults() {
                    self.inject_fault();
                    self.cut_off_a_holder();
                }
                self.inject_relay_fault();
                let at = self.after(1..self.calm);
                self.schedule(at, Event::Fault);
            }
            Event::Start(rank) if self.now < WORK_ENDS && !self.has_stopped => self.start(rank),
            Event::Fault | Event::Start(_) => {}
            Event::Act(id) => {
                let process = self.processes.get_mut(&id).unwrap();
                if self.now >= WORK_ENDS {
                    let leaves = one_in(&mut self.random, 5);
                    process.finish(if leaves {
                        Request::Leave
                    } else {
                        Request::Shutdown
                    });
                }
                process.now = self.now;
                process.act(self.now);
                self.flush(id);
                let at = self.after(30..220);
                self.schedule(at, Event::Act(id));
            }
            Event::ToClient((id, attempt), message) => {
                let process = self.processes.get_mut(&id).unwrap();
                process.now = self.now;
                process.receive(attempt, *message, &mut self.history);
                // Trust begins only with a message, which may be an old grant or an old echo.
                for lock in LOCKS {
                    let trusting = self.trusting(lock);
                    ensure!(
                        Promise::Locks,
                        trusting.len() < 2,
                        "{trusting:?} all trust the lock {lock}"
                    );
                }
                self.flush(id);
            }
            Event::Restart => self.restart(),
            Event::Reconnect(id) => {
                self.processes.get_mut(&id).unwrap().reconnect();
                self.flush(id);
            }
            Event::ToServer(connection, _) if self.is_lost(connection) => {}
            Event::Outside(_) if self.is_down => {}
            Event::ToServer(connection, message) => self.serve(connection, message),
            Event::Outside(input) => _ = self.apply(*input),
            Event::ToRelay(connection, message) => self.take_from_client(connection, message),
            Event::Frame(lane) => self.deliver(lane),
            Event::RelayTimer(relay) => self.tend(relay),
            Event::LinkTimer(link) => self.check_silence(link),
            Event::GiveUp(relay) => self.give_up_on(relay),
        }
    }

    fn trusting(&self, lock: &str) -> Vec<ClientId> {
        let mut clients = Vec::from_iter(self.processes.keys().copied());
        clients.retain(|client| self.processes[client].trusts(lock, self.now));
        clients
    }

    fn start(&mut self, rank: Option<u32>) {
        // Incarnations are random, so no rule may count on their order.
        let id = self.random.random_range(1..10) * 1000 + self.peers.len() as u64;
        let process = Process::new(&self.config, self.script, id, rank);
        self.processes.insert(id, process);
        let peer = Peer {
            since_generation: self.generation,
            relay: self.choose_relay(),
            ..Peer::default()
        };
        self.peers.insert(id, peer);
        self.schedule(self.now, Event::Act(id));
    }

    /// Sends what a process has written, and restarts it if it has exited.
    fn flush(&mut self, id: ClientId) {
        let process = self.processes.get_mut(&id).unwrap();
        let (has_exited, rank) = (process.has_exited, process.rank);
        for (attempt, message) in std::mem::take(&mut process.outbox) {
            let event = match self.peers[&id].relay {
                Some(_) => Event::ToRelay((id, attempt), message),
                None => Event::ToServer((id, attempt), message),
            };
            self.transmit((id, attempt), event);
        }
        if has_exited {
            self.processes.remove(&id);
            // A duplicate that was turned away does not come back.
            if self.processes.values().all(|other| other.rank != rank) {
                self.start_soon(rank);
            }
        }
    }
}
