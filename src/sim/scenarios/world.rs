//! The rules, a clock, and the named clients that a script drives.

use std::collections::VecDeque;
use std::time::Duration;

use super::requests::{self, Words};
use super::{hosts, show};
use crate::budget::Payload;
use crate::cluster::layout::Layout;
use crate::cluster::task::TaskId;
use crate::limits::{self, Limits, check_value, heartbeat_interval};
use crate::protocol::hosts::{Admission, Order};
use crate::protocol::lease::LockReport;
use crate::protocol::link::Control;
use crate::protocol::sync_point::Proposal;
use crate::protocol::{Heartbeat, Hello, OpenSection, Reply, Request, RequestId, decode};
use crate::state::{CallId, ClientId, Config, Input, Response, State, Time};
use crate::text::{parse_duration, show_duration};

/// The latest request of one slot.
#[derive(Clone)]
struct Call {
    /// The script's words, which label its reply.
    label: String,
    sequence: u64,
    request: Request,
    payload: Vec<u8>,
    is_waiting: bool,
    /// Its slot holds a watch, which any other request there would end.
    is_watch: bool,
}

/// Its incarnation, and its pid, are its place in the list, from 1.
struct Client {
    name: String,
    hello: Hello,
    /// `None` while it sends no heartbeats by itself.
    next_heartbeat: Option<Time>,
    probe: u64,
    slots: Vec<Call>,
    last_slot: usize,
    /// Set if it is a host.
    host: Option<hosts::Host>,
}

pub struct World {
    config: Config,
    /// The hosts that have been answered, with their orders.
    orders: VecDeque<(usize, Option<Order>)>,
    state: State,
    now: Time,
    next_tick: Time,
    clients: Vec<Client>,
    /// The output of the command that is running.
    lines: Vec<String>,
    /// The clock is running, so each line says when it came.
    shows_time: bool,
}

impl World {
    pub fn new(jobs: &str, options: &[&str]) -> World {
        let options = Words::new(options);
        let defaults = Limits::default();
        let limits = Limits::default()
            .value_bytes(options.number("max-value").unwrap_or(defaults.value_bytes))
            .store_bytes(options.number("max-store").unwrap_or(defaults.store_bytes))
            .key_bytes(options.number("max-key").unwrap_or(defaults.key_bytes))
            .watch_bytes(options.number("max-watch").unwrap_or(defaults.watch_bytes));
        let config = Config {
            hosts: hosts::policy(jobs, &options),
            recovery_timeout: Duration::ZERO,
            incarnation: 1,
            protection: Default::default(),
            presets: None,
            may_have_predecessor: options.plain.contains(&"successor"),
            layout: match jobs.starts_with("hosts=") {
                true => Layout::default(),
                false => requests::layout(jobs),
            },
            recoverable: Vec::from_iter(options.option("recoverable").map(str::to_owned)),
            run_id: options.option("run-id").unwrap_or_default().to_owned(),
            heartbeat_timeout: limits::HEARTBEAT_TIMEOUT,
            reconnect_grace: limits::RECONNECT_GRACE,
            shutdown_timeout: options
                .duration("shutdown-timeout")
                .unwrap_or(limits::SHUTDOWN_TIMEOUT),
            wait_for_all: !options.plain.contains(&"no-wait-for-all"),
            limits,
            devices_timeout: options.duration("devices-timeout"),
            single_generation: options.plain.contains(&"single-generation"),
            started_at: std::time::UNIX_EPOCH,
            host: "own".into(),
        };
        let mut state = State::new(config.clone());
        if let Some((key, value)) = options.option("set").and_then(|pair| pair.split_once('=')) {
            state.preset(key, value.into()).unwrap();
        }
        World {
            config,
            orders: VecDeque::new(),
            state,
            now: Time::ZERO,
            next_tick: Time::ZERO,
            clients: Vec::new(),
            lines: Vec::new(),
            shows_time: false,
        }
    }

    /// Runs one command, and returns its output.
    pub fn run(&mut self, command: &[&str]) -> Vec<String> {
        match *command {
            ["start", name, ref rest @ ..] => self.start(name, &Words::new(rest)),
            ["host", name, jobs, ref rest @ ..] => {
                let options = Words::new(rest);
                self.start(name, &Words::new(&[]));
                let place = self.clients.len() - 1;
                let (host, request) = hosts::Host::enlisting(name, jobs, &options);
                self.clients[place].host = Some(host);
                self.begin_call(place, "enlist".to_owned(), request, Vec::new());
            }
            ["reap", name] => {
                let host = self
                    .clients
                    .iter()
                    .find(|it| it.name == name)
                    .unwrap()
                    .hello
                    .client;
                self.start(&format!("reaper of {name}"), &Words::new(&[]));
                let request = Request::HostEnded { host };
                self.begin_call(
                    self.clients.len() - 1,
                    "confirm".to_owned(),
                    request,
                    Vec::new(),
                );
            }
            ["hosts"] => {
                let snapshot = self.state.snapshot(self.now);
                hosts::statuses(&snapshot)
                    .into_iter()
                    .for_each(|line| self.say(line));
            }
            ["form", ref names @ ..] => self.form(names),
            ["wait", time] => self.wait(parse_duration(time).unwrap()),
            ["pause", time] => self.now += parse_duration(time).unwrap(),
            ["exit", rank, since, ref how @ ..] => self.apply(
                None,
                Input::ProcessExited {
                    rank: rank.parse().unwrap(),
                    since_generation: Words::new(&[since]).number("since").unwrap(),
                    how: how.join(" "),
                },
            ),
            ["lose-relay", host, ref rest @ ..] => self.lose_relay(host, &Words::new(rest)),
            ["stop"] => self.apply(None, Input::Stop),
            ["probe"] => self.apply(None, Input::ProbeMembers),
            ["may-stop?"] => self.say(self.state.tasks_know_the_end().to_string()),
            ["awaits-relay?"] => self.say(self.state.end_awaits_a_relay(self.now).to_string()),
            ["status"] => self.status(),
            [name, ref action @ ..] => {
                let name = name
                    .strip_suffix(':')
                    .unwrap_or_else(|| panic!("{name} is no command"));
                self.act(self.place_of(name), action);
            }
            [] => {}
        }
        // As in the server, a deadline that is due does not wait for the next input.
        self.wait(Duration::ZERO);
        std::mem::take(&mut self.lines)
    }

    fn place_of(&self, name: &str) -> usize {
        let place = self.clients.iter().rposition(|client| client.name == name);
        place.unwrap_or_else(|| panic!("{name} has not started"))
    }

    fn say(&mut self, line: String) {
        if self.shows_time {
            self.lines
                .push(format!("at {}: {line}", show_duration(self.now)));
        } else {
            self.lines.push(line);
        }
    }

    fn status(&mut self) {
        for line in self.state.snapshot(self.now).to_string().lines() {
            self.say(line.to_owned());
        }
    }

    fn start(&mut self, name: &str, words: &Words<'_>) {
        let hello = Hello {
            nonce: [0; 16],
            run_id: words.option("run-id").unwrap_or_default().to_owned(),
            client: self.clients.len() as ClientId + 1,
            task: words
                .plain
                .first()
                .map(|task| task.parse::<TaskId>().unwrap()),
            slot: None,
            attempt: 0,
            resume: words
                .number("knew-coordinator")
                .map(|incarnation| (incarnation, 1)),
        };
        let name = name.to_owned();
        self.clients.push(Client {
            name,
            hello,
            next_heartbeat: None,
            probe: 0,
            slots: Vec::new(),
            last_slot: 0,
            host: None,
        });
        self.attach(self.clients.len() - 1);
    }

    /// Starts a client for each task and joins them all, with no output but the event.
    fn form(&mut self, names: &[&str]) {
        for (rank, name) in (0..).zip(names) {
            let task = self.state.config().layout.task(rank).to_string();
            self.start(name, &Words::new(&[&task]));
            self.act(self.clients.len() - 1, &["join"]);
        }
        self.lines
            .retain(|line| !line.contains(" join -> generation "));
    }

    fn attach(&mut self, place: usize) {
        let hello = &mut self.clients[place].hello;
        hello.attempt += 1;
        let hello = hello.clone();
        self.apply(
            Some(place),
            Input::Attach {
                hello,
                reached_at: None,
            },
        );
    }

    fn lose_relay(&mut self, host: &str, words: &Words<'_>) {
        let mut controls = Vec::new();
        for name in &words.plain {
            let place = self.place_of(name);
            self.clients[place].next_heartbeat = None;
            let Hello {
                client, attempt, ..
            } = self.clients[place].hello;
            controls.push(Control { client, attempt });
        }
        let input = Input::RelayLost {
            host: host.to_owned(),
            silence: words.duration("silence").unwrap_or_default(),
            controls,
        };
        self.apply(None, input);
    }

    fn wait(&mut self, duration: Duration) {
        let end = self.now + duration;
        self.shows_time = !duration.is_zero();
        loop {
            self.obey_orders();
            let heartbeats = self.clients.iter().enumerate();
            let heartbeat = heartbeats
                .filter_map(|(place, client)| Some((client.next_heartbeat?, place)))
                .min();
            match heartbeat {
                Some((due, place)) if due < self.next_tick && due <= end => {
                    self.now = self.now.max(due);
                    self.heartbeat(place, Heartbeat::default());
                }
                _ if self.next_tick <= end => {
                    self.now = self.now.max(self.next_tick);
                    self.apply(None, Input::Tick);
                }
                _ => break,
            }
        }
        self.now = end;
        self.shows_time = false;
    }

    /// A host answers each roll call at once, unless it is slow, and always waits for its next order.
    fn obey_orders(&mut self) {
        while let Some((place, order)) = self.orders.pop_front() {
            let Some(host) = &mut self.clients[place].host else {
                continue;
            };
            if let Some(report) = order.as_ref().and_then(|order| host.obey(order)) {
                self.begin_call(place, String::new(), report, Vec::new());
            }
            if !matches!(order, Some(Order::Exit { .. })) {
                self.begin_call(
                    place,
                    "next-order".to_owned(),
                    Request::NextOrder,
                    Vec::new(),
                );
            }
        }
    }

    fn act(&mut self, place: usize, action: &[&str]) {
        let client = &mut self.clients[place];
        let mut heartbeat = Heartbeat::default();
        match *action {
            ["freeze"] => return client.next_heartbeat = None,
            ["close"] => {
                client.next_heartbeat = None;
                let Hello {
                    client, attempt, ..
                } = client.hello;
                return self.apply(None, Input::ControlClosed { client, attempt });
            }
            ["reset"] => {
                client.next_heartbeat = None;
                let Hello {
                    client, attempt, ..
                } = client.hello;
                return self.apply(None, Input::ControlBroken { client, attempt });
            }
            ["reconnect"] => return self.attach(place),
            ["stale-hello"] => {
                let mut hello = client.hello.clone();
                hello.attempt -= 1;
                let reached_at = None;
                return self.apply(None, Input::Attach { hello, reached_at });
            }
            ["resend"] => {
                let slot = client.last_slot;
                return self.send(place, slot);
            }
            ["heartbeat"] => {}
            ["cancel"] => heartbeat.cancels.push(client.last_request()),
            ["ack"] => heartbeat.acks.push(client.last_request()),
            ["unlock", ticket] => {
                let last_ticket = ticket.parse().unwrap();
                heartbeat.locks = Some(LockReport {
                    stamp: 1,
                    last_ticket,
                    tickets: Vec::new(),
                });
            }
            ["goodbye", ref how @ ..] => heartbeat.goodbye = Some(how.join(" ")),
            ["report", code, ref message @ ..] => {
                heartbeat.report = Some((requests::code(code), message.join(" ")));
            }
            ["report-and-go", code] => {
                heartbeat.report = Some((requests::code(code), "an error".to_owned()));
                heartbeat.goodbye = Some("was dropped".to_owned());
            }
            ["section", name, ref options @ ..] => {
                let options = Words::new(options);
                heartbeat.sections.push(OpenSection {
                    name: name.to_owned(),
                    age: options.duration("age").unwrap(),
                    limit: options.duration("limit").unwrap(),
                });
            }
            ["propose", ref options @ ..] => {
                let options = Words::new(options);
                heartbeat.proposal = Some(Proposal {
                    notice: options.number("notice").unwrap(),
                    step: options.number("step").unwrap(),
                });
            }
            _ => return self.call(place, action),
        }
        let lines = self.lines.len();
        if let Some(response) = self.heartbeat(place, heartbeat)
            && lines == self.lines.len()
            && action == ["heartbeat"]
        {
            self.say(format!("{} hears {response}", self.clients[place].name));
        }
    }

    /// Returns the response, as it is shown.
    fn heartbeat(&mut self, place: usize, mut heartbeat: Heartbeat) -> Option<String> {
        let sender = &mut self.clients[place];
        if sender.next_heartbeat.is_some() {
            sender.next_heartbeat =
                Some(self.now + heartbeat_interval(self.config.heartbeat_timeout));
        }
        heartbeat.probe = sender.probe;
        let Hello {
            client, attempt, ..
        } = sender.hello;
        match self.step(Input::Heartbeat {
            client,
            attempt,
            heartbeat,
        }) {
            Some(Response::Heartbeat(response)) => Some(show::notice(&response)),
            _ => None,
        }
    }

    fn call(&mut self, place: usize, action: &[&str]) {
        let words = Words::new(action);
        let client = &mut self.clients[place];
        let host = format!("h{}", client.hello.task.as_ref().map_or(0, TaskId::index));
        let label = words.plain[..words.plain.len().min(2)].join(" ");
        let (request, payload) = match client.host.as_ref().and_then(|it| it.report(&words)) {
            Some(report) => (report, Vec::new()),
            None => requests::parse(&words, &host, place as u32 + 1),
        };
        self.begin_call(place, label, request, payload);
    }

    fn begin_call(&mut self, place: usize, label: String, request: Request, payload: Vec<u8>) {
        let client = &mut self.clients[place];
        let continues_watch = request == Request::NextChanges;
        let is_free = |call: &Call| !call.is_waiting && call.is_watch == continues_watch;
        let slot = client
            .slots
            .iter()
            .position(is_free)
            .unwrap_or(client.slots.len());
        let call = Call {
            label,
            sequence: client.slots.get(slot).map_or(1, |last| last.sequence + 1),
            is_watch: continues_watch
                || matches!(request, Request::Watch { .. } | Request::WatchTasks),
            request,
            payload,
            is_waiting: true,
        };
        match client.slots.get_mut(slot) {
            Some(last) => *last = call,
            None => client.slots.push(call),
        }
        client.last_slot = slot;
        self.send(place, slot);
    }

    fn send(&mut self, place: usize, slot: usize) {
        let Call {
            sequence,
            request,
            payload,
            ..
        } = self.clients[place].slots[slot].clone();
        // The server refuses a payload that is too large as it arrives.
        let payload = check_value(payload.len(), self.config.limits.value_bytes)
            .map(|()| Payload::new(payload, self.state.budget()));
        let call = CallId {
            client: self.clients[place].hello.client,
            slot: slot as u32,
        };
        self.apply(
            None,
            Input::Request {
                call,
                sequence,
                request,
                payload,
            },
        );
    }

    /// `sender` is the client that an attach comes from.
    fn apply(&mut self, sender: Option<usize>, input: Input) {
        match (self.step(input), sender) {
            (Some(Response::Welcome(params)), Some(place)) => {
                let client = &mut self.clients[place];
                client.hello.resume = Some((params.incarnation, params.session_id));
                client.next_heartbeat = Some(self.now);
            }
            (Some(Response::Refusal(refusal)), _) => {
                self.say(format!("refused: {}", show::error(&refusal)))
            }
            (Some(Response::RootCause(cause)), _) => {
                self.say(format!("root cause: {}", show::error(&cause)))
            }
            _ => {}
        }
    }

    /// Applies an input, and shows its output in the order in which a server carries it out.
    fn step(&mut self, input: Input) -> Option<Response> {
        let output = self.state.apply(self.now, input);
        self.next_tick = output.next_tick.unwrap_or(self.next_tick);
        for (call, answer) in &output.replies {
            let place = call.client as usize - 1;
            let client = &mut self.clients[place];
            let call = &mut client.slots[call.slot as usize];
            call.is_waiting = false;
            let is_done = *answer.reply() == Reply::Done;
            let line = match call.request {
                Request::HostReport { .. } if is_done => continue,
                Request::Enlist { .. } | Request::EnlistJobs { .. } if is_done => {
                    let admission: Admission = decode(answer.payload().next().unwrap()).unwrap();
                    let Some(exit) = admission.exit else {
                        self.orders.push_back((place, None));
                        continue;
                    };
                    format!("{} is to {}", client.name, hosts::order(&exit))
                }
                // A host that has died hears nothing.
                Request::NextOrder if client.next_heartbeat.is_none() => continue,
                Request::NextOrder if is_done => {
                    let order = decode(answer.payload().next().unwrap()).unwrap();
                    let line = format!("{} is to {}", client.name, hosts::order(&order));
                    self.orders.push_back((place, Some(order)));
                    line
                }
                _ => format!("{} {} -> {}", client.name, call.label, show::answer(answer)),
            };
            self.say(line);
        }
        // Clients that hear the same share a line.
        let mut heard: Vec<(Vec<String>, String)> = Vec::new();
        for (client, notice) in &output.notices {
            let client = &mut self.clients[*client as usize - 1];
            client.probe = notice.probe;
            let news = show::notice(notice);
            match heard.iter_mut().find(|(_, known)| *known == news) {
                Some((names, _)) if names.contains(&client.name) => {}
                Some((names, _)) => names.push(client.name.clone()),
                None => heard.push((vec![client.name.clone()], news)),
            }
        }
        for (names, news) in heard {
            self.say(format!("notice to {}: {news}", names.join(" ")));
        }
        for client in &output.disconnects {
            let client = &mut self.clients[*client as usize - 1];
            client.next_heartbeat = None;
            let line = format!("{} is disconnected", client.name);
            self.say(line);
        }
        for event in &output.events {
            self.say(format!("event: {}", show::event(event)));
        }
        output.response
    }
}

impl Client {
    fn last_request(&self) -> RequestId {
        RequestId {
            slot: self.last_slot as u32,
            sequence: self.slots[self.last_slot].sequence,
        }
    }
}
