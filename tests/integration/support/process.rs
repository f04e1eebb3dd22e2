//! Real processes: the binary, the examples, and this test program as a scripted task.

use std::io::{BufRead, BufReader, Read};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::OnceLock;
use std::{env, fs, thread};

use coordination_service::{Agent, Code, Result};
use crossbeam_channel::{Receiver, RecvTimeoutError, unbounded};
use rustix::process::{Pid, Signal, kill_process};

use super::{LONG, TOKEN, eventually, ms};

pub const BINARY: &str = env!("CARGO_BIN_EXE_coordinator");
const TEMP_DIRS: &str = concat!(env!("CARGO_TARGET_TMPDIR"), "/processes");

/// A command that sees no launcher's variables, whatever started the tests.
///
/// It has a `TMPDIR` of its own, so it sees neither the user's list of runs nor another test's.
pub fn command(program: impl AsRef<Path>, arguments: &[&str]) -> Command {
    let temp_dir = Path::new(TEMP_DIRS).join(format!("{:x}", rand::random::<u64>()));
    fs::create_dir_all(&temp_dir).unwrap();
    let mut command = Command::new(program.as_ref());
    command
        .args(arguments)
        .env_clear()
        .envs(env::vars_os().filter(|(name, _)| name == "PATH" || name == "HOME"))
        .env("TMPDIR", temp_dir)
        .stdin(Stdio::null());
    command
}

/// The binary, or the one that `TESTED_BINARY` names, such as an earlier release's.
pub fn binary() -> String {
    env::var("TESTED_BINARY").unwrap_or(BINARY.to_owned())
}

/// Says why a test cannot run on this machine. Where `CI` is set, that fails the test.
#[track_caller]
pub fn skip(reason: &str) {
    assert!(
        env::var_os("CI").is_none(),
        "CI skips no test, but {reason}"
    );
    eprintln!("skipped, since {reason}");
}

/// The binary, with arguments that hold no spaces.
pub fn coordinator(arguments: &str) -> Command {
    command(binary(), &arguments.split_whitespace().collect::<Vec<_>>())
}

/// The binary under a `ulimit`.
pub fn limited(ulimit: &str, arguments: &str) -> Command {
    command(
        "sh",
        &[
            "-c",
            &format!("ulimit {ulimit} && exec \"$0\" {arguments}"),
            BINARY,
        ],
    )
}

pub fn example(name: &str) -> PathBuf {
    // `cargo test` has built them already, but `cargo test --test integration` has not.
    static BUILT: OnceLock<()> = OnceLock::new();
    BUILT.get_or_init(|| {
        let mut build = Command::new(env!("CARGO"));
        build
            .args(["build", "--quiet", "--examples"])
            .args((!cfg!(debug_assertions)).then_some("--release"));
        // Cargo sets these for a test. ring's build script watches them, so everything would be built again.
        for (name, _) in env::vars_os() {
            let text = name.to_string_lossy();
            if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
                build.env_remove(&name);
            }
        }
        assert!(build.status().unwrap().success());
    });
    Path::new(BINARY).with_file_name("examples").join(name)
}

/// A directory that is removed on drop.
pub struct Scratch(pub PathBuf);

impl Scratch {
    pub fn new() -> Scratch {
        let path = env::temp_dir().join(format!("coordinator-test-{:x}", rand::random::<u64>()));
        fs::create_dir(&path).unwrap();
        Scratch(path)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.join(name).to_str().unwrap().to_owned()
    }

    pub fn file(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        fs::write(self.path(name), content).unwrap();
        self.path(name)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.0);
    }
}

/// A process whose two output streams are read as one. It is killed on drop.
pub struct Running {
    pub child: Child,
    lines: Receiver<String>,
    seen: String,
    /// The `TMPDIR` that [`command`] made for it.
    temp_dir: Option<Scratch>,
}

/// After SIGSTOP it waits until the process has stopped, since its threads run on for a moment.
pub fn signal(pid: u32, signal: Signal) {
    kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
    if signal == Signal::STOP {
        eventually("the process has stopped", || !has_running_thread(pid));
    }
}

/// One that waits for a child of `vfork` runs nothing more, and shows as waiting for a disk.
fn has_running_thread(pid: u32) -> bool {
    let threads = fs::read_dir(format!("/proc/{pid}/task"))
        .into_iter()
        .flatten()
        .flatten();
    let mut stats = threads.filter_map(|it| fs::read_to_string(it.path().join("stat")).ok());
    stats.any(|stat| stat.contains(") R ") || stat.contains(") S "))
}

/// Whether a process has ended, even if nobody has reaped it.
pub fn has_ended(pid: u32) -> bool {
    !fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z"))
}

/// The number that follows `label` in `text`.
pub fn number_after(text: &str, label: &str) -> u32 {
    let rest = text
        .split_once(label)
        .unwrap_or_else(|| panic!("no {label:?} in: {text}"))
        .1
        .trim_start();
    rest[..rest
        .find(|c: char| !c.is_ascii_digit())
        .unwrap_or(rest.len())]
        .parse()
        .unwrap()
}

impl Running {
    pub fn start(mut command: Command) -> Running {
        let (reader, writer) = std::io::pipe().unwrap();
        let child = command
            .stdout(writer.try_clone().unwrap())
            .stderr(writer)
            .spawn()
            .unwrap();
        let mut running = Running::reading(child, reader);
        let mut values = command
            .get_envs()
            .filter_map(|(_, value)| value.map(Path::new));
        let own = values.find(|path| path.parent() == Some(Path::new(TEMP_DIRS)));
        running.temp_dir = own.map(|path| Scratch(path.to_owned()));
        running
    }

    /// The binary, where it finds this `run` and its token.
    pub fn client(&self, arguments: &str) -> Command {
        let client = coordinator(arguments);
        // By way of a link, so that the client's end does not remove the directory.
        let shared = &self.temp_dir.as_ref().unwrap().0;
        let (_, own) = client
            .get_envs()
            .find(|(name, _)| *name == "TMPDIR")
            .unwrap();
        let own = PathBuf::from(own.unwrap());
        fs::remove_dir(&own).unwrap();
        std::os::unix::fs::symlink(shared, &own).unwrap();
        client
    }

    pub fn reading(child: Child, output: impl Read + Send + 'static) -> Running {
        let (sender, lines) = unbounded();
        let mut output = BufReader::new(output)
            .split(b'\n')
            .map_while(|line| line.ok());
        thread::spawn(move || {
            output.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Running {
            child,
            lines,
            seen: String::new(),
            temp_dir: None,
        }
    }

    fn next_line(&mut self) -> Option<String> {
        let line = self.lines.recv_timeout(LONG);
        assert_ne!(
            line,
            Err(RecvTimeoutError::Timeout),
            "it hangs, after:\n{}",
            self.seen
        );
        line.ok().inspect(|line| self.seen += &format!("{line}\n"))
    }

    /// Reads on until a line has `words`, and returns that line.
    #[track_caller]
    pub fn expect(&mut self, words: &str) -> String {
        let found = std::iter::from_fn(|| self.next_line()).find(|line| line.contains(words));
        found.unwrap_or_else(|| panic!("no {words:?} in:\n{}", self.seen))
    }

    pub fn signal(&self, which: Signal) {
        signal(self.child.id(), which);
    }

    /// Waits for the exit, checks its code, and returns all the output.
    #[track_caller]
    pub fn finish(mut self, code: i32) -> String {
        while self.next_line().is_some() {}
        assert_eq!(
            self.child.wait().unwrap().code(),
            Some(code),
            "{}",
            self.seen
        );
        std::mem::take(&mut self.seen)
    }

    /// A field of `/proc/PID/status`.
    pub fn usage(&self, field: &str) -> u32 {
        number_after(
            &fs::read_to_string(format!("/proc/{}/status", self.child.id())).unwrap(),
            field,
        )
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = (self.child.kill(), self.child.wait());
    }
}

#[track_caller]
pub fn output(command: Command, code: i32) -> String {
    Running::start(command).finish(code)
}

pub fn listening(command: Command) -> (Running, SocketAddr) {
    let mut server = Running::start(command);
    let line = server.expect("listening on ");
    let address = line
        .split_once("listening on ")
        .unwrap()
        .1
        .split(' ')
        .next()
        .unwrap()
        .parse()
        .unwrap();
    (server, address)
}

pub fn server(options: &str) -> (Running, SocketAddr) {
    listening(coordinator(&format!("serve --bind 127.0.0.1:0 {options}")))
}

/// This program's arguments and variable for running `script` as a task.
pub fn actor_command(script: &str) -> Command {
    let mut actor = command(
        env::current_exe().unwrap(),
        &[
            "--ignored",
            "--exact",
            "support::process::actor",
            "--nocapture",
            "-q",
        ],
    );
    actor.env("ACTOR_SCRIPT", script);
    actor
}

/// The variables of a task that has [`TOKEN`], and TLS or not.
pub fn access(tls: bool) -> [(&'static str, &'static str); 2] {
    [
        ("COORDINATOR_TOKEN", TOKEN),
        ("COORDINATOR_TLS", if tls { "1" } else { "0" }),
    ]
}

pub fn start_actor(address: SocketAddr, rank: usize, script: &str) -> Running {
    start_actor_with(address, rank, script, &[])
}

pub fn start_actor_with(
    address: SocketAddr,
    rank: usize,
    script: &str,
    variables: &[(&str, &str)],
) -> Running {
    let mut actor = actor_command(script);
    actor.envs(variables.iter().copied());
    actor
        .env("COORDINATOR_ADDRESS", address.to_string())
        .env("COORDINATOR_TASK", rank.to_string());
    Running::start(actor)
}

fn act(script: &str) -> Result<()> {
    let agent = Agent::connect_from_env()?;
    println!(
        "joined as {} of {}, pid {}",
        agent.rank(),
        agent.world_size(),
        std::process::id()
    );
    for step in script.split(';') {
        match step.trim().split_once(' ').unwrap_or((step.trim(), "")) {
            ("barrier", name) => agent.world().barrier(name, LONG)?,
            ("get", key) => drop(agent.store().get(key, LONG)?),
            ("pop", queue) => drop(agent.store().pop(queue, LONG)?),
            ("set", key) => agent.store().set(key, "")?,
            ("sleep", millis) => thread::sleep(ms(millis.parse().unwrap())),
            ("report", message) => agent.report_error(Code::DataLoss, message)?,
            ("work", _) => loop {
                agent.check()?;
                thread::sleep(ms(1));
            },
            ("panic", _) => panic!("a bug"),
            ("return", _) => drop(fs::read("/no/such/file")?),
            ("rejoin", _) => agent
                .reset()
                .and_then(|()| agent.connect())
                .map(|()| println!("generation {}", agent.generation()))?,
            ("leave", _) => agent.leave()?,
            ("shutdown", _) => agent.shutdown()?,
            ("signals", _) => {
                let flag = std::sync::Arc::default();
                signal_hook::flag::register(signal_hook::consts::SIGUSR1, flag).unwrap();
                // A signal sent to a thread's own id goes to that thread.
                println!(
                    "thread {}",
                    fs::read_link("/proc/thread-self")?
                        .file_name()
                        .unwrap()
                        .display()
                );
                let began = std::time::Instant::now();
                let error = agent.store().get("never", ms(2000)).unwrap_err();
                println!("{} after {} ms", error.code(), began.elapsed().as_millis());
            }
            unknown => panic!("{unknown:?}"),
        }
        println!("did {}", step.trim());
    }
    Ok(())
}

#[test]
#[ignore = "not a test, but the body of the processes that other tests start"]
fn actor() {
    let Ok(script) = env::var("ACTOR_SCRIPT") else {
        return;
    };
    env_logger::Builder::from_env(env_logger::Env::default().default_filter_or("warn")).init();
    if let Err(error) = act(&script) {
        println!(
            "{} with root cause: {}",
            error.code(),
            error.root_cause().unwrap_or(&error)
        );
        std::process::exit(1);
    }
}

/// A user id under which nothing runs, not even another copy of the tests.
pub fn unused_user() -> u32 {
    rand::random_range(50_000..60_000)
}
