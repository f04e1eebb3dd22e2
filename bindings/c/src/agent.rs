//! The agent: its life, its failures, sections and preemption.

use std::ffi::{CString, c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex, PoisonError};
use std::{process, ptr};

use coordination_service::{
    Agent, AgentBuilder, ClosingStage, Code, Error, Result, Section, TaskId, Tracker,
};

use crate::arguments::{output, required, seconds, text};
use crate::boundary::{attempt, contain, number_of};
use crate::error::{code_of, coord_code, coord_error};
use crate::listener::Listener;
use crate::options::{configure_agent, coord_options};
use crate::process::prepare;
use crate::values::c_text;

/// One task's end of the cluster. A thread of its own sends its heartbeats.
pub struct coord_agent {
    inner: Agent,
    task: CString,
    local_ip: CString,
    preemption_flag: Arc<AtomicBool>,
    listener: Mutex<Option<Listener>>,
    /// The process that made it, and so has the listener's thread.
    pid: u32,
}

/// A stretch of work that must end in time.
pub struct coord_section {
    _open: Section,
}

/// Counts a task's operations in one group of its own.
pub struct coord_tracker(Tracker);

/// Is told of a failure. `root_cause` lasts until it returns. It must not throw an exception.
pub type coord_failure_callback =
    Option<unsafe extern "C" fn(root_cause: *const coord_error, context: *mut c_void)>;

impl coord_agent {
    fn connect(builder: AgentBuilder, options: Option<&coord_options>) -> Result<Box<coord_agent>> {
        let inner = configure_agent(builder, options).connect()?;
        Ok(Box::new(coord_agent {
            task: c_text(inner.task()),
            local_ip: c_text(inner.local_ip()),
            preemption_flag: inner.preemption_flag(),
            listener: Mutex::default(),
            pid: process::id(),
            inner,
        }))
    }

    fn is_inherited(&self) -> bool {
        self.pid != process::id()
    }

    fn listen(&self, callback: impl FnOnce(Error) + Send + 'static) -> Result<()> {
        if self.is_inherited() {
            // That is the refusal which every other call gets.
            return self.inner.check();
        }
        let mut listener = self.listener.lock().unwrap_or_else(PoisonError::into_inner);
        if listener.is_some() {
            return Err(Error::new(
                Code::FailedPrecondition,
                "the agent already has a failure callback",
            ));
        }
        *listener = Some(Listener::start(self.inner.errors(), callback)?);
        Ok(())
    }

    fn stop_listening(&self) {
        let mut guard = self.listener.lock().unwrap_or_else(PoisonError::into_inner);
        let listener = guard.take();
        drop(guard);
        if let Some(listener) = listener {
            listener.stop();
        }
    }
}

pub fn agent_of(agent: Option<&coord_agent>) -> Result<&Agent> {
    Ok(&required(agent, "agent")?.inner)
}

/// Joins the cluster that the COORDINATOR_* variables or the launcher describe, and waits for all its tasks.
/// With no address set, the leader hosts the coordinator. With no variables at all, the program is a
/// cluster of one. `options` may be NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_connect_from_env(
    options: Option<&coord_options>,
    agent: *mut Option<Box<coord_agent>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let agent = output(agent, "agent")?;
        prepare();
        *agent = Some(coord_agent::connect(Agent::builder_from_env()?, options)?);
        Ok(())
    })
}

/// Joins the cluster at `address`, such as "host:7470", as `task`, such as "3" or "worker:3", and waits
/// for all its tasks. `options` may be NULL.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_connect(
    address: *const c_char,
    task: *const c_char,
    options: Option<&coord_options>,
    agent: *mut Option<Box<coord_agent>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let agent = output(agent, "agent")?;
        let task: TaskId = text(task, "task")?.parse()?;
        let builder = Agent::builder(text(address, "address")?, task);
        prepare();
        *agent = Some(coord_agent::connect(builder, options)?);
        Ok(())
    })
}

/// Cancels this agent's blocked calls, and waits until every task has shut down or left. Whatever it
/// returns, the agent has ended, and must still be freed.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_shutdown(agent: Option<&coord_agent>) -> Option<Box<coord_error>> {
    attempt(|| agent_of(agent)?.shutdown())
}

/// Ends the agent without waiting for the other tasks, unless it hosts their coordinator. That is no failure.
/// In an outage it returns after 2 seconds, and a process that exits before the coordinator is back counts as
/// dead. To wait for the coordinator first, call coord_agent_shutdown afterwards.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_leave(agent: Option<&coord_agent>) -> Option<Box<coord_error>> {
    attempt(|| agent_of(agent)?.leave())
}

/// Ends the agent of a recoverable task so that a replacement can take its place. That is no failure.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_hand_over(agent: Option<&coord_agent>) -> Option<Box<coord_error>> {
    attempt(|| agent_of(agent)?.hand_over())
}

/// Frees an agent. If it has neither shut down nor left, that fails the cluster, as an exit would.
/// It waits for a failure callback that is running, and none runs afterwards.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_free(agent: *mut coord_agent) {
    // The callback may be using the agent, so it is only borrowed until that has ended.
    let Some(shared) = (unsafe { agent.as_ref() }) else {
        return;
    };
    if shared.is_inherited() {
        // Its locks may be held by threads that this process does not have.
        return;
    }
    contain(|| {
        shared.stop_listening();
        drop(unsafe { Box::from_raw(agent) });
    });
}

/// This task's place in the cluster, from 0.
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_rank(agent: Option<&coord_agent>) -> i32 {
    number_of(agent, |agent| agent.inner.rank())
}

/// How many tasks the cluster has.
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_world_size(agent: Option<&coord_agent>) -> i32 {
    number_of(agent, |agent| agent.inner.world_size())
}

/// This task's place among those on its host, which usually chooses its device.
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_local_rank(agent: Option<&coord_agent>) -> i32 {
    number_of(agent, |agent| agent.inner.local_rank())
}

/// The generation that this task has joined. The first is 1, and each restart of the cluster adds 1.
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_generation(agent: Option<&coord_agent>) -> u64 {
    contain(|| agent.map_or(0, |agent| agent.inner.generation())).unwrap_or(0)
}

/// This task's name, such as "worker:3".
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_task(agent: Option<&coord_agent>) -> *const c_char {
    agent.map_or(ptr::null(), |agent| agent.task.as_ptr())
}

/// An IP address of this host at which the other tasks can reach it, as text.
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_local_ip(agent: Option<&coord_agent>) -> *const c_char {
    agent.map_or(ptr::null(), |agent| agent.local_ip.as_ptr())
}

/// Returns the root cause once the cluster has failed, and NULL until then. It does no I/O.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_check(agent: Option<&coord_agent>) -> Option<Box<coord_error>> {
    attempt(|| agent_of(agent)?.check())
}

/// Has `callback` run once if the cluster fails, or at once if it has failed. An agent takes one callback.
/// It runs on a thread of its own, and may block, use the agent or end the process. `context` is passed
/// to it, may be NULL, and must stay valid until coord_agent_free has returned.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_on_failure(
    agent: Option<&coord_agent>,
    callback: coord_failure_callback,
    context: *mut c_void,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let callback = required(callback, "callback")?;
        // A pointer cannot be sent to a thread, but its address can.
        let context = context.expose_provenance();
        required(agent, "agent")?.listen(move |cause| {
            callback(
                &coord_error::new(&cause),
                ptr::with_exposed_provenance_mut(context),
            );
        })
    })
}

/// Fails this task, and with it the cluster, with this root cause.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_report_error(
    agent: Option<&coord_agent>,
    code: coord_code,
    message: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe { agent_of(agent)?.report_error(code_of(code)?, text(message, "message")?) })
}

/// Says that this task is about to close its own connections to its peers. A peer that then fails waits for
/// this task's end, and so is not blamed for it. With `is_closing` false, it says that the task goes on after all.
#[must_use]
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_set_closing(
    agent: Option<&coord_agent>,
    is_closing: bool,
) -> Option<Box<coord_error>> {
    let stage = if is_closing {
        ClosingStage::Sockets
    } else {
        ClosingStage::Reopened
    };
    attempt(|| agent_of(agent)?.closing(stage, "").map(drop))
}

/// Call it before reporting an error that a peer's end could have caused. It waits for the tasks that began to
/// close before this one, and for any that is silent. If one of those fails the job, that is the error.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_wait_before_failing(
    agent: Option<&coord_agent>,
    why: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        agent_of(agent)?
            .closing(ClosingStage::Failing, text(why, "why")?)
            .map(drop)
    })
}

/// Waits until every task has reached the barrier `id`, which can be used once. The first caller sets the
/// deadline. A timeout does not fail the cluster, and its error has the missing tasks.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_wait_at_barrier(
    agent: Option<&coord_agent>,
    id: *const c_char,
    timeout: f64,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        agent_of(agent)?.wait_at_barrier(text(id, "id")?, seconds(timeout, "timeout")?)
    })
}

/// Opens a section, which fails this task with COORD_DEADLINE_EXCEEDED unless it is freed within `limit`
/// seconds. It costs no round trip. If the agent has failed or ended, the section does nothing.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_section(
    agent: Option<&coord_agent>,
    name: *const c_char,
    limit: f64,
    section: *mut Option<Box<coord_section>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let section = output(section, "section")?;
        let open = agent_of(agent)?.section(text(name, "name")?, seconds(limit, "limit")?);
        *section = Some(Box::new(coord_section { _open: open }));
        Ok(())
    })
}

/// Ends a section, and frees it.
#[unsafe(no_mangle)]
pub extern "C" fn coord_section_free(section: Option<Box<coord_section>>) {
    contain(|| drop(section));
}

/// Has heartbeats carry this task's progress in a group of another library, so that a hang is laid to its task.
/// Every member gives the same name, which no other group of the generation has. No call costs a round trip.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_track(
    agent: Option<&coord_agent>,
    group: *const c_char,
    tracker: *mut Option<Box<coord_tracker>>,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let tracker = output(tracker, "tracker")?;
        *tracker = Some(Box::new(coord_tracker(
            agent_of(agent)?.track(text(group, "group")?),
        )));
        Ok(())
    })
}

/// Call it before each collective, with a word for its kind that is the same on all members.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_tracker_enter(
    tracker: Option<&coord_tracker>,
    operation: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let operation = text(operation, "operation")?;
        tracker.inspect(|it| it.0.enter(operation));
        Ok(())
    })
}

/// Says that the group's collective with this number, from 1, is the oldest that has not finished. Repeat it
/// each second while that is so. If all members are in different kinds of collective with one number, the job fails.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_tracker_unfinished(
    tracker: Option<&coord_tracker>,
    number: u64,
    operation: *const c_char,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let operation = text(operation, "operation")?;
        tracker.inspect(|it| it.0.unfinished(number, operation));
        Ok(())
    })
}

/// Call it before each send to the task of this rank.
#[unsafe(no_mangle)]
pub extern "C" fn coord_tracker_send(tracker: Option<&coord_tracker>, to: usize) {
    contain(|| _ = tracker.inspect(|it| it.0.send(to)));
}

/// Call it before each receive from the task of this rank.
#[unsafe(no_mangle)]
pub extern "C" fn coord_tracker_receive(tracker: Option<&coord_tracker>, from: usize) {
    contain(|| _ = tracker.inspect(|it| it.0.receive(from)));
}

/// Call it before a receive from whichever task sends. Transfers to this task are then no longer followed.
#[unsafe(no_mangle)]
pub extern "C" fn coord_tracker_receive_from_any(tracker: Option<&coord_tracker>) {
    contain(|| _ = tracker.inspect(|it| it.0.receive_from_any()));
}

/// Stops following a group, and frees its tracker.
#[unsafe(no_mangle)]
pub extern "C" fn coord_tracker_free(tracker: Option<Box<coord_tracker>>) {
    contain(|| drop(tracker));
}

/// Gives notice that the job is about to be stopped. The notice goes out at the next heartbeat or
/// coord_agent_reached_sync_point. A signal handler may call this.
#[unsafe(no_mangle)]
pub extern "C" fn coord_agent_notify_preemption(agent: Option<&coord_agent>) {
    if let Some(agent) = agent {
        agent.preemption_flag.store(true, SeqCst);
    }
}

/// Call this on every step, with the same rising numbers on every task. After a preemption notice,
/// `reached` is true on all tasks at one and the same step. It costs no round trip until there is a notice.
#[must_use]
#[unsafe(no_mangle)]
pub unsafe extern "C" fn coord_agent_reached_sync_point(
    agent: Option<&coord_agent>,
    step: u64,
    reached: *mut bool,
) -> Option<Box<coord_error>> {
    attempt(|| unsafe {
        let reached = output(reached, "reached")?;
        *reached = agent_of(agent)?.reached_sync_point(step)?;
        Ok(())
    })
}
