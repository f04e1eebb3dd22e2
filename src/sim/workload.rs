//! The settings of a run, and the requests that its processes make.

use std::time::Duration;

use rand::{RngExt, SeedableRng};

use super::process::SPARE_SLOT;
use super::{Random, config, layout, ms};
use crate::cluster::ranks::RankSet;
use crate::cluster::task::TaskId;
use crate::cluster::topology::Device;
use crate::error::Code;
use crate::protocol::{Element, Operation, Reduction, Request, Scope, WriteMode, encode};
use crate::state::{Config, Time};

/// A key that is only ever incremented by one, so that a client can see a gap.
pub const COUNTER: &str = "keep/count";
/// The locks that can be had.
pub const LOCKS: [&str; 2] = ["a", "q"];
/// The size of a large value, beside which the coordinator's bookkeeping is small.
pub const LARGE: usize = 128 << 10;
/// All tasks try the same round in each period of this length.
const TURN: Duration = Duration::from_millis(300);

pub fn pick<T: Clone>(random: &mut Random, choices: &[T]) -> T {
    choices[random.random_range(0..choices.len())].clone()
}

pub fn one_in(random: &mut Random, count: u32) -> bool {
    random.random_ratio(1, count)
}

pub fn turn_at(now: Time) -> u64 {
    (now.as_millis() / TURN.as_millis()) as u64
}

pub fn random_config(random: &mut Random) -> Config {
    let jobs: [&[_]; 6] = [
        &[("worker", 2)],
        &[("worker", 3)],
        &[("worker", 4)],
        &[("ps", 1), ("worker", 2)],
        &[("ps", 2), ("worker", 2)],
        &[("chief", 1), ("ps", 1), ("worker", 1)],
    ];
    let mut config = config(layout(pick(random, &jobs)));
    for (job, _) in config.layout.counts() {
        if random.random() {
            config.recoverable.push(job);
        }
    }
    config.wait_for_all = !one_in(random, 5);
    config.single_generation = one_in(random, 20);
    config.devices_timeout = one_in(random, 4).then_some(ms(200));
    if one_in(random, 12) {
        config.shutdown_timeout = Duration::ZERO;
    }
    config.limits.calls_in_flight = SPARE_SLOT as usize;
    if one_in(random, 4) {
        config.limits.value_bytes = LARGE as u64 + 12;
        config.limits.store_bytes = 5 * LARGE as u64 / 2;
        config.limits.key_bytes = 16;
        config.limits.watch_bytes = random.random_range(130..400);
    }
    config
}

/// A request and its payload.
pub type Work = (Request, Vec<u8>);

/// Chooses one process's requests.
pub struct Workload {
    random: Random,
    /// The same in every process of a run, so that they choose the same rounds.
    script: u64,
    config: Config,
    client: u64,
    rank: Option<u32>,
    values: u64,
    /// The id and members of the latest live group.
    pub live_set: Option<(u64, Vec<u32>)>,
}

impl Workload {
    pub fn new(config: &Config, script: u64, client: u64, rank: Option<u32>) -> Workload {
        Workload {
            random: Random::seed_from_u64(script ^ client),
            script,
            config: config.clone(),
            client,
            rank,
            values: 0,
            live_set: None,
        }
    }

    fn one_in(&mut self, count: u32) -> bool {
        one_in(&mut self.random, count)
    }

    fn has_tight_limits(&self) -> bool {
        self.config.limits.value_bytes < 2 * LARGE as u64
    }

    fn timeout(&mut self) -> Duration {
        if self.one_in(25) {
            return Duration::MAX;
        }
        ms(pick(&mut self.random, &[0, 100, 300, 300, 700]))
    }

    /// Bytes that no other request of the run carries.
    fn unique(&mut self) -> Vec<u8> {
        self.values += 1;
        format!("{}/{};", self.client, self.values).into_bytes()
    }

    /// Unique bytes which, under tight limits, are sometimes large or too large.
    fn item(&mut self) -> Vec<u8> {
        let start = self.unique();
        if !self.has_tight_limits() || !self.one_in(6) {
            return start;
        }
        let mut item = vec![0; pick(&mut self.random, &[LARGE, LARGE, LARGE, LARGE + 13])];
        item[..start.len()].copy_from_slice(&start);
        item
    }

    fn value(&mut self) -> Vec<u8> {
        if self.one_in(3) {
            return pick(&mut self.random, &["1", "1", " 7\n", ""]).into();
        }
        self.item()
    }

    fn key(&mut self) -> String {
        let odd = ["/a//b/", "/", "sixteen-bytes-ok", "seventeen-bytes-x", "q"];
        let usual = ["a", "a", "a/b", "a/b", "a/c", "ab", "n", "keep/k"];
        let keys: &[_] = if self.one_in(12) { &odd } else { &usual };
        pick(&mut self.random, keys).into()
    }

    fn path(&mut self) -> String {
        pick(&mut self.random, &["", "/", "/", "a", "a/b", "keep"]).into()
    }

    fn queue(&mut self) -> String {
        pick(&mut self.random, &["q", "q", "/q/", "q/r", "keep/q"]).into()
    }

    /// Some of the tasks, and now and then a rank that does not exist.
    fn ranks(&mut self) -> RankSet {
        let end = self.config.layout.size() + u32::from(self.one_in(4));
        (0..end).filter(|_| self.random.random()).collect()
    }

    pub fn join(&mut self) -> Request {
        let stated = match self.random.random_range(0..20) {
            0 => Some(layout(&[("worker", 2)])),
            1 => Some(layout(&[("stranger", 1)])),
            2..8 => Some(self.config.layout.clone()),
            _ => None,
        };
        Request::Join {
            host: pick(&mut self.random, &["east", "west"]).into(),
            pid: self.client as u32 + 1000,
            stated,
            timeout: ms(pick(&mut self.random, &[300, 2500, 2500])),
        }
    }

    pub fn watch(&mut self) -> Request {
        if !self.has_tight_limits() && self.one_in(3) {
            return Request::WatchTasks;
        }
        Request::Watch { key: self.path() }
    }

    /// Some runs ask for locks all the time, so that holders fail while others wait. Others never do,
    /// so that their heartbeats are routine, and a relay merges them.
    pub fn wants_lock(&mut self) -> bool {
        match self.script % 5 {
            1 => self.one_in(3),
            2 => false,
            _ => self.one_in(40),
        }
    }

    /// Those runs also rest in every other second, since any request sends a relay's batch on its way.
    pub fn is_resting(&self, now: Time) -> bool {
        self.script % 5 == 2 && now.as_secs() % 2 == 1
    }

    pub fn lock(&mut self, ticket: u64) -> Request {
        let names = [
            "a",
            "a",
            "a",
            "a",
            "/a/",
            "q",
            "q",
            "/",
            "seventeen-bytes-x",
        ];
        let timeouts = [self.timeout(), ms(2500)];
        Request::Lock {
            name: pick(&mut self.random, &names).into(),
            ticket,
            host: "east".into(),
            pid: ticket as u32 % 10,
            timeout: pick(&mut self.random, &timeouts),
        }
    }

    /// The runs that keep to one queue often reserve its items.
    pub fn wants_item(&mut self) -> bool {
        self.script.is_multiple_of(6) && self.one_in(4)
    }

    pub fn reserve(&mut self, ticket: u64) -> Request {
        let timeout = self.timeout();
        Request::Reserve {
            queue: "q".into(),
            ticket,
            timeout: (!self.one_in(4)).then_some(timeout),
        }
    }

    pub fn store_call(&mut self) -> Work {
        use WriteMode::*;
        let (key, timeout) = (self.key(), self.timeout());
        // Some runs keep to one queue, so that items arrive while those who wait for them are cut off.
        if self.script.is_multiple_of(6) && !self.one_in(4) {
            let queue = "q".into();
            if self.one_in(3) {
                return (Request::Push { queue }, self.item());
            }
            if self.one_in(8) {
                let (keys, timeout) = ([queue].into_iter().collect(), Some(timeout));
                return (Request::KeysOrQueues { keys, timeout }, Vec::new());
            }
            return (Request::Pop { queue, timeout }, Vec::new());
        }
        // Others often meet, so that barriers fill while some of their waiters are cut off.
        if self.script % 6 == 1 && self.one_in(2) {
            let request = Request::Meet {
                name: pick(&mut self.random, &["m", "m", "m", "/m/", "m/n", "/"]).into(),
                count: pick(&mut self.random, &[2, 2, 2, 2, 2, 3, 3, 1, 0]),
                who: self.client.to_string(),
                timeout,
            };
            return (request, Vec::new());
        }
        let request = match self.random.random_range(0..29) {
            0..4 => {
                let mode = pick(&mut self.random, &[Set, Set, Insert, Update]);
                return (Request::Write { mode, key }, self.value());
            }
            4 => return (Request::Write { mode: Append, key }, self.item()),
            5..7 => return (Request::Write { mode: Claim, key }, self.value()),
            choice @ (7 | 24) => {
                let expected = pick(
                    &mut self.random,
                    &[None, Some(0), Some(1), Some(1), Some(40)],
                );
                let mut payload = vec![b'1'; usize::from(expected == Some(1))];
                payload.extend(self.unique());
                if choice == 7 {
                    return (Request::CompareAndSet { key, expected }, payload);
                }
                return (Request::CompareAndSwap { key, expected }, payload);
            }
            8 => {
                let values = [self.value(), self.value()];
                let extra = u32::from(self.one_in(12));
                let entries = vec![
                    (key, values[0].len() as u32),
                    (self.key(), values[1].len() as u32 + extra),
                ];
                return (Request::SetMany { entries }, values.concat());
            }
            9..12 => {
                return (
                    Request::Push {
                        queue: self.queue(),
                    },
                    self.item(),
                );
            }
            12..14 => Request::Pop {
                queue: self.queue(),
                timeout,
            },
            14 => Request::TryPop {
                queue: self.queue(),
            },
            15 => Request::QueueLength {
                queue: self.queue(),
            },
            16 => Request::Get { key, timeout },
            17 => {
                let count = self.random.random_range(0..4);
                let keys = (0..count).map(|_| self.key()).collect();
                Request::GetMany { keys, timeout }
            }
            18 => Request::TryGet { key },
            19 => Request::List {
                directory: self.path(),
            },
            20..23 => Request::Delete { key },
            23 => Request::Increment {
                key,
                amount: pick(&mut self.random, &[1, -3, i64::MAX]),
            },
            25 => {
                let count = self.random.random_range(0..3);
                let keys = (0..count).map(|_| self.key()).collect();
                let timeout = self.one_in(2).then_some(timeout);
                Request::Contains { keys, timeout }
            }
            26 => Request::ListKeys {
                directory: self.path(),
                count_only: self.one_in(2),
            },
            _ => Request::Increment {
                key: COUNTER.into(),
                amount: 1,
            },
        };
        (request, Vec::new())
    }

    /// A request that a second thread might make, whether or not the process's state allows it.
    pub fn side_call(&mut self, now: Time, is_member: bool) -> Work {
        let turn = turn_at(now) + self.random.random_range(0..3);
        let request = match self.random.random_range(0..100) {
            0..6 => match self.round(turn_at(now)) {
                Some(round) => return round,
                None => Request::NextChanges,
            },
            6..22 => Request::CancelBarrier {
                name: format!("once{}", turn.saturating_sub(1)),
            },
            22..42 => Request::TaskStates {
                ranks: self.ranks(),
            },
            42..47 => self.join(),
            47 => Request::Status { json: true },
            48..50 => Request::LockHolder {
                name: ["a", "/a/", "q", "/"][turn as usize % 4].into(),
            },
            50..52 => Request::Preempt,
            52 if self.one_in(4) => Request::Abort {
                message: "enough".into(),
            },
            53..56 if !is_member => pick(
                &mut self.random,
                &[Request::Leave, Request::Shutdown, Request::HandOver],
            ),
            70 => Request::Evict {
                task: TaskId::new("worker", self.random.random_range(0..4)),
                reason: "stuck".into(),
            },
            56..70 => Request::IsSyncPoint {
                step: self.random.random_range(0..20),
            },
            _ => return self.store_call(),
        };
        (request, Vec::new())
    }

    /// This task's part in a turn's round, if it has one. It is sometimes wrong on purpose.
    pub fn round(&mut self, turn: u64) -> Option<Work> {
        let script = &mut Random::seed_from_u64(self.script.wrapping_add(turn));
        let rank = self.rank?;
        let timeout = ms(pick(&mut self.random, &[150, 400, 400, 800]));
        let mut members = Vec::from_iter(0..self.config.layout.size());
        let mut listed = RankSet::default();
        if one_in(script, 3) {
            members.remove(script.random_range(0..members.len()));
            listed = members.iter().copied().collect();
        }
        let mut name = pick(script, &["step", "step", "other"]).to_owned();
        let mut operation = random_operation(script, members.len());
        let scope = match (script.random_range(0..14), &self.live_set) {
            (0..2, _) | (2..5, None) => return Some((Request::LiveGroup { timeout }, Vec::new())),
            (2..5, Some((id, live))) => {
                members = live.clone();
                operation = random_operation(script, members.len());
                Scope::Live { live_set: *id }
            }
            (5..8, _) => {
                name = format!("once{turn}");
                operation = Operation::Barrier;
                Scope::OneShot
            }
            (8, _) => {
                operation = Operation::AllGather;
                Scope::Devices
            }
            _ => Scope::Reusable,
        };
        let place = members.iter().position(|member| *member == rank);
        if place.is_none() && scope != Scope::Devices && !self.one_in(10) {
            return None;
        }
        let mut payload = match &mut operation {
            _ if scope == Scope::Devices => {
                let ordinal = rank + u32::from(self.one_in(4));
                encode(&vec![Device::new(ordinal)])
            }
            Operation::Barrier | Operation::CountNewcomers => Vec::new(),
            Operation::AllReduce { element, .. } => {
                [self.number(*element), self.number(*element)].concat()
            }
            Operation::Scatter { root, lengths } if place == Some(*root) => {
                let parts = Vec::from_iter(members.iter().map(|_| self.unique()));
                lengths.extend(parts.iter().map(|part| part.len() as u32));
                parts.concat()
            }
            _ => self.unique(),
        };
        match self.random.random_range(0..120) {
            0..2 => {
                let (code, message) = (Code::PermissionDenied, "spoiled".into());
                operation = Operation::Spoil { code, message };
            }
            2..4 => {
                operation = random_operation(&mut self.random, members.len() + 1);
                payload = self.unique();
            }
            4..6 => listed = self.ranks(),
            6 => payload.push(0),
            7 => payload.extend([0; 8]),
            8 => name = pick(&mut self.random, &["", "seventeen-bytes-x"]).into(),
            9..12 if self.has_tight_limits() => payload = vec![0; LARGE + 13],
            _ => {}
        }
        let has_disk = !self.config.recovery_timeout.is_zero();
        if has_disk && operation == Operation::AllGather && self.one_in(2) {
            // It is too large to be saved while it waits.
            payload.resize(payload.len() + 4096, 0);
        }
        let request = Request::Round {
            scope,
            name,
            members: listed,
            operation,
            timeout,
        };
        Some((request, payload))
    }

    fn number(&mut self, element: Element) -> [u8; 8] {
        let random = &mut self.random;
        match element {
            Element::I64 => pick(random, &[-5, 1, 2, 30, 400, i64::MAX]).to_be_bytes(),
            // A sum of these depends on its order.
            Element::F64 => pick(random, &[-1e17, 0.1, 0.2, 3.5, 1e17, f64::NAN]).to_be_bytes(),
        }
    }
}

fn random_operation(random: &mut Random, size: usize) -> Operation {
    let root = random.random_range(0..size);
    let lengths = Vec::new();
    match random.random_range(0..10) {
        9 => Operation::CountNewcomers,
        0 => Operation::Barrier,
        1 => Operation::Broadcast { root },
        2 => Operation::Gather { root },
        3 => Operation::Scatter { root, lengths },
        4..6 => Operation::AllGather,
        _ => Operation::AllReduce {
            element: pick(random, &[Element::I64, Element::F64]),
            reduction: pick(random, &[Reduction::Sum, Reduction::Min, Reduction::Max]),
        },
    }
}
