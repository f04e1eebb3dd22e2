//! The coordinator's process, the tasks' processes, and the figures.

use std::io::{BufRead, BufReader, Lines, Write};
use std::ops::Range;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, SystemTime};
use std::{env, fs};

use coordination_service::{Agent, AgentBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

pub const BINARY: &str = env!("CARGO_BIN_EXE_coordinator");
pub const TIMEOUT: Duration = Duration::from_secs(120);

const TOKEN: &str = "a token for measuring on loopback only";

/// Whether every connection has TLS.
pub static TLS: OnceLock<bool> = OnceLock::new();

/// Whether the coordinator listens on the second address that `loopback-only` gives to loopback.
pub static IS_ACROSS_HOSTS: AtomicBool = AtomicBool::new(false);

fn has_tls() -> bool {
    TLS.get() == Some(&true)
}

pub fn agent(address: &str, rank: usize) -> AgentBuilder {
    let builder = Agent::builder(address, rank);
    if has_tls() {
        builder.token(TOKEN).tls(true)
    } else {
        builder
    }
}

pub fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(
        Resource::Nofile,
        Rlimit {
            current: limit.maximum,
            ..limit
        },
    )
    .unwrap();
}

/// Milliseconds on a clock that all processes share.
pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() * 1e3
}

pub fn report(workload: &str, number: usize, value: f64, unit: &str) {
    let peer = if has_tls() { "ours-tls" } else { "ours" };
    println!(
        r#"{{"peer": "{peer}", "workload": "{workload}", "tasks": {number}, "value": {value:.3}, "unit": "{unit}"}}"#
    );
}

pub fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values = Vec::from_iter(values);
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// What a process has used, in milliseconds. The kernel gives it in hundredths of a second.
pub fn processor_time(pid: u32) -> f64 {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap();
    let (_, after_name) = stat.rsplit_once(") ").unwrap();
    let user_and_system = after_name.split(' ').skip(11).take(2);
    user_and_system
        .map(|ticks| 10.0 * ticks.parse::<f64>().unwrap())
        .sum()
}

/// A child that is killed on drop, and the lines that it prints.
pub struct Process {
    pub child: Child,
    lines: Lines<BufReader<ChildStdout>>,
}

impl Process {
    pub fn start(command: &mut Command) -> Process {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Process {
            lines: BufReader::new(child.stdout.take().unwrap()).lines(),
            child,
        }
    }

    pub fn line(&mut self) -> String {
        self.lines.next().expect("a process ended early").unwrap()
    }

    /// A field of `/proc/PID/status`.
    pub fn usage(&self, field: &str) -> f64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap();
        let (_, rest) = status.split_once(field).unwrap();
        rest.split_whitespace().next().unwrap().parse().unwrap()
    }

    pub fn cpu(&self) -> f64 {
        processor_time(self.child.id())
    }

    /// The processor time of the present threads whose names begin with `name`, in milliseconds.
    pub fn thread_cpu(&self, name: &str) -> f64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.child.id()))
            .unwrap()
            .flatten();
        let threads = threads.filter(|thread| {
            fs::read_to_string(thread.path().join("comm")).is_ok_and(|own| own.starts_with(name))
        });
        let stats =
            threads.filter_map(|thread| fs::read_to_string(thread.path().join("schedstat")).ok());
        stats
            .map(|stat| stat.split(' ').next().unwrap().parse::<f64>().unwrap() / 1e6)
            .sum()
    }

    pub fn descriptors(&self) -> f64 {
        fs::read_dir(format!("/proc/{}/fd", self.child.id()))
            .unwrap()
            .count() as f64
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Server {
    pub process: Process,
    pub address: String,
}

impl Server {
    pub fn start(tasks: usize) -> Server {
        Server::start_for(tasks, "")
    }

    pub fn start_for(tasks: usize, options: &str) -> Server {
        let server = Server::start_with("true", &format!("--tasks {tasks} {options}"));
        let began = now();
        // As with the peers, the server's own start is not timed. That includes starting its threads.
        while server.process.usage("Threads:") < 2.0 * tasks as f64 && now() - began < 5000.0 {
            std::thread::sleep(Duration::from_millis(10));
        }
        server
    }

    /// `prelude` is a shell command that runs first.
    pub fn start_with(prelude: &str, options: &str) -> Server {
        Server::logging_to(Stdio::null(), prelude, options)
    }

    pub fn logging_to(log: Stdio, prelude: &str, options: &str) -> Server {
        let ip = match IS_ACROSS_HOSTS.load(Relaxed) {
            true => "192.0.2.1",
            false => "127.0.0.1",
        };
        Server::of_command(log, prelude, &format!("serve {options} --bind {ip}:0"))
    }

    /// A relay in front of this.
    pub fn relay(&self) -> Server {
        let command = format!("relay --address {} --bind 127.0.0.1:0", self.address);
        Server::of_command(Stdio::null(), "true", &command)
    }

    /// The role in which tasks time its share of their barriers.
    pub fn timing_role(&self) -> String {
        format!("server-time {}", self.process.child.id())
    }

    fn of_command(log: Stdio, prelude: &str, command: &str) -> Server {
        let tls = [("COORDINATOR_TLS", "1"), ("COORDINATOR_TOKEN", TOKEN)];
        let script = format!("{prelude} && exec \"$0\" {command} --address-file /dev/stdout");
        let mut process = Process::start(
            Command::new("sh")
                .args(["-c", &script, BINARY])
                .env("RUST_LOG", "off")
                .envs(tls.into_iter().filter(|_| has_tls()))
                .stderr(log),
        );
        Server {
            address: process.line(),
            process,
        }
    }

    pub fn prepare(&self, role: &str, ranks: Range<usize>) -> Process {
        prepare(&self.address, role, ranks)
    }

    /// Two processes, as the peers have, or more where one would have too many threads.
    pub fn prepare_all(&self, role: &str, tasks: usize) -> Vec<Process> {
        let count = tasks.div_ceil(2000).max(2).min(tasks);
        (0..count)
            .map(|part| self.prepare(role, part * tasks / count..(part + 1) * tasks / count))
            .collect()
    }
}

/// Starts `role` on these ranks, as threads of one process that waits for [`go`].
/// They are divided evenly among addresses with spaces between them.
pub fn prepare(address: &str, role: &str, ranks: Range<usize>) -> Process {
    let bounds = [ranks.start, ranks.end].map(|bound| bound.to_string());
    Process::start(
        Command::new(env::current_exe().unwrap())
            .args(["--tasks", role, address])
            .args(bounds)
            .args(has_tls().then_some("--tls")),
    )
}

pub fn go(processes: &mut [Process]) {
    for process in processes.iter_mut() {
        assert_eq!(process.line(), "ready");
    }
    for process in processes {
        let stdin = process.child.stdin.as_mut().unwrap();
        stdin.write_all(b"\n").unwrap();
    }
}

/// When the first and the last task came to one point in their work.
pub struct Moment {
    pub first: f64,
    pub last: f64,
}

/// Reads the times that the tasks noted: a line for each process, with `;` between its tasks.
pub fn moments(processes: &mut [Process]) -> Vec<Moment> {
    let mut moments: Vec<Moment> = Vec::new();
    for process in processes {
        for task in process.line().split(';') {
            for (place, stamp) in task.split_whitespace().enumerate() {
                let at: f64 = stamp.parse().unwrap();
                match moments.get_mut(place) {
                    Some(moment) => {
                        moment.first = moment.first.min(at);
                        moment.last = moment.last.max(at);
                    }
                    None => moments.push(Moment {
                        first: at,
                        last: at,
                    }),
                }
            }
        }
    }
    moments
}
