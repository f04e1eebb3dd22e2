//! What a process has used so far, and whether something holds it.

use std::time::Duration;

use super::processes::{field, read};

/// Linux gives programs their times in hundredths of a second.
const TICK: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub processor: Duration,
    /// In bytes, through any file or pipe.
    pub read: u64,
    pub written: u64,
    pub is_stopped: bool,
    pub is_traced: bool,
}

impl Usage {
    /// All zero for a process that has gone.
    pub fn of(pid: u32) -> Usage {
        let [stat, status, io] =
            ["stat", "status", "io"].map(|file| read(pid, file).unwrap_or_default());
        let number = |text, label| {
            field(text, label)
                .and_then(|it| it.parse().ok())
                .unwrap_or(0)
        };
        // After the name come the state, ten other fields, and the times of the process and of its reaped children.
        let fields = stat.rsplit_once(") ").unwrap_or_default().1.split(' ');
        let ticks = fields
            .skip(11)
            .take(4)
            .filter_map(|it| it.parse::<u32>().ok());
        Usage {
            processor: ticks.map(|ticks| TICK * ticks).sum(),
            read: number(&io, "rchar:"),
            written: number(&io, "wchar:"),
            is_stopped: field(&status, "State:") == Some("T"),
            is_traced: number(&status, "TracerPid:") != 0,
        }
    }
}
