//! Plays each step to the real rules, as hosts and tasks would.

use std::collections::BTreeMap;
use std::net::Ipv4Addr;

use super::step::{Duty, Ending, HEARTBEAT_TIMEOUT, HostView, Step, View};
use crate::budget::Payload;
use crate::protocol::hosts::{ExitKind, Offer, Order, Policy, Report, TaskOrder};
use crate::protocol::sync_point::Proposal;
use crate::protocol::{Heartbeat, Reply, Request, decode};
use crate::sim::disk::Disk;
use crate::sim::hosts::hello;
use crate::sim::hosts::settings;
use crate::sim::{Promise, ensure, ms};
use crate::state::{CallId, ClientId, Config, Input, Response, State, Time};

const ORDERS: u32 = 1;

struct Host {
    client: ClientId,
    is_fit: bool,
    roll_call: u64,
    duty: Duty,
    generation: u64,
    tasks: Vec<TaskOrder>,
    /// Those of its tasks that have joined.
    agents: Vec<ClientId>,
}

pub struct Driver {
    config: Config,
    state: State,
    disk: Option<Disk<(), ()>>,
    now: Time,
    next_tick: Time,
    /// It numbers both clients and requests.
    counter: u64,
    /// Those that are alive.
    hosts: BTreeMap<String, Host>,
    /// Those that were killed, and when. Their reapers speak only as the reconnect grace ends.
    killed: Vec<(ClientId, Time)>,
    orders: Vec<(ClientId, Order)>,
    /// How many notices the latest generation's tasks have heard of.
    notices: u64,
    exits: BTreeMap<String, u8>,
}

impl Driver {
    pub fn new(policy: Policy, has_disk: bool) -> Driver {
        let config = Config {
            heartbeat_timeout: HEARTBEAT_TIMEOUT,
            ..settings(policy)
        };
        let mut state = State::new(config.clone());
        let disk = has_disk.then(|| {
            state.start_saving();
            Disk::create(&mut state, ())
        });
        let mut driver = Driver {
            config,
            state,
            disk,
            now: Time::ZERO,
            next_tick: Time::ZERO,
            counter: 0,
            hosts: BTreeMap::new(),
            killed: Vec::new(),
            orders: Vec::new(),
            notices: 0,
            exits: BTreeMap::new(),
        };
        driver.apply(Input::Tick);
        driver
    }

    /// Every change must have been marked, and what was saved must open.
    pub fn check_saving(&mut self) {
        if let Some(disk) = &mut self.disk {
            disk.begin_commit(&mut self.state, ());
            disk.land();
            let restored = disk.restore(self.config.clone(), &[], self.now);
            let mut statuses = [&restored, &self.state].map(|it| it.hosts().unwrap().statuses());
            // That time is not saved.
            statuses.iter_mut().flatten().for_each(|it| it.since = None);
            ensure!(
                Promise::Recovery,
                statuses[0] == statuses[1],
                "{statuses:?}"
            );
        }
    }

    fn apply(&mut self, input: Input) -> Option<Response> {
        let output = self.state.apply(self.now, input);
        self.next_tick = output.next_tick.unwrap_or(self.next_tick);
        for (call, answer) in output.replies {
            match answer.reply() {
                Reply::Done if call.slot == ORDERS => {
                    self.orders.push((
                        call.client,
                        decode(answer.payload().next().unwrap()).unwrap(),
                    ));
                }
                Reply::Failed(error) if self.hosts.values().any(|it| it.client == call.client) => {
                    ensure!(Promise::Hosts, false, "a host's call gets {error}");
                }
                _ => {}
            }
        }
        output.response
    }

    fn connect(&mut self, task: Option<&TaskOrder>) -> ClientId {
        self.counter += 1;
        let hello = hello(self.counter, task.map(|it| it.task.clone()));
        self.apply(Input::Attach {
            hello,
            reached_at: None,
        });
        self.counter
    }

    fn ask(&mut self, client: ClientId, request: Request) {
        self.counter += 1;
        let slot = if request == Request::NextOrder {
            ORDERS
        } else {
            0
        };
        let payload = Ok(Payload::new(Vec::new(), self.state.budget()));
        self.apply(Input::Request {
            call: CallId { client, slot },
            sequence: self.counter,
            request,
            payload,
        });
    }

    fn report(&mut self, name: &str, report: Report) {
        self.ask(self.hosts[name].client, Request::HostReport { report });
    }

    /// `step` is how far a task has come, should it have had a notice.
    fn heartbeat(&mut self, client: ClientId, step: Option<u64>, is_goodbye: bool) {
        let notice = self.notices;
        let heartbeat = Heartbeat {
            proposal: step
                .filter(|_| notice > 0)
                .map(|step| Proposal { notice, step }),
            goodbye: is_goodbye.then(String::new),
            ..Heartbeat::default()
        };
        if let Some(Response::Heartbeat(news)) = self.apply(Input::Heartbeat {
            client,
            attempt: 0,
            heartbeat,
        }) {
            self.notices = self.notices.max(news.agreement.notices);
        }
    }

    fn agents(&self) -> Vec<ClientId> {
        self.hosts
            .values()
            .flat_map(|it| it.agents.clone())
            .collect()
    }

    pub fn take(&mut self, step: &Step) {
        match step {
            Step::Wait(time) => {
                let end = self.now + *time;
                // The rules take a tick that is late for a pause.
                while self.next_tick < end {
                    self.now = self.now.max(self.next_tick);
                    self.apply(Input::Tick);
                }
                self.now = end;
                for client in Vec::from_iter(self.hosts.values().map(|it| it.client)) {
                    self.heartbeat(client, None, false);
                }
                self.answer_notices();
                let is_due =
                    |(_, at): &mut (ClientId, Time)| *at + self.config.reconnect_grace <= end;
                for (host, _) in Vec::from_iter(self.killed.extract_if(.., is_due)) {
                    let reaper = self.connect(None);
                    self.ask(reaper, Request::HostEnded { host });
                    self.heartbeat(reaper, None, true);
                }
                self.apply(Input::Tick);
            }
            Step::Come { offer, is_fit } => self.come(offer.clone(), *is_fit),
            Step::Mend(name) => {
                self.hosts.get_mut(name).unwrap().is_fit = true;
                self.answer_roll_call(name);
            }
            Step::Kill(name) => {
                let host = self.hosts.remove(name).unwrap();
                for client in host.agents.into_iter().chain([host.client]) {
                    self.apply(Input::ControlClosed { client, attempt: 0 });
                }
                self.killed.push((host.client, self.now));
            }
            Step::Silence(name) => _ = self.hosts.remove(name),
            Step::Drain(host) => {
                let (operator, host) = (self.connect(None), host.clone());
                self.ask(operator, Request::Drain { host });
            }
            Step::Sigterm(name) => self.report(name, Report::Terminated),
            Step::Abort => {
                _ = self.apply(Input::Abort {
                    message: "enough".into(),
                })
            }
            Step::Form => self.form(),
            Step::Crash(name) => {
                let rank = self.hosts[name].tasks.last().unwrap().rank;
                self.report_exit(name, rank, ExitKind::Failed);
            }
            Step::Stopped(name) => {
                let host = self.hosts.get_mut(name).unwrap();
                host.agents.clear();
                // Each generation's error is another, so that none clears a host.
                let generation = host.generation;
                let output = vec![name.clone() + &"!".repeat(generation as usize)];
                self.report(name, Report::Stopped { generation, output });
            }
            Step::End(ending) => self.end_tasks(*ending),
        }
        self.obey();
        // The first heartbeat brings a notice, and the second answers it.
        let notices = self.notices;
        if let Some(agent) = self.agents().first() {
            self.heartbeat(*agent, Some(0), false);
        }
        if self.notices > notices {
            self.answer_notices();
        }
    }

    fn answer_notices(&mut self) {
        for agent in self.agents() {
            self.heartbeat(agent, Some(0), false);
        }
    }

    fn come(&mut self, offer: Offer, is_fit: bool) {
        let client = self.connect(None);
        let host = Host {
            client,
            is_fit,
            roll_call: 0,
            duty: Duty::Wait,
            generation: 0,
            tasks: Vec::new(),
            agents: Vec::new(),
        };
        self.hosts.insert(offer.name.clone(), host);
        self.ask(client, Request::enlist(offer, Ipv4Addr::LOCALHOST.into()));
        self.ask(client, Request::NextOrder);
    }

    fn members(&self) -> Vec<String> {
        let members = self
            .hosts
            .iter()
            .filter(|(_, it)| matches!(it.duty, Duty::Run { .. }));
        members.map(|(name, _)| name.clone()).collect()
    }

    fn form(&mut self) {
        for name in self.members() {
            for task in self.hosts[&name].tasks.clone() {
                let agent = self.connect(Some(&task));
                self.hosts.get_mut(&name).unwrap().agents.push(agent);
                self.ask(
                    agent,
                    Request::Join {
                        host: name.clone(),
                        pid: 1,
                        stated: None,
                        timeout: ms(60_000),
                    },
                );
            }
        }
    }

    fn report_exit(&mut self, name: &str, rank: usize, kind: ExitKind) {
        let (generation, how) = (self.hosts[name].generation, "has ended".to_owned());
        self.report(
            name,
            Report::Exited {
                generation,
                rank,
                how,
                kind,
            },
        );
    }

    fn end_tasks(&mut self, ending: Ending) {
        for agent in self.agents() {
            // A task that checkpoints is just past the sync point. One that finishes has gone on from there.
            self.heartbeat(agent, Some(1), false);
            self.ask(agent, Request::Leave);
            self.heartbeat(
                agent,
                Some(if ending == Ending::Finish { 9 } else { 1 }),
                true,
            );
        }
        let kind = match ending {
            Ending::DieOfSigterm => ExitKind::CutShort,
            _ => ExitKind::Clean,
        };
        for name in self.members() {
            let host = self.hosts.get_mut(&name).unwrap();
            host.agents.clear();
            let generation = host.generation;
            for task in host.tasks.clone() {
                self.report_exit(&name, task.rank, kind);
            }
            self.report(&name, Report::Idle { generation });
        }
    }

    fn answer_roll_call(&mut self, name: &str) {
        let Host {
            roll_call, is_fit, ..
        } = self.hosts[name];
        let report = match is_fit {
            true => Report::Ready { roll_call, port: 1 },
            false => Report::Unfit {
                roll_call,
                reason: "is unfit".into(),
            },
        };
        self.report(name, report);
    }

    fn obey(&mut self) {
        while !self.orders.is_empty() {
            let (client, order) = self.orders.remove(0);
            let Some((name, host)) = self.hosts.iter_mut().find(|(_, it)| it.client == client)
            else {
                continue;
            };
            let name = name.clone();
            match order {
                Order::Wait {
                    roll_call, failure, ..
                } => {
                    host.duty = Duty::Wait;
                    let is_new = std::mem::replace(&mut host.roll_call, roll_call) != roll_call;
                    if let Some(failure) = failure {
                        let is_culprits = failure
                            .output
                            .iter()
                            .all(|it| failure.cause.message().contains(it.trim_end_matches('!')));
                        ensure!(
                            Promise::Hosts,
                            is_culprits,
                            "{failure:?} has another host's output"
                        );
                    }
                    if is_new {
                        self.answer_roll_call(&name);
                    }
                }
                Order::RunTasks {
                    placement,
                    tasks,
                    has_notice,
                    ..
                } => {
                    if std::mem::replace(&mut host.generation, placement.generation)
                        != placement.generation
                    {
                        self.notices = 0;
                    }
                    host.duty = Duty::Run {
                        generation: placement.generation,
                        restarts: placement.restarts,
                        tasks: tasks
                            .iter()
                            .map(|it| (it.task.to_string(), it.rank))
                            .collect(),
                        has_notice,
                    };
                    host.tasks = tasks;
                }
                Order::Stop { restarts, .. } => host.duty = Duty::Stop { restarts },
                Order::Exit { status, .. } => {
                    self.hosts.remove(&name);
                    self.exits.insert(name, status);
                    self.heartbeat(client, None, true);
                    continue;
                }
                Order::Run { .. } => ensure!(
                    Promise::Hosts,
                    false,
                    "a host that offered jobs gets {order:?}"
                ),
            }
            self.ask(client, Request::NextOrder);
        }
    }

    pub fn view(&self) -> View {
        let rules = self.state.hosts().unwrap();
        let statuses = rules.statuses();
        let view_of = |(name, host): (&String, &Host)| {
            let status = statuses.iter().find(|it| it.name == *name).unwrap();
            (
                name.clone(),
                HostView {
                    duty: host.duty.clone(),
                    failures: status.failures,
                },
            )
        };
        View {
            hosts: self.hosts.iter().map(view_of).collect(),
            members: rules.members(),
            culprit: rules.culprit_name(),
            is_asked: self.notices > 0
                && self
                    .hosts
                    .values()
                    .any(|it| !it.agents.is_empty() && matches!(it.duty, Duty::Run { .. })),
            exits: self.exits.clone(),
            blamed: statuses
                .iter()
                .map(|it| (it.name.clone(), it.failures))
                .collect(),
        }
    }
}
