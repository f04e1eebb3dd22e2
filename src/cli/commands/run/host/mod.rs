//! `run` as one host of several: it carries out the coordinator's orders, and reports on its tasks.

mod ending;
mod link;
mod preparation;
mod relay;
mod signals;
mod standby;
mod tasks;

use std::time::Duration;

use crossbeam_channel::{Receiver, select};
use rustix::process::Signal;

pub use self::link::Door;
use self::link::Link;
use self::preparation::Preparation;
use self::relay::HostRelay;
pub use self::standby::Standby;
use self::tasks::Tasks;
use super::account::Account;
use super::backoff::Backoff;
use super::clock::{Clock, POLL_INTERVAL};
use super::process::{Launcher, Output, reap};
use super::summary;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::job::{JobSettings, restart_count};
use crate::hosts::{self, Order, Placement};
use crate::output::console::{self, Progress, say};
use crate::output::history_file::HistoryFile;
use crate::{Code, Coordinator, Error};

/// A wait that is over sooner is not worth its note.
const NOTE_DELAY: Duration = Duration::from_millis(500);

/// What this host has been given, beside the coordinator's policy.
pub struct Setup {
    pub door: Door,
    pub launcher: Launcher,
    pub signals: Receiver<Signal>,
    pub check: Option<String>,
    pub torch: bool,
    pub has_certificates: bool,
    /// Its own flags, which count only until it has the coordinator's.
    pub job: JobSettings,
    pub run_id: String,
    /// Set on the host that holds the coordinator, as `history` may be.
    pub coordinator: Option<Coordinator>,
    pub history: Option<HistoryFile>,
    /// Set on a host that is to take the coordinator over if its own host is lost.
    pub standby: Option<Standby>,
}

/// How this host's part in the job has ended.
struct End {
    status: u8,
    failure: Option<hosts::Failure>,
    note: Option<String>,
}

pub struct HostSupervisor {
    setup: Setup,
    link: Link,
    relay: Option<HostRelay>,
    clock: Clock,
    /// Those of its latest generation.
    tasks: Option<Tasks>,
    preparation: Option<Preparation>,
    /// The output of earlier processes that is still being passed on.
    draining: Vec<Output>,
    /// What is to be said about a wait, and when.
    note: Option<(String, Duration)>,
    /// The last such note that was said, unless tasks have run since.
    last_note: Option<String>,
    /// An order to run that came while the lease had run out.
    held_order: Option<Order>,
    /// When this host heard that its latest generation had failed.
    failed_at: Option<Duration>,
    backoff: Backoff,
    account: Account,
    progress: Progress,
    /// Its lease has run out, and the coordinator may yet come back.
    is_paused: bool,
    /// The reaper has killed its tasks, since it did not come back in time.
    has_lost_tasks: bool,
    got_sigterm: bool,
    is_interrupted: bool,
    end: Option<End>,
}

impl HostSupervisor {
    pub fn start(mut setup: Setup) -> Outcome<HostSupervisor> {
        let entered = setup.door.enter(&setup.signals);
        if let Some((status, words)) = setup.door.preemption(setup.job.preempt_status) {
            say(&words);
            console::flush();
            return Err(Failure::Said(status));
        }
        let link = entered?;
        setup.door.offer.job = Some(link.job());
        // Any sooner, and it could take the directory before the first coordinator has.
        if let Some(standby) = &mut setup.standby {
            standby.begin(link.address().port())?;
        }
        for flag in setup.job.overruled_by(link.policy()) {
            log::warn!("{flag} is ignored here, as the coordinator's counts");
        }
        Ok(HostSupervisor {
            relay: HostRelay::start(&setup)?,
            setup,
            link,
            clock: Clock::start(),
            tasks: None,
            preparation: None,
            draining: Vec::new(),
            note: None,
            last_note: None,
            held_order: None,
            failed_at: None,
            backoff: Backoff::default(),
            account: Account::default(),
            progress: Progress::default(),
            is_paused: false,
            has_lost_tasks: false,
            got_sigterm: false,
            is_interrupted: false,
            end: None,
        })
    }

    pub fn supervise(mut self) -> Outcome {
        loop {
            self.step()?;
            if let Some(end) = self.end.take() {
                return self.finish(end);
            }
        }
    }

    fn step(&mut self) -> Outcome {
        let lease = match self.renew_lease() {
            Ok(lease) => lease,
            Err(cause) => return self.lose_touch(&cause),
        };
        if let Some(order) = self.held_order.take() {
            self.handle_order(order);
        }
        let pause = match &self.tasks {
            Some(tasks) if tasks.is_about_to_report() => Duration::from_millis(2),
            _ => POLL_INTERVAL,
        };
        select! {
            recv(self.setup.signals) -> signal => if let Ok(signal) = signal {
                self.handle_signal(signal);
            },
            recv(self.link.orders) -> order => match order {
                Ok(Ok(order)) => self.handle_order(order),
                Ok(Err(cause)) => return self.lose_touch(&cause),
                Err(_) => return Err(Failure::Failed("the coordinator's orders have ended".into())),
            },
            default(pause.min(lease)) => {}
        }
        self.poll();
        Ok(())
    }

    /// Tells the reaper, which ends or pauses the tasks in time even if this process is stopped.
    /// Returns how long it may be until the next call.
    fn renew_lease(&mut self) -> Result<Duration, Error> {
        self.has_lost_tasks |= self.setup.launcher.has_killed_tasks();
        if self.has_lost_tasks {
            let words = "this host was out of touch with the coordinator for longer than its lease";
            return Err(Error::new(Code::DeadlineExceeded, words));
        }
        let lease = match self.setup.coordinator {
            Some(_) => Duration::MAX,
            None => self.link.lease()?,
        };
        let longest_pause = self.link.longest_pause();
        self.setup.launcher.allow_tasks_for(lease, longest_pause);
        let was_paused = std::mem::replace(&mut self.is_paused, lease.is_zero());
        if self.is_paused != was_paused && self.tasks.as_ref().is_some_and(Tasks::has_processes) {
            say(match self.is_paused {
                true => {
                    "this host's tasks are paused until the coordinator is back, in case it has gone on without them"
                }
                false => "this host's tasks go on",
            });
        }
        Ok(if self.is_paused { Duration::MAX } else { lease })
    }

    fn handle_order(&mut self, order: Order) {
        let now = self.clock.read();
        self.note = None;
        self.held_order = None;
        match order {
            // The job may have gone on without this host since it was given.
            Order::Run { .. } if self.renew_lease().is_err() || self.is_paused => {
                self.held_order = Some(order);
            }
            Order::Wait {
                roll_call,
                failure,
                note,
            } => {
                self.note = note.map(|note| (note, now + NOTE_DELAY));
                // This is another wait, so a line about the last must not hold back its own.
                self.progress = Progress::default();
                let pause = failure.map_or(Duration::ZERO, |failure| self.note_restart(&failure));
                if !pause.is_zero() {
                    self.link.report(hosts::Report::BacksOff { pause });
                }
                self.prepare(roll_call, now + pause);
            }
            Order::Run { placement, notice } => {
                if self.tasks_of(placement.generation).is_none() {
                    self.start_tasks(&placement);
                }
                if let (Some(tasks), Some(notice)) = (&mut self.tasks, notice) {
                    tasks.start_grace(now, notice);
                }
            }
            Order::Stop {
                generation,
                cause,
                restarts,
                interrupts,
            } => {
                self.failed_at.get_or_insert(now);
                match self.tasks_of(generation) {
                    Some(tasks) => tasks.stop(now, &cause, restarts, interrupts),
                    None => self.link.report(hosts::Report::Stopped {
                        generation,
                        output: Vec::new(),
                    }),
                }
            }
            Order::Exit {
                status,
                failure,
                note,
            } => {
                self.end = Some(End {
                    status,
                    failure,
                    note,
                });
            }
            #[allow(unreachable_patterns, reason = "the library may add orders")]
            _ => {}
        }
    }

    fn tasks_of(&mut self, generation: u64) -> Option<&mut Tasks> {
        let tasks = self.tasks.as_mut();
        tasks.filter(|tasks| tasks.generation() == generation)
    }

    /// Says why the job restarts, and returns how long it should wait first.
    fn note_restart(&mut self, failure: &hosts::Failure) -> Duration {
        let cause = &failure.cause;
        let words = format!("{cause}{}", summary::exception_in(&failure.output, cause));
        summary::say_output(cause, &failure.output);
        let count = restart_count(failure.restarts, self.link.policy().max_restarts);
        say(&format!("{count}, after {words}"));
        let now = self.clock.read();
        let failed_at = self.failed_at.take().unwrap_or(now);
        self.account.add(words, None, failed_at, now);
        self.backoff.pause(failed_at)
    }

    fn prepare(&mut self, roll_call: u64, not_before: Duration) {
        if self
            .preparation
            .as_ref()
            .is_some_and(|it| it.roll_call() == roll_call)
        {
            return;
        }
        self.cancel_preparation();
        let limit = self.link.policy().connect_timeout;
        let check = self.setup.check.clone();
        self.preparation = Some(Preparation::new(roll_call, not_before, check, limit));
    }

    fn cancel_preparation(&mut self) {
        if let Some(preparation) = self.preparation.take() {
            preparation.cancel(&mut self.setup.launcher);
        }
    }

    fn start_tasks(&mut self, placement: &Placement) {
        self.cancel_preparation();
        self.kill_tasks();
        let (first, count) = (placement.first_rank, self.setup.door.offer.tasks);
        let ranks = match count {
            1 => format!("rank {first}"),
            _ => format!("ranks {first} to {}", first + count - 1),
        };
        self.last_note = None;
        log::info!(
            "generation {}: this host runs {ranks} of {}",
            placement.generation,
            placement.world_size
        );
        let mut tasks = Tasks::new(placement, &self.setup, &self.link, self.relay.as_ref());
        for local_rank in 0..count {
            // Many tasks take a while to start.
            if self.renew_lease().is_err() || !tasks.start(local_rank, &mut self.setup.launcher) {
                break;
            }
        }
        self.tasks = Some(tasks);
        let now = self.clock.read();
        self.failed_at = None;
        self.backoff.note_start(now);
        self.account.review(now, |_| true);
    }

    fn kill_tasks(&mut self) {
        self.draining.retain(|output| !output.has_ended());
        if let Some(tasks) = self.tasks.take() {
            self.draining.extend(tasks.kill(&mut self.setup.launcher));
        }
    }

    fn reap_children(&mut self) {
        // Tasks that the reaper has killed for that are not to be reported as failures of their own.
        if self.renew_lease().is_err() {
            return;
        }
        let now = self.clock.read();
        while let Some((pid, exit)) = reap() {
            let launcher = &mut self.setup.launcher;
            if let Some(tasks) = &mut self.tasks {
                tasks.take_exit(pid, exit, self.got_sigterm, launcher);
            }
            if let Some(preparation) = &mut self.preparation {
                preparation.take_exit(now, pid, exit, launcher);
            }
        }
    }

    /// Acts on deadlines, and sends what there is to report.
    fn poll(&mut self) {
        let now = self.clock.read();
        let launcher = &mut self.setup.launcher;
        if let Some(preparation) = &mut self.preparation
            && let Some(report) = preparation.poll(now, launcher)
        {
            self.link.report(report);
        }
        if let Some(tasks) = &mut self.tasks {
            for report in tasks.poll(now, launcher) {
                self.link.report(report);
            }
            if let Some(task) = tasks.unkillable() {
                let words = format!("{task} outlives SIGKILL, so this host leaves the job");
                self.give_up(Error::new(Code::Internal, words));
            }
        }
        if let Some((note, _)) = self.note.take_if(|(_, due)| *due <= now)
            && self.last_note.as_ref() != Some(&note)
        {
            say(&note);
            self.last_note = Some(note);
        }
        self.take_over_if_due();
        if let Some(coordinator) = &self.setup.coordinator {
            self.progress.show_oldest_wait(coordinator);
            if let Some(tasks) = &mut self.tasks
                && coordinator.generation() < tasks.generation()
            {
                tasks.look_for_tcp_store(now);
            }
            if let Some(file) = &mut self.setup.history {
                file.update(coordinator);
            }
        }
    }

    /// The coordinator has gone, or has been out of reach for so long that it may go on without this host.
    fn lose_touch(&mut self, cause: &Error) -> Outcome {
        let had_tasks = self.tasks.as_ref().is_some_and(Tasks::has_processes);
        self.held_order = None;
        self.cancel_preparation();
        self.kill_tasks();
        let is_cut_off = cause.code() == Code::DeadlineExceeded;
        if !is_cut_off
            || self.got_sigterm
            || self.is_interrupted
            || self.setup.coordinator.is_some()
        {
            self.give_up(cause.clone());
            return Ok(());
        }
        let killed = if had_tasks {
            "has killed its tasks, and "
        } else {
            ""
        };
        say(&format!(
            "{}; it {killed}tries to join again",
            cause.message()
        ));
        self.link.leave();
        match self.setup.door.enter_again(&self.link, &self.setup.signals) {
            Ok(link) => self.link = link,
            Err(cause) => self.give_up(cause),
        }
        let status = self.link.policy().preempt_status;
        if let Some((status, words)) = self.setup.door.preemption(status) {
            let (failure, note) = (None, Some(words));
            self.end = Some(End {
                status,
                failure,
                note,
            });
        }
        // What the reaper has done meanwhile was to tasks that are gone.
        self.setup.launcher.has_killed_tasks();
        self.has_lost_tasks = false;
        self.reap_children();
        Ok(())
    }

    fn give_up(&mut self, cause: Error) {
        self.end = Some(End {
            status: 1,
            failure: None,
            note: Some(format!("this host has lost the job: {cause}")),
        });
    }
}
