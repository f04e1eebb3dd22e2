//! Looking at tasks from outside: whether their processes are at work, and where.

mod py_spy;

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use self::py_spy::Frame;
use crate::protocol::progress::{Sighting, Work};
use crate::sys::family::Processes;
use crate::sys::processes;
use crate::sys::usage::Usage;
use crate::text::clip;

/// How long the processes are watched.
const WATCH: Duration = Duration::from_millis(300);
/// In bytes a second.
const EARNEST_RATE: f64 = 1e6;
/// The share of a processor that threads which only poll and beat stay under.
const IDLE_SHARE: f64 = 0.08;
/// How many of a task's processes are read, and how many frames are shown of each.
const MOST_PROCESSES: usize = 12;
const MOST_FRAMES: usize = 24;

/// `tasks` has the rank and the pid of each. `own_program` is the one that this process was started as.
pub fn look_at(own_program: &Path, tasks: &[(usize, u32)]) -> Vec<Sighting> {
    let census = Processes::read();
    let families = Vec::from_iter(tasks.iter().map(|(_, pid)| family(&census, *pid)));
    let usage = |family: &Vec<u32>| Vec::from_iter(family.iter().map(|pid| Usage::of(*pid)));
    let (began, before) = (Instant::now(), Vec::from_iter(families.iter().map(usage)));
    thread::sleep(WATCH);
    let (after, elapsed) = (Vec::from_iter(families.iter().map(usage)), began.elapsed());

    let sight = |index: usize| {
        let stack = Stack::of(own_program, &families[index]);
        Sighting {
            rank: tasks[index].0,
            work: match stack.is_in_debugger {
                true => Work::Debugged,
                false => work(&before[index], &after[index], elapsed),
            },
            bytes: after[index].iter().map(|it| it.read + it.written).sum(),
            place: stack.place,
            stack: clip(stack.lines.join("\n"), Sighting::STACK_BYTES),
        }
    };
    let indices = Vec::from_iter(0..tasks.len());
    thread::scope(|scope| {
        let spawn = |index: &usize| {
            let (sight, index) = (&sight, *index);
            thread::Builder::new()
                .spawn_scoped(scope, move || sight(index))
                .ok()
        };
        let batches = indices
            .chunks(8)
            .flat_map(|batch| Vec::from_iter(batch.iter().filter_map(spawn)));
        batches.filter_map(|thread| thread.join().ok()).collect()
    })
}

/// The lines of one task's stack, with the user's own code first if that lies deep. None if it is no Python.
pub fn stack_of(own_program: &Path, pid: u32) -> Vec<String> {
    let stack = Stack::of(own_program, &family(&Processes::read(), pid));
    match stack.has_python {
        true => stack.lines,
        false => Vec::new(),
    }
}

/// Parents come first.
fn family(census: &Processes, leader: u32) -> Vec<u32> {
    census.below(|pid, _| pid == leader)
}

fn work(before: &[Usage], after: &[Usage], elapsed: Duration) -> Work {
    let rate = |amount: fn(&Usage) -> f64| {
        let rises = before
            .iter()
            .zip(after)
            .map(|(old, new)| (amount(new) - amount(old)).max(0.0));
        rises.sum::<f64>() / elapsed.as_secs_f64()
    };
    let signs = [
        (Work::Debugged, after.iter().any(|it| it.is_traced)),
        (Work::Writing, rate(|it| it.written as f64) >= EARNEST_RATE),
        (Work::Reading, rate(|it| it.read as f64) >= EARNEST_RATE),
        (Work::Stopped, after.iter().any(|it| it.is_stopped)),
        (
            Work::Computing,
            rate(|it| it.processor.as_secs_f64()) >= IDLE_SHARE,
        ),
    ];
    signs
        .into_iter()
        .find(|(_, shows)| *shows)
        .map_or(Work::Idle, |(work, _)| work)
}

/// The stacks of one task's processes.
#[derive(Default)]
struct Stack {
    lines: Vec<String>,
    place: String,
    has_python: bool,
    is_in_debugger: bool,
}

impl Stack {
    fn of(own_program: &Path, family: &[u32]) -> Stack {
        let mut stack = Stack::default();
        let mut children = BTreeMap::<Vec<String>, usize>::new();
        let mut fault = None;
        for &pid in family.iter().take(MOST_PROCESSES) {
            let frames = py_spy::frames(own_program, pid).unwrap_or_else(|cause| {
                fault = Some(cause);
                Vec::new()
            });
            stack.is_in_debugger |= frames.iter().any(Frame::is_debuggers);
            let own = frames.iter().find(|it| it.is_users());
            if frames.is_empty() {
                // What fails for one would fail for the next, and may be slow to.
                if fault.is_some() {
                    break;
                }
            } else if !std::mem::replace(&mut stack.has_python, true) {
                stack.place = own.unwrap_or(&frames[0]).words();
                stack.lines = shorten(&frames);
            } else {
                // A forked child still has its parent's frames below its own.
                let is_start = |frame: &Frame| frame.words().starts_with("_bootstrap (");
                let end = frames.iter().position(is_start).unwrap_or(frames.len());
                *children.entry(shorten(&frames[..end.max(1)])).or_default() += 1;
            }
        }
        for (lines, count) in children {
            stack.lines.push(match count {
                1 => "a child:".to_owned(),
                _ => format!("{count} children:"),
            });
            stack
                .lines
                .extend(lines.iter().map(|line| format!("  {line}")));
        }
        stack.lines.extend(fault);
        if stack.lines.is_empty() {
            let names = Vec::from_iter(
                family
                    .iter()
                    .filter_map(|pid| Some(processes::stat(*pid)?.name)),
            );
            stack
                .lines
                .push(format!("no Python, but {}", names.join(", ")));
        }
        stack
    }
}

/// Keeps the user's frames, the innermost, and each that the user's code calls.
fn shorten(frames: &[Frame]) -> Vec<String> {
    let has_users = frames.iter().any(Frame::is_users);
    let is_kept = |place: usize| {
        place == 0 || !has_users || frames[place..].iter().take(2).any(Frame::is_users)
    };
    let mut lines = Vec::from_iter((0..frames.len()).map(|place| match is_kept(place) {
        true => frames[place].words(),
        false => "...".to_owned(),
    }));
    lines.dedup();
    lines.truncate(MOST_FRAMES);
    lines
}
