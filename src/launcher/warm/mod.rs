//! `--warm`: a standby Python for each task, which has imported what the task has. Times are by the supervisor's clock.
//!
//! This file starts, releases and ends standbys. What they import, and whether a warm start would equal a cold one,
//! is decided in the Python files.

mod notes;
mod sharing;

use std::env;
use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};

pub use self::sharing::Sharing;
use super::process::{Plan, Process, Spawner, Unread, Variables};
use crate::output::console::say;
use crate::protocol::backoff::AT_ONCE;
use crate::sys::{memory, private};

const HOOKS: [(&str, &str); 3] = [
    ("sitecustomize.py", include_str!("sitecustomize.py")),
    (
        "coordinator_standby.py",
        include_str!("coordinator_standby.py"),
    ),
    (
        "coordinator_guards.py",
        include_str!("coordinator_guards.py"),
    ),
];
/// The memory that is set aside for a standby until it is ready. One of PyTorch takes about half.
const STANDBY_BYTES: u64 = 768 << 20;
/// How long after a standby has been lost another is tried.
const RETRY: Duration = Duration::from_secs(60);
const TOO_LITTLE_MEMORY: &str = "a standby would have left this host too little memory";

/// Says why a program cannot be warmed. A wrapper would run its own lines early, and some flags skip the hook.
pub fn check_program(program: &[OsString]) -> Result<(), String> {
    let name = Path::new(&program[0]).file_name().unwrap_or_default();
    if !name.to_string_lossy().starts_with("python") {
        return Err(format!(
            "--warm needs a program that is Python itself, as in `python train.py`, and not {}",
            name.display()
        ));
    }
    let mut words = program[1..].iter().map(|word| word.to_string_lossy());
    while let Some(word) = words.next() {
        match word.strip_prefix('-') {
            None | Some("m") => return Ok(()),
            Some("W" | "X") => _ = words.next(),
            Some(flags) if flags.starts_with(['W', 'X']) => {}
            Some(flags)
                if !flags.is_empty() && flags.chars().all(|flag| "BOPbqsu".contains(flag)) => {}
            Some(_) => {
                return Err(format!(
                    "--warm does not work with Python's {word}; give a script, or -m and a module"
                ));
            }
        }
    }
    Err("--warm needs a script, or -m and a module".to_owned())
}

struct Standby {
    process: Unread,
    variables: Variables,
    release: File,
    is_ready: bool,
}

/// One local rank.
#[derive(Default)]
struct Slot {
    standby: Option<Standby>,
    /// Why it has none, and when it may have another.
    lack: Option<(&'static str, Duration)>,
    /// When its latest process was started, and whether that was warm.
    started: Option<(Duration, bool)>,
    /// The pipe that released it.
    released: Option<File>,
}

pub struct Standbys {
    /// It has the hooks, and each slot's files. The reaper removes it.
    directory: PathBuf,
    slots: Vec<Slot>,
    /// The other hosts' notes, which the slots have until they have run a task.
    borrowed: String,
    /// The latest reason for a slow start that was said, and when.
    said: Option<(&'static str, Duration)>,
}

impl Standbys {
    pub fn new(tasks: usize) -> io::Result<Standbys> {
        let directory =
            private::make_directory()?.join(format!("warm-{:x}", rand::random::<u64>()));
        Ok(Standbys {
            directory: std::path::absolute(directory)?,
            slots: (0..tasks).map(|_| Slot::default()).collect(),
            borrowed: String::new(),
            said: None,
        })
    }

    pub fn directory(&self) -> &Path {
        &self.directory
    }

    fn file(&self, local_rank: usize, kind: &str) -> PathBuf {
        self.directory
            .join(local_rank.to_string())
            .with_extension(kind)
    }

    /// A cleaner of temporary files may have removed them.
    fn write_hooks(&self) -> io::Result<()> {
        private::make_directory()?;
        fs::create_dir_all(&self.directory)?;
        let mut missing = HOOKS
            .iter()
            .filter(|(name, _)| !self.directory.join(name).exists());
        missing.try_for_each(|(name, text)| fs::write(self.directory.join(name), text))
    }

    fn hook(&self, plan: &mut Plan, role: &str, local_rank: usize) -> io::Result<()> {
        self.write_hooks()?;
        let mut path = self.directory.display().to_string();
        if let Some(own) = env::var("PYTHONPATH").ok().filter(|it| !it.is_empty()) {
            path += &format!(":{own}");
        }
        let slot = self.file(local_rank, "");
        plan.variables.extend([
            ("PYTHONPATH", path),
            ("COORDINATOR_WARM", format!("{role} {}", slot.display())),
        ]);
        Ok(())
    }

    pub fn are_ready(&self) -> bool {
        self.slots
            .iter()
            .all(|slot| slot.standby.as_ref().is_some_and(|it| it.is_ready))
    }

    /// How long ago the task's latest process was started.
    pub fn age_of_task(&self, now: Duration, local_rank: usize) -> Duration {
        now - self.slots[local_rank].started.map_or(now, |(at, _)| at)
    }

    pub fn own_notes(&self) -> String {
        fs::read_to_string(self.file(0, "imports")).unwrap_or_default()
    }

    /// Gives a spare the notes of a host that runs tasks. Returns whether there are any to follow.
    pub fn borrow_notes(&mut self, fetched: Option<String>) -> bool {
        if self.slots.iter().any(|slot| slot.started.is_some()) {
            return true;
        }
        if let Some(notes) = fetched.filter(|it| *it != self.borrowed && self.write_hooks().is_ok())
        {
            for local_rank in 0..self.slots.len() {
                // A standby must never read half of them.
                let draft = self.file(local_rank, "draft");
                let _ = fs::write(&draft, &notes)
                    .and_then(|()| fs::rename(&draft, self.file(local_rank, "imports")));
            }
            self.borrowed = notes;
        }
        !self.borrowed.is_empty()
    }

    /// Starts a standby for a task like that of `plan`, if one is due.
    pub fn prepare(&mut self, now: Duration, local_rank: usize, plan: Plan, spawner: &mut Spawner) {
        let slot = &self.slots[local_rank];
        if slot.standby.is_some() || slot.lack.is_some_and(|(_, retry)| now < retry) {
            return;
        }
        let growing = self
            .slots
            .iter()
            .filter_map(|it| it.standby.as_ref())
            .filter(|it| !it.is_ready);
        let started = match memory::headroom() >= (growing.count() as u64 + 1) * STANDBY_BYTES {
            true => self
                .spawn(local_rank, plan, spawner)
                .map_err(|_| "a standby could not be started"),
            false => Err(TOO_LITTLE_MEMORY),
        };
        let slot = &mut self.slots[local_rank];
        slot.lack = started.as_ref().err().map(|why| (*why, now + RETRY));
        slot.standby = started.ok();
    }

    fn spawn(
        &self,
        local_rank: usize,
        mut plan: Plan,
        spawner: &mut Spawner,
    ) -> io::Result<Standby> {
        let variables = plan.variables.clone();
        self.hook(&mut plan, "probe", local_rank)?;
        plan.program.splice(1..1, ["-c".into(), "pass".into()]);
        let pipe = self.file(local_rank, "release");
        let _ = (
            fs::remove_file(&pipe),
            fs::remove_file(self.file(local_rank, "ready")),
        );
        mkfifoat(CWD, &pipe, Mode::RUSR | Mode::WUSR)?;
        // As a reader too, it needs no other to open the pipe.
        let release = File::options()
            .read(true)
            .write(true)
            .custom_flags(OFlags::NONBLOCK.bits().cast_signed())
            .open(pipe)?;
        Ok(Standby {
            process: spawner.start_unread(&plan)?,
            variables,
            release,
            is_ready: false,
        })
    }

    /// Looks which are ready, and ends them all if memory has run short.
    pub fn review(&mut self, now: Duration, spawner: &mut Spawner) {
        let is_short = self.slots.iter().any(|it| it.standby.is_some()) && memory::headroom() == 0;
        for local_rank in 0..self.slots.len() {
            let is_ready = self.file(local_rank, "ready").exists();
            if is_short {
                self.discard(local_rank, (TOO_LITTLE_MEMORY, now + RETRY), spawner);
            } else if let Some(standby) = &mut self.slots[local_rank].standby {
                standby.is_ready = is_ready;
            }
        }
    }

    fn discard(
        &mut self,
        local_rank: usize,
        lack: (&'static str, Duration),
        spawner: &mut Spawner,
    ) {
        let slot = &mut self.slots[local_rank];
        slot.lack = Some(lack);
        if let Some(standby) = slot.standby.take() {
            spawner.end_group(standby.process.pid);
        }
    }

    /// Takes the end of any child.
    pub fn take_exit(&mut self, now: Duration, pid: u32, spawner: &mut Spawner) {
        let is_it = |slot: &Slot| {
            slot.standby
                .as_ref()
                .is_some_and(|it| it.process.pid == pid)
        };
        if let Some(local_rank) = self.slots.iter().position(is_it) {
            self.discard(local_rank, ("a standby has died", now + RETRY), spawner);
        }
    }

    /// A task's process has failed, or its generation has.
    pub fn note_failure(&mut self, now: Duration, local_rank: usize, spawner: &mut Spawner) {
        if matches!(self.slots[local_rank].started, Some((at, true)) if now - at < AT_ONCE) {
            self.discard(
                local_rank,
                ("the last warm start failed at once", Duration::MAX),
                spawner,
            );
        }
    }

    pub fn end(&mut self, spawner: &mut Spawner) {
        for local_rank in 0..self.slots.len() {
            self.discard(
                local_rank,
                ("this host had lost the job", Duration::ZERO),
                spawner,
            );
        }
    }

    /// Starts a task: by releasing its standby, or else cold.
    pub fn start(
        &mut self,
        now: Duration,
        local_rank: usize,
        mut plan: Plan,
        spawner: &mut Spawner,
    ) -> io::Result<Process> {
        let slot = &mut self.slots[local_rank];
        if let Some(standby) = &mut slot.standby {
            let line = notes::release(&standby.variables, &plan.variables);
            if standby.release.write_all(line.as_bytes()).is_err() {
                self.discard(
                    local_rank,
                    ("a standby could not be released", now),
                    spawner,
                );
            }
        }
        let slot = &mut self.slots[local_rank];
        let (standby, lack) = (slot.standby.take(), slot.lack.take());
        let is_first =
            slot.started.replace((now, standby.is_some())).is_none() && plan.generation == 1;
        if let Some(Standby {
            process, release, ..
        }) = standby
        {
            // A standby that has yet to open the pipe would lose the line with it.
            slot.released = Some(release);
            if !self.file(local_rank, "ready").exists() {
                self.explain(
                    now,
                    "start only partly warm",
                    "a standby had not finished its imports",
                );
            }
            return spawner.adopt(process, plan.routes);
        }
        let why = lack.map_or("no standby had been prepared yet", |(why, _)| why);
        if !is_first {
            self.explain(now, "start cold", why);
        }
        // Without its hook, the task still runs.
        let _ = self.hook(&mut plan, "task", local_rank);
        spawner.start(plan)
    }

    /// Says it once for all the tasks that start together.
    fn explain(&mut self, now: Duration, how: &str, why: &'static str) {
        let last = self.said.replace((why, now));
        if !last.is_some_and(|(said, at)| said == why && (now - at).as_secs() < 1) {
            say(&format!("the tasks {how}, since {why}"));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_python_itself_with_harmless_flags_is_warmed() {
        let check = |line: &str| {
            check_program(&Vec::from_iter(line.split(' ').map(OsString::from))).is_ok()
        };
        for line in ["python t.py -I", "/v/python3.13 -uB -X dev -Wignore -m a.b"] {
            assert!(check(line), "{line}");
        }
        for line in [
            "sh t.sh",
            "python",
            "python -uI t.py",
            "python -c x",
            "python -ma",
            "python -",
        ] {
            assert!(!check(line), "{line}");
        }
    }
}
