//! The launcher's main loop: it waits for an order or a signal, keeps the lease, and reports.

mod ending;
mod logs;
mod orders;
mod signals;
mod unanswered;
mod warming;

use std::time::Duration;

use crossbeam_channel::select;
use rustix::process::Signal;

use self::unanswered::Asking;
use self::warming::Warming;
use super::clock::{Clock, POLL_INTERVAL};
use super::connection::Connection;
use super::process::Output;
use super::ready_check::ReadyCheck;
use super::relay::HostRelay;
use super::role::Role;
use super::setup::Setup;
use super::tasks::Tasks;
use super::torch;
use crate::hosts::{self, Order, Policy, Report};
use crate::output::console::{self, Progress, say};
use crate::output::history_file::HistoryFile;
use crate::protocol::backoff::Backoff;
use crate::{Code, Error, Result};

/// How this host's part in the job has ended.
struct End {
    status: u8,
    failure: Option<hosts::Failure>,
    note: Option<String>,
}

impl End {
    fn with_note(status: u8, note: String) -> End {
        End {
            status,
            failure: None,
            note: Some(note),
        }
    }

    fn lost(cause: &Error) -> End {
        End::with_note(1, format!("this host has lost the job: {cause}"))
    }
}

/// Whether this host's tasks may run.
#[derive(Clone, Copy, PartialEq)]
enum Lease {
    Valid,
    /// It has run out, so the tasks are paused. The coordinator may yet come back.
    Lapsed,
    /// The reaper has killed the tasks, since the coordinator did not come back in time.
    Lost,
}

/// What signals have asked of this host.
#[derive(Clone, Copy, PartialEq)]
enum Asked {
    Nothing,
    Preemption,
    /// By Ctrl-C or the like. The tasks are to get this signal.
    Interruption(Signal),
}

struct Supervisor {
    setup: Setup,
    connection: Connection,
    relay: Option<HostRelay>,
    clock: Clock,
    lease: Lease,
    /// This host holds the coordinator, which counts it as one of the job's.
    needs_no_lease: bool,
    asked: Asked,
    /// Set with that.
    asking: Option<Asking>,
    /// Those of its latest generation.
    tasks: Option<Tasks>,
    ready_check: Option<ReadyCheck>,
    /// An order to run that came while the lease had run out.
    held_order: Option<Order>,
    /// The output of earlier generations that is still being passed on.
    draining: Vec<Output>,
    /// What is to be said about a wait, and when.
    note: Option<(String, Duration)>,
    /// The last note that was said, unless tasks have run since.
    last_note: Option<String>,
    progress: Progress,
    /// When this host heard that its latest generation had failed.
    failed_at: Option<Duration>,
    backoff: Backoff,
    warming: Warming,
    /// That of the log directory, while this host holds the coordinator.
    logged_history: Option<HistoryFile>,
    logged: logs::Logged,
}

/// Runs this host's part in the job, and returns its exit status. `on_policy` gets the coordinator's.
pub fn supervise(mut setup: Setup, on_policy: impl FnOnce(&Policy)) -> Result<u8> {
    let own = setup.role.holder().map(|holder| &holder.coordinator);
    let entered = setup.enlister.enter(own, &setup.signals);
    if let Some((status, words)) = setup.enlister.preemption(setup.own_policy.preempt_status) {
        say(&words);
        console::flush();
        return Ok(status);
    }
    let connection = entered?;
    setup.enlister.offer.job = Some(connection.host.job());
    // Any sooner, and it could take the directory before the first coordinator has.
    setup
        .role
        .stand_by(connection.host.coordinator_address().port())?;
    on_policy(connection.host.policy());
    let mut supervisor = Supervisor {
        relay: HostRelay::start(&setup)?,
        needs_no_lease: setup.role.holder().is_some(),
        setup,
        connection,
        clock: Clock::start(),
        lease: Lease::Valid,
        asked: Asked::Nothing,
        asking: None,
        tasks: None,
        ready_check: None,
        held_order: None,
        draining: Vec::new(),
        note: None,
        last_note: None,
        progress: Progress::default(),
        failed_at: None,
        backoff: Backoff::default(),
        warming: Warming::default(),
        logged_history: None,
        logged: Default::default(),
    };
    supervisor.open_logs();
    supervisor.introduce_tasks();
    loop {
        if let Some(end) = supervisor.step() {
            return Ok(supervisor.finish(end));
        }
    }
}

impl Supervisor {
    fn policy(&self) -> &Policy {
        self.connection.host.policy()
    }

    fn is_holder(&self) -> bool {
        self.setup.role.holder().is_some()
    }

    fn has_processes(&self) -> bool {
        self.tasks.as_ref().is_some_and(Tasks::has_processes)
    }

    fn has_shown_culprit(&self, failure: &hosts::Failure) -> bool {
        let both = self.tasks.as_ref().zip(failure.cause.origin());
        both.is_some_and(|(tasks, culprit)| tasks.has_shown(culprit))
    }

    fn runs_torch(&self) -> bool {
        self.setup.torch || self.policy().torch
    }

    /// Says what the offer could not. Call it after enlisting, before any other report.
    fn introduce_tasks(&self) {
        if self.runs_torch() {
            let role = torch::role(self.setup.torchrun.as_deref()).to_owned();
            let host = &self.connection.host;
            let ip = host.coordinator_address().ip().to_canonical();
            let coordinators_ip = (!host.is_relayed() && !ip.is_loopback()).then_some(ip);
            self.connection.report(Report::Torch {
                role,
                coordinators_ip,
            });
        }
        let own = &self.setup.own_policy;
        if !self.is_holder() && (own.hang_timeout.is_some() || !own.no_restart_on.is_empty()) {
            self.connection.report(Report::Expects {
                hang_timeout: own.hang_timeout,
                no_restart_on: own.no_restart_on.clone(),
            });
        }
    }

    fn step(&mut self) -> Option<End> {
        let lease = match self.renew_lease() {
            Ok(lease) => lease,
            Err(cause) => return self.lose_touch(&cause),
        };
        if let Some(order) = self.held_order.take() {
            self.handle_order(order);
        }
        let now = self.clock.read();
        let pause = match &self.tasks {
            Some(tasks) if tasks.is_about_to_stop(now) => Duration::from_millis(2),
            _ => POLL_INTERVAL,
        };
        let end = select! {
            recv(self.setup.signals) -> signal => signal.ok().and_then(|it| self.handle_signal(it)),
            recv(self.connection.orders) -> order => match order {
                Ok(Ok(order)) => {
                    self.note_answer();
                    self.handle_order(order)
                }
                Ok(Err(cause)) => return self.lose_touch(&cause),
                Err(_) => Some(End::with_note(1, "the coordinator's orders have ended".into())),
            },
            default(pause.min(lease)) => None,
        };
        end.or_else(|| self.act_unanswered())
            .or_else(|| self.poll())
    }

    /// Tells the reaper, which ends or pauses the tasks in time even if this process is stopped.
    /// Returns how long it may be until the next call.
    fn renew_lease(&mut self) -> Result<Duration> {
        if self.setup.spawner.reaper.has_killed_tasks() || self.lease == Lease::Lost {
            self.lease = Lease::Lost;
            let words = "this host was out of touch with the coordinator for longer than its lease";
            return Err(Error::new(Code::DeadlineExceeded, words));
        }
        // A host that takes the coordinator over may have been given up on before.
        if self.is_holder() && !self.needs_no_lease {
            self.needs_no_lease = !self.connection.lease()?.is_zero();
        }
        let time_left = match self.needs_no_lease {
            true => Duration::MAX,
            false => self.connection.lease()?,
        };
        let longest_pause = self.connection.host.longest_pause();
        self.setup
            .spawner
            .reaper
            .allow_tasks_for(time_left, longest_pause);
        let (lease, words) = match time_left.is_zero() {
            true => (
                Lease::Lapsed,
                "this host's tasks are paused until the coordinator is back, in case it has gone on without them",
            ),
            false => (Lease::Valid, "this host's tasks go on"),
        };
        if std::mem::replace(&mut self.lease, lease) != lease && self.has_processes() {
            say(words);
        }
        Ok(if lease == Lease::Lapsed {
            Duration::MAX
        } else {
            time_left
        })
    }

    fn cancel_ready_check(&mut self) {
        if let Some(check) = self.ready_check.take() {
            check.cancel(&mut self.setup.spawner);
        }
    }

    /// Ends every process that this host has started.
    fn kill_processes(&mut self) {
        self.cancel_ready_check();
        self.draining.retain(|output| !output.has_ended());
        if let Some(tasks) = self.tasks.take() {
            self.draining.extend(tasks.kill(&mut self.setup.spawner));
        }
    }

    /// Acts on deadlines, and sends what there is to report.
    fn poll(&mut self) -> Option<End> {
        let now = self.clock.read();
        let spawner = &mut self.setup.spawner;
        let pids = || self.tasks.as_ref().map(Tasks::pids).unwrap_or_default();
        self.connection.look_if_wanted(spawner.own_program(), pids);
        if let Some(report) = self
            .ready_check
            .as_mut()
            .and_then(|it| it.poll(now, spawner))
        {
            self.connection.report(report);
        }
        if let Some(tasks) = &mut self.tasks {
            for report in tasks.poll(now, spawner) {
                self.connection.report(report);
            }
            if let Some(task) = tasks.unkillable() {
                let words = format!("{task} outlives SIGKILL, so this host leaves the job");
                return Some(End::lost(&Error::new(Code::Internal, words)));
            }
        }
        if let Some((note, _)) = self.note.take_if(|(_, due)| *due <= now)
            && self.last_note.as_ref() != Some(&note)
        {
            say(&note);
            self.last_note = Some(note);
        }
        if self
            .setup
            .role
            .take_over_if_due(self.connection.host.local_ip())
        {
            self.connection.report(Report::HoldsCoordinator);
            self.open_history();
        }
        self.keep_warm(now);
        self.log_others_failures();
        if let Role::Holder(holder) = &mut self.setup.role {
            self.progress.show_oldest_wait(&holder.coordinator);
            for file in holder.history.iter_mut().chain(&mut self.logged_history) {
                file.update(&holder.coordinator);
            }
        }
        None
    }

    /// The coordinator has gone, or has been out of reach for so long that it may go on without this host.
    fn lose_touch(&mut self, cause: &Error) -> Option<End> {
        let killed = if self.has_processes() {
            "has killed its tasks, and "
        } else {
            ""
        };
        self.held_order = None;
        self.kill_processes();
        self.end_standbys();
        let is_cut_off = cause.code() == Code::DeadlineExceeded;
        if !is_cut_off || self.asked != Asked::Nothing || self.is_holder() {
            return Some(End::lost(cause));
        }
        say(&format!(
            "{}; it {killed}tries to join again",
            cause.message()
        ));
        self.connection.host.leave();
        let Setup {
            enlister, signals, ..
        } = &self.setup;
        let entered = enlister.enter_again(&self.connection, signals);
        if let Some((status, words)) = enlister.preemption(self.policy().preempt_status) {
            return Some(End::with_note(status, words));
        }
        match entered {
            Ok(connection) => self.connection = connection,
            Err(cause) => return Some(End::lost(&cause)),
        }
        self.introduce_tasks();
        // What the reaper has done meanwhile was to tasks that are gone.
        self.setup.spawner.reaper.has_killed_tasks();
        self.lease = Lease::Valid;
        self.reap_children();
        None
    }
}
