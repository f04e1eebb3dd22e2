//! A job whose hosts are each a `run` on this machine.

use std::fs;
use std::net::SocketAddr;
use std::process::Command;

use coordination_service::Store;
use coordination_service::status::{ClusterPhase, HostState, Status};

use super::eventually;
use super::process::*;

/// A task that runs until the file `done` is there.
pub const IDLE: &str = r#"echo "pid $$ is $COORDINATOR_RANK/$COORDINATOR_TASKS after $COORDINATOR_RESTART_COUNT"
    until [ -e done ]; do sleep 0.02; done"#;

pub struct Job {
    pub scratch: Scratch,
    script: String,
    pub address: Option<SocketAddr>,
}

impl Job {
    pub fn of(script: &str) -> Job {
        Job {
            scratch: Scratch::new(),
            script: script.to_owned(),
            address: None,
        }
    }

    pub fn training(steps: u32) -> Job {
        Job::of(&format!(
            "exec {} saved {steps} 5",
            example("train").display()
        ))
    }

    pub fn command(&self, name: &str, options: &str) -> Command {
        let mut run = coordinator(&format!("run {options}"));
        run.env("COORDINATOR_HOST", name)
            .current_dir(&self.scratch.0);
        run
    }

    pub fn host(&self, name: &str, options: &str) -> Command {
        let mut run = self.command(name, options);
        run.args(["--", "sh", "-c", &self.script]);
        run
    }

    /// Starts the host `a`, with the coordinator.
    pub fn hold(&mut self, options: &str) -> Running {
        let (run, address) = listening(self.host("a", &format!("--bind 127.0.0.1:0 {options}")));
        self.address = Some(address);
        self.await_state("a", |state| state != HostState::Lost);
        run
    }

    /// Returns once the host has come, so that hosts come in order.
    pub fn join(&self, name: &str, options: &str) -> Running {
        self.join_at(self.address.unwrap(), name, options)
    }

    pub fn join_at(&self, address: SocketAddr, name: &str, options: &str) -> Running {
        let run = Running::start(self.host(name, &format!("--join {address} {options}")));
        self.await_state(name, |state| state != HostState::Lost);
        run
    }

    pub fn store(&self) -> Store {
        Store::connect(self.address.unwrap()).unwrap()
    }

    pub fn status(&self) -> Status {
        self.store().status().unwrap()
    }

    pub fn await_state(&self, name: &str, is_awaited: impl Fn(HostState) -> bool) {
        let store = self.store();
        eventually(&format!("host {name} is as awaited"), || {
            let hosts = store.status().unwrap().hosts;
            hosts
                .iter()
                .any(|host| host.name == name && is_awaited(host.state))
        });
    }

    /// Waits until the generation has formed, and returns its size.
    pub fn await_running(&self, generation: u64) -> usize {
        let store = self.store();
        let mut size = 0;
        eventually("the generation runs", || {
            let status = store.status().unwrap();
            size = status.tasks.len();
            status.generation == generation && status.phase == ClusterPhase::Running
        });
        size
    }

    pub fn end(&self) {
        self.scratch.file("done", "");
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.scratch.path(name)).unwrap()
    }
}

/// The shell command of an actor, which follows `ACTOR_SCRIPT`.
pub fn actor_words() -> String {
    let actor = actor_command("");
    let words = Vec::from_iter(actor.get_args().map(|word| word.to_str().unwrap()));
    format!("{} {}", actor.get_program().display(), words.join(" "))
}

/// What follows `words` on the one line of each log that has them, which must be the same in all.
pub fn agreed(logs: &[String], words: &str) -> String {
    let rest = |log: &String| {
        let line = log.lines().find(|line| line.contains(words));
        let line = line.unwrap_or_else(|| panic!("no {words:?} in:\n{log}"));
        line.split_once(words).unwrap().1.to_owned()
    };
    let said = Vec::from_iter(logs.iter().map(rest));
    assert!(said.iter().all(|one| *one == said[0]), "{said:?}");
    said[0].clone()
}
