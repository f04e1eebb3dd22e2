//! What a host does when a signal comes. The coordinator decides whether it is for the whole job.

use rustix::process::Signal;

use super::{Asked, End, Supervisor};
use crate::hosts::Report;
use crate::launcher::enlister::asks_to_end;
use crate::launcher::exit::Sigterm;
use crate::launcher::process::reap;
use crate::output::console::say;
use crate::sys::signals::{can_be_stopped, stop_self};
use crate::{Code, Error};

impl Supervisor {
    pub(super) fn handle_signal(&mut self, signal: Signal) -> Option<End> {
        match signal {
            Signal::CHILD => self.reap_children(),
            Signal::TSTP => self.suspend(),
            Signal::TERM if self.asked != Asked::Nothing => {}
            Signal::TERM => {
                self.asked = Asked::Preemption;
                self.ask_to_drain();
                self.connection.report(Report::Terminated);
            }
            _ if asks_to_end(signal) => return self.interrupt(signal),
            _ => self.signal_tasks(signal),
        }
        None
    }

    fn signal_tasks(&self, signal: Signal) {
        if let Some(tasks) = &self.tasks {
            tasks.signal_all(signal);
        }
    }

    pub(super) fn reap_children(&mut self) {
        // Tasks that the reaper has killed for a lost lease are not to be reported as failures of their own.
        if self.renew_lease().is_err() {
            return;
        }
        let now = self.clock.read();
        let sigterm = match self.asked {
            Asked::Preemption => Sigterm::Perhaps,
            _ => Sigterm::No,
        };
        while let Some((pid, exit)) = reap() {
            let spawner = &mut self.setup.spawner;
            if let Some(tasks) = &mut self.tasks {
                tasks.take_exit(now, pid, exit, sigterm, spawner);
            }
            if let Some(standbys) = &mut self.setup.standbys {
                standbys.take_exit(now, pid, spawner);
            }
            if let Some(check) = &mut self.ready_check {
                check.take_exit(now, pid, exit, spawner);
            }
        }
    }

    /// Ctrl-Z stops the whole job, if all of it is here.
    pub(super) fn suspend(&mut self) {
        if !self.setup.is_standalone {
            return say("Ctrl-Z is ignored, since the other hosts would take this one for lost");
        }
        // If SIGCONT follows SIGSTOP within one fork, Linux leaves the new process stopped.
        if can_be_stopped() {
            // A task that ignored a gentler signal would take the coordinator for dead.
            self.signal_tasks(Signal::STOP);
            let _ = stop_self();
            self.signal_tasks(Signal::CONT);
        }
    }

    fn interrupt(&mut self, signal: Signal) -> Option<End> {
        let is_again = matches!(self.asked, Asked::Interruption(_));
        self.asked = Asked::Interruption(match signal {
            Signal::QUIT => Signal::QUIT,
            _ => Signal::INT,
        });
        if self.is_holder() {
            self.ask_to_abort();
        } else {
            if is_again {
                return Some(End::lost(&Error::new(
                    Code::Aborted,
                    "it was interrupted twice",
                )));
            }
            self.ask_to_drain();
            say("this host leaves once the tasks have checkpointed; another Ctrl-C kills its own");
        }
        self.connection.report(Report::Interrupted);
        None
    }
}
