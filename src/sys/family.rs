//! A task's family: its process, which leads a session, and all that this has started.

use std::collections::HashMap;
use std::fs;

use rustix::process::Signal;

use super::processes::{self, Stat};

/// Every process of a family inherits it, so it tells those that have left the session.
/// Its value is [`launchers_mark`], a slash, and the leader's id.
pub const MARK: &str = "COORDINATOR_PROCESS";

/// They run their commands without passing signals on, whether or not they catch them.
const SHELLS: [&str; 8] = ["ash", "bash", "busybox", "dash", "ksh", "sh", "tcsh", "zsh"];

/// The live processes at one moment.
pub struct Processes {
    stats: HashMap<u32, Stat>,
    children: HashMap<u32, Vec<u32>>,
}

impl Processes {
    pub fn read() -> Processes {
        let (mut stats, mut children) = (HashMap::new(), HashMap::<_, Vec<_>>::new());
        for pid in processes::all() {
            if let Some(stat) = processes::stat(pid).filter(|it| it.is_alive) {
                children.entry(stat.parent).or_default().push(pid);
                stats.insert(pid, stat);
            }
        }
        Processes { stats, children }
    }

    fn children_of(&self, pid: u32) -> impl Iterator<Item = u32> {
        self.children.get(&pid).into_iter().flatten().copied()
    }

    /// A leader that has only just started has yet to make its session.
    fn is_in_session(&self, pid: u32, leader: u32) -> bool {
        (self.stats.get(&pid)).is_some_and(|stat| pid == leader || stat.session == leader)
    }

    pub fn of_session(&self, leader: u32) -> impl Iterator<Item = u32> {
        self.stats
            .keys()
            .copied()
            .filter(move |pid| self.is_in_session(*pid, leader))
    }

    /// Those that `is_root` picks, and all their descendants. A parent comes before its children, or also after them.
    pub fn below(&self, is_root: impl Fn(u32, &Stat) -> bool) -> Vec<u32> {
        let mut rest = self.children.clone();
        let roots = self.stats.iter().filter(|(pid, stat)| is_root(**pid, stat));
        let mut found = Vec::from_iter(roots.map(|(pid, _)| *pid));
        let mut next = 0;
        while let Some(pid) = found.get(next) {
            found.extend(rest.remove(pid).unwrap_or_default());
            next += 1;
        }
        found
    }

    /// Which processes of a session are to get a signal.
    ///
    /// A program that handles the signal is left to end its own children, such as the workers that feed its last
    /// step. Behind a shell, or a wrapper that will die of it, the signal goes on down. Parents come first, so that
    /// a shell does not go on to its next line.
    pub fn addressees(&self, leader: u32, signal: Signal) -> Vec<u32> {
        let mut chosen = Vec::from_iter(self.tops_of_session(leader));
        let mut next = 0;
        while let Some(&parent) = chosen.get(next) {
            if !has_bit(parent, "SigCgt:", signal) || is_shell(parent) {
                let children = self.children_of(parent);
                chosen.extend(children.filter(|it| self.is_in_session(*it, leader)));
            }
            next += 1;
        }
        chosen
    }

    /// The leader, and those whose parents have ended.
    pub fn tops_of_session(&self, leader: u32) -> impl Iterator<Item = u32> {
        self.of_session(leader)
            .filter(move |pid| !self.is_in_session(self.stats[pid].parent, leader))
    }
}

fn has_bit(pid: u32, label: &str, signal: Signal) -> bool {
    let status = processes::read(pid, "status").unwrap_or_default();
    let bits = processes::field(&status, label).and_then(|it| u128::from_str_radix(it, 16).ok());
    bits.is_some_and(|bits| bits >> (signal.as_raw() - 1) & 1 == 1)
}

pub fn ignores(pid: u32, signal: Signal) -> bool {
    has_bit(pid, "SigIgn:", signal)
}

fn is_shell(pid: u32) -> bool {
    let program = fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
    SHELLS.iter().any(|shell| program.ends_with(shell))
}

/// This process's id, and a random number, since a later launcher may get the same id.
pub fn launchers_mark() -> String {
    format!("{}/{:x}", std::process::id(), rand::random::<u64>())
}

/// The leader of a process's family, if the launcher with this mark started that.
pub fn marked_leader(pid: u32, launcher: &str) -> Option<u32> {
    let (variables, start) = (
        processes::read(pid, "environ")?,
        format!("{MARK}={launcher}/"),
    );
    variables
        .split('\0')
        .find_map(|it| it.strip_prefix(&start))?
        .parse()
        .ok()
}
