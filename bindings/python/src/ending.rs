//! How agents end with their process, and a process with its job.
//!
//! Python frees objects at times that say nothing of success, so an agent or a coordinator lives
//! until it is ended. Those that are left end in C's `exit`, where at last the status is known.

use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{env, process, ptr, thread};

use coordination_service::{Agent, AgentState, Code, Coordinator, Error, Result, TaskId};
use pyo3::prelude::*;

use crate::errors::as_report;
use crate::interpreter::{close_to_visitors, is_exiting, visit, wake_main_thread};
use crate::stderr::{is_under_run, say};
use crate::tcpstore;

/// How long a task with `exit_on_failure` has to end by itself, and a hosted coordinator to tell the others.
const GRACE: Duration = Duration::from_millis(500);
/// The same for the task that reported the failure, which has a traceback to print.
const CULPRITS_GRACE: Duration = Duration::from_secs(10);
/// The same for a task that is handling an exception, and may be saving its work.
const CLEAN_UP_GRACE: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(50);

/// What a running agent does when its process exits cleanly.
pub type Departure = fn(&Agent) -> Result<()>;

#[derive(Default)]
struct Living {
    agents: Vec<(Arc<Agent>, Departure)>,
    coordinators: Vec<Arc<Coordinator>>,
    /// An uncaught exception that no hook of ours saw.
    last_error: Option<Error>,
}

/// While Python runs it is locked only under the GIL, so a forked child finds it unlocked.
static LIVING: Mutex<Living> = Mutex::new(Living {
    agents: Vec::new(),
    coordinators: Vec::new(),
    last_error: None,
});
/// The last process to have added to [`LIVING`]. Any other has inherited all that is there.
static KEEPER: AtomicU32 = AtomicU32::new(0);

fn living() -> MutexGuard<'static, Living> {
    LIVING.lock().unwrap_or_else(PoisonError::into_inner)
}

fn before_keeping(py: Python<'_>) -> PyResult<()> {
    if KEEPER.swap(process::id(), SeqCst) != process::id() {
        let hooks = py.import("coordination_service._exit")?;
        hooks.call_method0("install_hooks")?;
    }
    Ok(())
}

pub fn keep_agent(py: Python<'_>, agent: Arc<Agent>, departure: Departure) -> PyResult<()> {
    before_keeping(py)?;
    living().agents.push((agent, departure));
    Ok(())
}

pub fn keep_coordinator(py: Python<'_>, coordinator: Arc<Coordinator>) -> PyResult<()> {
    before_keeping(py)?;
    living().coordinators.push(coordinator);
    Ok(())
}

/// Lets go of an agent that has ended.
pub fn release_agent(_: Python<'_>, agent: &Arc<Agent>) {
    living()
        .agents
        .retain(|(kept, _)| !Arc::ptr_eq(kept, agent));
}

/// Lets go of a coordinator that has stopped.
pub fn release_coordinator(_: Python<'_>, coordinator: &Arc<Coordinator>) {
    let mut living = living();
    living
        .coordinators
        .retain(|kept| !Arc::ptr_eq(kept, coordinator));
}

/// Whether an exit with this status is no failure: 0, or that of `coordinator run --preempt-status`.
#[pyfunction]
pub fn _is_clean_status(status: i32) -> bool {
    let preempted = env::var("COORDINATOR_PREEMPT_STATUS");
    status == 0 || preempted.is_ok_and(|text| text.trim().parse() == Ok(status))
}

/// Makes an uncaught exception the root cause.
#[pyfunction]
pub fn _report_uncaught(error: &Bound<'_, PyAny>) -> PyResult<()> {
    let report = as_report(error)?;
    let agents = living().agents.clone();
    error.py().detach(|| {
        for (agent, _) in agents {
            // It is refused only if the agent is not running, or another failure came first.
            let _ = agent.report_error(report.code(), report.message());
        }
    });
    Ok(())
}

/// The last that the interpreter does for this module.
#[pyfunction]
pub fn _prepare_exit(py: Python<'_>, last_error: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
    close_to_visitors(py);
    let report = last_error.map(as_report).transpose()?;
    living().last_error = report;
    Ok(())
}

/// Ends what is left, for a process that will skip C's `exit`. Returns the status to exit with.
#[pyfunction]
pub fn _end_agents(py: Python<'_>, status: i32) -> i32 {
    let left = std::mem::take(&mut *living());
    py.detach(|| end(left, status))
}

pub fn end_agents_at_exit() {
    extern "C" fn handler(status: i32, _: *mut libc::c_void) {
        if KEEPER.load(SeqCst) != process::id() {
            return tcpstore::drain()();
        }
        let left = std::mem::take(&mut *living());
        let new_status = end(left, status);
        if new_status != status {
            // SAFETY: a null pointer means every stream.
            unsafe { libc::fflush(ptr::null_mut()) };
            exit_now(new_status);
        }
    }
    unsafe extern "C" {
        /// glibc's `atexit` that passes the status on.
        fn on_exit(handler: extern "C" fn(i32, *mut libc::c_void), _: *mut libc::c_void) -> i32;
    }
    // SAFETY: Python never unloads an extension, so the handler is still there at the exit.
    unsafe { on_exit(handler, ptr::null_mut()) };
}

/// Returns the status, which is 1 instead of a clean one if a departure has failed.
fn end(left: Living, status: i32) -> i32 {
    let exit = Error::new(Code::Aborted, format!("it exited with code {status}"));
    let is_clean = _is_clean_status(status);
    let report = (!is_clean).then(|| left.last_error.unwrap_or(exit));
    let mut new_status = status;
    if is_clean {
        tcpstore::drain()();
    }
    // The agents of one process may wait for each other, so each has a thread.
    let mut threads = Vec::new();
    for (agent, departure) in left.agents {
        let report = report.clone();
        let end = move || end_agent(&agent, departure, report);
        threads.push(thread::Builder::new().spawn(end));
    }
    for thread in threads {
        let has_ended_well = thread.is_ok_and(|thread| thread.join().unwrap_or(false));
        if !has_ended_well && is_clean {
            new_status = 1;
        }
    }
    for coordinator in left.coordinators {
        coordinator.stop();
    }
    new_status
}

/// Returns false if a running agent could not depart.
fn end_agent(agent: &Agent, departure: Departure, report: Option<Error>) -> bool {
    if let Some(report) = report {
        let _ = agent.report_error(report.code(), report.message());
    }
    let was_running = agent.state() == AgentState::Running;
    // After a leave in an outage, `shutdown` waits to tell the coordinator, or this exit would fail the job.
    match departure(agent).and_then(|()| agent.shutdown()) {
        Err(error) if was_running => {
            say(&format!("{} could not shut down: {error}", agent.task()));
            false
        }
        _ => true,
    }
}

/// Ends the process after a failure, although its main thread may be blocked and hold the GIL.
///
/// A framework's script knows nothing of the failure, and under `run` may save when its signal comes.
pub fn exit_after(task: Option<TaskId>, cause: &Error, is_for_framework: bool) {
    let may_get_signal = is_for_framework && is_under_run();
    let longest = env::var("COORDINATOR_STOP_GRACE")
        .ok()
        .and_then(|it| it.parse().ok());
    // `run` kills it first, unless `run` has gone.
    let longest = Duration::from_secs(longest.unwrap_or(0)).saturating_add(CLEAN_UP_GRACE);
    let is_culprit = cause.is_reported() && cause.origin() == task.as_ref();
    // `run` reads the stack of a task that hangs, and then ends it.
    let is_being_read =
        may_get_signal && cause.code() == Code::DeadlineExceeded && cause.origin() == task.as_ref();
    let name = task.map_or("this task".to_owned(), |task| task.to_string());
    let line = format!("{name} ends, because the job has failed: {cause}");
    let began = Instant::now();
    let is_cleaning_up = Arc::new(AtomicBool::new(false));
    let for_thread = is_cleaning_up.clone();
    // Each of these can block, on a full pipe or on the GIL, and the exit must not wait for that.
    let _ = thread::Builder::new().spawn(move || {
        if !is_culprit && !may_get_signal {
            say(&line);
        }
        loop {
            visit(|py| {
                let hooks = py.import("coordination_service._exit")?;
                let is_cleaning_up = hooks.call_method0("is_cleaning_up")?.is_truthy()?;
                let may_save =
                    may_get_signal && hooks.call_method0("handles_signals")?.is_truthy()?;
                for_thread.store(is_cleaning_up || may_save, SeqCst);
                if !is_cleaning_up {
                    // `run` sends its signal just as the failure starts threads here, and a starting thread can take it.
                    wake_main_thread();
                }
                hooks.call_method0("flush_output").map(drop)
            });
            thread::sleep(LOOK_INTERVAL);
        }
    });
    let mut deadline = began
        + if is_culprit || is_being_read {
            CULPRITS_GRACE
        } else {
            GRACE
        };
    while Instant::now() < deadline && began.elapsed() < longest {
        thread::sleep(LOOK_INTERVAL);
        // An interpreter that is exiting cannot be asked, and has left every handler.
        if is_cleaning_up.load(SeqCst) && !is_exiting() {
            deadline = deadline.max(Instant::now() + GRACE);
        }
    }
    exit_now(1);
}

fn exit_now(status: i32) -> ! {
    // SAFETY: it has no preconditions.
    unsafe { libc::_exit(status) }
}
