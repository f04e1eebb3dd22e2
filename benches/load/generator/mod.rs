//! Stands for more tasks than fit on this machine: one thread speaks as their relays would, over real sockets.
//!
//! It merges no more than a host's relay does. Each message and each write is for one host's tasks at most.

mod wire;

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use self::wire::{BULK_LANE, Down, Fields, MAIN_LANE};
use crate::harness::TIMEOUT;

pub const TASKS_PER_HOST: usize = 8;
/// The default heartbeat interval.
const INTERVAL: Duration = Duration::from_millis(2500);
/// A relay sends its routine heartbeats so many times in an interval.
const BEATS: u32 = 3;

const MAIN: usize = 0;
const BULK: usize = 1;

struct Lane {
    stream: TcpStream,
    received: Vec<u8>,
    unsent: Vec<u8>,
    /// For how many callers the next frame is the reply.
    callers: Option<usize>,
}

struct Link {
    lanes: [Lane; 2],
    ranks: Range<u32>,
    beats: u32,
}

impl Link {
    fn open(address: &str, ranks: Range<u32>) -> Link {
        let id = rand::random();
        let lanes = [MAIN_LANE, BULK_LANE].map(|lane| {
            let mut stream = TcpStream::connect(address).unwrap();
            stream.set_nodelay(true).unwrap();
            let mut bytes = Vec::new();
            wire::lane_hello(id, lane).append_to(&mut bytes);
            stream.write_all(&bytes).unwrap();
            let mut welcome = [0; 256];
            let count = stream.read(&mut welcome).unwrap();
            assert_eq!(wire::next_frame(&mut &welcome[..count]).unwrap()[0], 0x04);
            Lane {
                stream,
                received: Vec::new(),
                unsent: Vec::new(),
                callers: None,
            }
        });
        Link {
            lanes,
            ranks,
            beats: 0,
        }
    }

    fn post(&mut self, fields: Fields) {
        fields.append_to(&mut self.lanes[MAIN].unsent);
    }

    fn post_bulk(&mut self, fields: Fields) {
        fields.append_to(&mut self.lanes[BULK].unsent);
    }

    fn flush(&mut self) {
        for lane in &mut self.lanes {
            lane.stream.write_all(&lane.unsent).unwrap();
            lane.unsent.clear();
        }
    }

    /// Its hosts' ranks.
    fn hosts(&self) -> Vec<Vec<u32>> {
        let ranks = Vec::from_iter(self.ranks.clone());
        Vec::from_iter(ranks.chunks(TASKS_PER_HOST).map(<[u32]>::to_vec))
    }
}

pub struct Generator {
    links: Vec<Link>,
    readable: OwnedFd,
    /// When each link next sends heartbeats.
    beats: BinaryHeap<Reverse<(Instant, usize)>>,
    /// The tasks that send heartbeats.
    is_alive: Vec<bool>,
    sequence: u64,
    /// How many calls have had no reply.
    waiting: usize,
    /// How many links have yet to be told to forget their lists.
    unconfirmed: usize,
    /// The task that has been killed, which every reply must now name.
    victim: Option<String>,
}

impl Generator {
    /// Opens the links. It is as if the relays had started, and their tasks had yet to.
    pub fn new(address: &str, tasks: usize, tasks_per_link: usize) -> Generator {
        let mut generator = Generator {
            links: Vec::new(),
            readable: epoll::create(CreateFlags::CLOEXEC).unwrap(),
            beats: BinaryHeap::new(),
            is_alive: vec![false; tasks],
            sequence: 1,
            waiting: 0,
            unconfirmed: 0,
            victim: None,
        };
        for (index, first) in (0..tasks).step_by(tasks_per_link).enumerate() {
            let end = tasks.min(first + tasks_per_link);
            let link = Link::open(address, first as u32..end as u32);
            for (number, lane) in link.lanes.iter().enumerate() {
                let data = EventData::new_u64((2 * index + number) as u64);
                epoll::add(&generator.readable, &lane.stream, data, EventFlags::IN).unwrap();
            }
            generator.links.push(link);
            let phase = (INTERVAL / BEATS).mul_f64(rand::random());
            generator
                .beats
                .push(Reverse((Instant::now() + phase, index)));
            generator.serve(Duration::ZERO);
        }
        generator
    }

    /// Connects every task, and returns when all have joined.
    pub fn join(&mut self) {
        self.waiting = self.is_alive.len();
        self.on_each_host(|link, ranks| {
            for &rank in ranks {
                link.post(wire::attach(rank, None));
            }
        });
        self.await_replies();
    }

    pub fn barrier(&mut self) {
        self.arrive();
        self.await_replies();
    }

    /// Has every task ask for these keys. A link's first host sends the list, and the others name it.
    pub fn start_reads(&mut self, keys: &[String]) {
        self.sequence += 1;
        let sequence = self.sequence;
        self.waiting = self.is_alive.len();
        self.on_each_host(|link, ranks| {
            let is_first = ranks[0] == link.ranks.start;
            link.post_bulk(wire::readers(ranks, sequence));
            link.post_bulk(wire::get_many(if is_first { keys } else { &[] }));
        });
    }

    /// Returns when the coordinator has taken all that was sent on the bulk lanes.
    pub fn await_bulk_lanes(&mut self) {
        self.unconfirmed = self.links.len();
        for link in &mut self.links {
            link.post_bulk(wire::callers(&[], 0));
            link.post_bulk(wire::keep_lists());
            link.flush();
        }
        self.serve_while(|generator| generator.unconfirmed);
    }

    pub fn idle(&mut self, time: Duration) {
        let end = Instant::now() + time;
        while let Some(left) = end.checked_duration_since(Instant::now()) {
            self.serve(left);
        }
    }

    /// Has all but the last task wait at a barrier, and kills that one. Returns how long until all knew.
    pub fn kill_last(&mut self) -> Duration {
        let victim = self.is_alive.len() - 1;
        self.is_alive[victim] = false;
        self.arrive();
        self.idle(Duration::from_secs(1));
        self.victim = Some(format!("worker:{victim} "));
        let killed = Instant::now();
        let link = self.links.last_mut().unwrap();
        link.post(wire::closed(victim as u32));
        link.flush();
        self.await_replies();
        killed.elapsed()
    }

    fn arrive(&mut self) {
        self.sequence += 1;
        let (sequence, is_alive) = (self.sequence, self.is_alive.clone());
        self.waiting = is_alive.iter().filter(|it| **it).count();
        self.on_each_host(|link, ranks| {
            let ranks = Vec::from_iter(ranks.iter().copied().filter(|it| is_alive[*it as usize]));
            link.post(wire::callers(&ranks, sequence));
            link.post(wire::barrier(&format!("round{sequence}")));
        });
    }

    /// The links take turns, so that the coordinator does not read a whole rack at once.
    fn on_each_host(&mut self, post: impl Fn(&mut Link, &[u32])) {
        let hosts = Vec::from_iter(self.links.iter().map(Link::hosts));
        for turn in 0..hosts[0].len() {
            for (link, hosts) in self.links.iter_mut().zip(&hosts) {
                if let Some(ranks) = hosts.get(turn) {
                    post(link, ranks);
                    link.flush();
                }
            }
            self.serve(Duration::ZERO);
        }
    }

    pub fn await_replies(&mut self) {
        self.serve_while(|generator| generator.waiting);
    }

    fn serve_while(&mut self, unanswered: impl Fn(&Generator) -> usize) {
        let began = Instant::now();
        while unanswered(self) > 0 {
            assert!(began.elapsed() < TIMEOUT, "{} calls hang", unanswered(self));
            self.serve(TIMEOUT);
        }
    }

    /// Sends the heartbeats that are due, and takes what comes within `longest`.
    fn serve(&mut self, longest: Duration) {
        let now = Instant::now();
        while let Some(&Reverse((due, index))) = self.beats.peek().filter(|it| it.0.0 <= now) {
            self.beats.pop();
            let next = due + INTERVAL / BEATS;
            self.beats.push(Reverse((next, index)));
            self.beat(index);
        }
        let Reverse((next_beat, _)) = self.beats.peek().unwrap();
        let timeout = Timespec::try_from(longest.min(*next_beat - now)).unwrap();
        let mut events = Vec::with_capacity(self.links.len());
        let room = rustix::buffer::spare_capacity(&mut events);
        epoll::wait(&self.readable, room, Some(&timeout)).unwrap();
        for event in events {
            let data = event.data.u64() as usize;
            self.receive(data / 2, data % 2);
        }
    }

    fn beat(&mut self, index: usize) {
        let link = &mut self.links[index];
        link.beats += 1;
        let turn = link.beats % BEATS;
        let is_due = |rank: &u32| rank % BEATS == turn && self.is_alive[*rank as usize];
        let senders = Vec::from_iter(link.ranks.clone().filter(is_due));
        if !senders.is_empty() {
            link.post(wire::heartbeats(&senders));
        }
        link.post(wire::ping());
        if turn == 0 {
            link.post_bulk(wire::ping());
        }
        link.flush();
    }

    fn receive(&mut self, index: usize, number: usize) {
        let lane = &mut self.links[index].lanes[number];
        let mut received = std::mem::take(&mut lane.received);
        let mut buffer = [0; 16 << 10];
        let count = lane.stream.read(&mut buffer).unwrap();
        assert!(count > 0, "the coordinator has closed a link");
        received.extend_from_slice(&buffer[..count]);
        let mut rest = &received[..];
        while let Some(frame) = wire::next_frame(&mut rest) {
            self.take_frame(index, number, frame);
        }
        let link = &mut self.links[index];
        link.lanes[number].received = rest.to_vec();
        link.flush();
    }

    fn take_frame(&mut self, index: usize, lane: usize, frame: &[u8]) {
        let link = &mut self.links[index];
        if let Some(callers) = link.lanes[lane].callers.take() {
            match (wire::failure(frame), &self.victim) {
                (None, None) => {}
                (Some(error), Some(victim)) if error.contains(victim) => {}
                (error, _) => panic!("a wrong reply: {error:?}"),
            }
            self.waiting -= callers;
            return;
        }
        match wire::decode(frame) {
            Down::Welcome {
                rank,
                is_control: true,
                session,
            } => {
                self.is_alive[rank as usize] = true;
                link.post(wire::attach(rank, Some(session)));
            }
            Down::Welcome { rank, .. } => {
                let host = format!("n{}", rank as usize / TASKS_PER_HOST);
                link.post(wire::callers(&[rank], 1));
                link.post(wire::join(&host, 1000 + rank));
            }
            Down::Replies {
                callers,
                is_kept: true,
            } => self.waiting -= callers,
            Down::Replies { callers, .. } => link.lanes[lane].callers = Some(callers),
            Down::ForgetLists => self.unconfirmed -= 1,
            Down::Responses { has_failure: true } | Down::Dismiss => {
                let text = String::from_utf8_lossy(frame);
                assert!(self.victim.is_some(), "a false failure: {text}");
            }
            Down::Responses { .. } | Down::SignOfLife => {}
        }
    }
}
