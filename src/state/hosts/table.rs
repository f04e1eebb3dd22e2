//! The hosts that are here, and what is remembered of each name.

use std::collections::{BTreeMap, VecDeque};
use std::net::IpAddr;
use std::sync::Arc;

use crate::cluster::layout::Layout;
use crate::cluster::ranks::MAX_TASKS;
use crate::cluster::task::DEFAULT_JOB;
use crate::error::{Result, error};
use crate::protocol::hosts::{Offer, Order};
use crate::protocol::{choice, record};
use crate::state::call::{CallId, ClientId};
use crate::state::records::{Dirty, Kind, Marks, Urgency, Writes};
use crate::text::quoted;

const NAME_BYTES: usize = 255;

/// A host that has been the root cause this often is chosen only if no other is to be had.
pub const SUSPECT_FAILURES: u32 = 2;

/// A host's answer to the latest roll call.
#[derive(Clone, Debug, PartialEq)]
pub enum Fitness {
    Unknown,
    Ready { port: u16 },
    Unfit(String),
}

/// Why a host is to go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leaving {
    /// An operator wants it, and can wait for a sync point.
    Drained,
    /// It got a signal, and has only the grace.
    Preempted,
}

/// How far a host of the present generation has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    Running,
    Idle,
    Stopped,
}

/// A host's part in the present generation.
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Its place among the slots.
    pub host_rank: usize,
    pub progress: Progress,
}

#[derive(Clone)]
pub struct Host {
    pub name: Arc<str>,
    /// How many tasks it has of each job, in name order.
    pub jobs: Vec<(String, usize)>,
    /// It has offered jobs, and not only a number, so it gets an order for each task.
    pub takes_task_orders: bool,
    pub ip: IpAddr,
    pub holds_coordinator: bool,
    /// Its launcher's rank for it, and its place among all arrivals.
    pub seniority: (usize, u64),
    pub fitness: Fitness,
    pub leaving: Option<Leaving>,
    pub part: Option<Part>,
    /// It has been ordered to exit.
    pub is_dismissed: bool,
    /// An order that it has yet to fetch, or else the call with which it waits for one.
    pub next_order: Option<Order>,
    pub waiting_call: Option<CallId>,
    /// Set if its tasks were written for torchrun.
    pub torch_role: Option<String>,
}

impl Host {
    pub fn tasks(&self) -> usize {
        self.jobs.iter().map(|(_, tasks)| tasks).sum()
    }

    pub fn has_job(&self, name: &str) -> bool {
        self.jobs.iter().any(|(job, _)| job == name)
    }

    pub fn has_tasks(&self) -> bool {
        self.part
            .is_some_and(|part| part.progress == Progress::Running)
    }

    pub fn has_yet_to_stop(&self) -> bool {
        self.part
            .is_some_and(|part| part.progress != Progress::Stopped)
    }

    /// Whether the next generation could have it.
    pub fn is_candidate(&self) -> bool {
        self.leaving.is_none() && !self.is_dismissed && !matches!(self.fitness, Fitness::Unfit(_))
    }
}

/// What outlasts a host's process, so that it cannot clear its name by coming again.
#[derive(Clone, Default)]
pub struct Record {
    pub client: Option<ClientId>,
    /// How often it has been the root cause.
    pub failures: u32,
    /// How its last process was lost, if it was.
    pub loss: Option<String>,
    /// Orders the names that have gone, of which the earliest are forgotten first.
    pub departure: u64,
    pub was_drained: bool,
}

choice!(Fitness, "fitness": 0 => Unknown, 1 => Ready { port }, 2 => Unfit(reason));
choice!(Leaving, "reason to leave": 0 => Drained, 1 => Preempted);
choice!(Progress, "progress": 0 => Running, 1 => Idle, 2 => Stopped);
record!(Part: host_rank, progress);
// A call that waited for an order is restored from its slot.
record!(Host: name, jobs, takes_task_orders, ip, holds_coordinator, seniority, fitness, leaving, part, is_dismissed,
    next_order; if some: torch_role; left out: waiting_call);
record!(Record: client, failures, loss, departure; optional: was_drained);

pub struct HostTable {
    hosts: BTreeMap<ClientId, Host>,
    records: BTreeMap<Arc<str>, Record>,
    /// The names of those that have gone, the earliest first, and how many are kept.
    gone: VecDeque<Arc<str>>,
    most_gone: usize,
    tasks: usize,
    pub arrivals: u64,
    unsaved_hosts: Dirty<ClientId>,
    unsaved_records: Dirty<Arc<str>>,
}

impl HostTable {
    pub fn new(max_hosts: usize) -> HostTable {
        HostTable {
            hosts: BTreeMap::new(),
            records: BTreeMap::new(),
            gone: VecDeque::new(),
            most_gone: max_hosts.saturating_add(64),
            tasks: 0,
            arrivals: 0,
            unsaved_hosts: Dirty::default(),
            unsaved_records: Dirty::default(),
        }
    }

    pub fn start_saving(&mut self, marks: &Arc<Marks>) {
        self.unsaved_hosts.start(marks);
        self.unsaved_records.start(marks);
    }

    pub fn mark_all(&mut self) {
        self.unsaved_hosts.mark_all(self.hosts.keys().copied());
        self.unsaved_records.mark_all(self.records.keys().cloned());
    }

    pub fn save(&mut self, writes: &mut Writes) {
        for client in self.unsaved_hosts.take() {
            writes.set(Kind::Host, &client, self.hosts.get(&client).cloned());
        }
        for name in self.unsaved_records.take() {
            writes.set(Kind::HostName, &name, self.records.get(&name).cloned());
        }
    }

    pub fn restore(
        &mut self,
        hosts: BTreeMap<ClientId, Host>,
        records: BTreeMap<Arc<str>, Record>,
    ) {
        let mut gone = Vec::from_iter(records.iter().filter(|(_, it)| it.client.is_none()));
        gone.sort_by_key(|(_, record)| record.departure);
        self.gone = gone.into_iter().map(|(name, _)| name.clone()).collect();
        self.tasks = hosts.values().map(Host::tasks).sum();
        (self.hosts, self.records) = (hosts, records);
    }

    /// Whatever changes a host comes with a reply or a decision, which bring the commit about.
    fn mark(&mut self, client: ClientId, name: &Arc<str>) {
        self.unsaved_hosts.mark_as(Urgency::WithOthers, || client);
        self.mark_name(name);
    }

    fn mark_name(&mut self, name: &Arc<str>) {
        self.unsaved_records
            .mark_as(Urgency::WithOthers, || name.clone());
    }

    pub fn is_empty(&self) -> bool {
        self.hosts.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = (ClientId, &Host)> {
        self.hosts.iter().map(|(client, host)| (*client, host))
    }

    /// The clients of the hosts that `chosen` picks.
    pub fn clients(&self, chosen: impl Fn(&Host) -> bool) -> Vec<ClientId> {
        let hosts = self.iter().filter(|(_, host)| chosen(host));
        hosts.map(|(client, _)| client).collect()
    }

    pub fn get(&self, client: ClientId) -> Option<&Host> {
        self.hosts.get(&client)
    }

    pub fn enlisted(&mut self, client: ClientId) -> Result<&mut Host> {
        let Some(host) = self.hosts.get_mut(&client) else {
            return Err(error!(
                FailedPrecondition,
                "the caller has not enlisted as a host"
            ));
        };
        self.unsaved_hosts.mark_as(Urgency::WithOthers, || client);
        Ok(host)
    }

    /// The host of this name. Host names have no case, so one that differs only in that will do.
    pub fn find(&self, name: &str) -> Result<ClientId> {
        let name = name.trim();
        if let Some(client) = self.records.get(name).and_then(|record| record.client) {
            return Ok(client);
        }
        let shown = quoted(name);
        match self.clients(|host| host.name.eq_ignore_ascii_case(name))[..] {
            [client] => Ok(client),
            [] => Err(error!(
                NotFound,
                "there is no host {shown} in the job; `coordinator status` lists them"
            )),
            _ => Err(error!(
                InvalidArgument,
                "several hosts are named {shown} but for their letters' case"
            )),
        }
    }

    pub fn records(&self) -> &BTreeMap<Arc<str>, Record> {
        &self.records
    }

    pub fn failures_of(&self, name: &str) -> u32 {
        self.records.get(name).map_or(0, |record| record.failures)
    }

    pub fn count_failure(&mut self, name: &Arc<str>) {
        if let Some(record) = self.records.get_mut(name) {
            record.failures = record.failures.saturating_add(1);
            self.mark_name(name);
        }
    }

    pub fn forgive(&mut self, name: &Arc<str>, failures: u32) {
        if let Some(record) = self.records.get_mut(name) {
            record.failures = record.failures.saturating_sub(failures);
            self.mark_name(name);
        }
    }

    pub fn add(&mut self, client: ClientId, offer: Offer, ip: IpAddr) -> Result<()> {
        let name = quoted(&offer.name);
        if self.hosts.contains_key(&client) {
            return Err(error!(FailedPrecondition, "the caller is a host already"));
        }
        if offer.name.is_empty() || offer.name.len() > NAME_BYTES || offer.tasks == 0 {
            return Err(error!(
                InvalidArgument,
                "the host {name} needs a name of 1 to {NAME_BYTES} bytes, and at least one task"
            ));
        }
        if offer.tasks > MAX_TASKS as usize - self.tasks {
            return Err(error!(
                InvalidArgument,
                "the host {name} takes the job past the limit of {MAX_TASKS} tasks"
            ));
        }
        let takes_task_orders = !offer.jobs.is_empty();
        let jobs = match takes_task_orders {
            true => Layout::new(offer.jobs)?.counts(),
            false => vec![(DEFAULT_JOB.to_owned(), offer.tasks)],
        };
        if jobs.iter().map(|(_, tasks)| tasks).sum::<usize>() != offer.tasks {
            return Err(error!(
                InvalidArgument,
                "the jobs of the host {name} do not add up to its tasks"
            ));
        }
        let own_name: Arc<str> = offer.name.into();
        let record = self.records.entry(own_name.clone()).or_default();
        if record.client.is_some() {
            return Err(error!(
                AlreadyExists,
                "the job already has a host {name}; COORDINATOR_HOST gives a host another name"
            ));
        }
        record.client = Some(client);
        record.loss = None;
        self.gone.retain(|gone| *gone != own_name);
        self.mark(client, &own_name);
        self.tasks += offer.tasks;
        self.arrivals += 1;
        let host = Host {
            name: own_name,
            jobs,
            takes_task_orders,
            ip,
            holds_coordinator: offer.holds_coordinator,
            seniority: (offer.order.unwrap_or(usize::MAX), self.arrivals),
            fitness: Fitness::Unknown,
            leaving: None,
            part: None,
            is_dismissed: false,
            next_order: None,
            waiting_call: None,
            torch_role: None,
        };
        self.hosts.insert(client, host);
        Ok(())
    }

    /// `loss` follows its name, if it did not go by agreement.
    pub fn remove(&mut self, client: ClientId, loss: Option<String>) {
        let Some(host) = self.hosts.remove(&client) else {
            return;
        };
        self.mark(client, &host.name);
        self.tasks -= host.tasks();
        let latest = self.gone.back().and_then(|name| self.records.get(name));
        let departure = latest.map_or(0, |record| record.departure + 1);
        if let Some(record) = self.records.get_mut(&host.name) {
            (record.client, record.loss, record.departure) = (None, loss, departure);
            record.was_drained = host.leaving.is_some();
        }
        self.gone.push_back(host.name);
        if self.gone.len() > self.most_gone
            && let Some(earliest) = self.gone.pop_front()
        {
            self.records.remove(&earliest);
            self.mark_name(&earliest);
        }
    }

    pub fn forget_the_past(&mut self) {
        self.gone.clear();
        self.records.retain(|name, record| {
            self.unsaved_records
                .mark_as(Urgency::WithOthers, || name.clone());
            record.failures = 0;
            record.client.is_some()
        });
    }
}
