//! What a host does when a signal comes. The coordinator decides whether it is for the whole job.

use rustix::process::Signal;

use super::HostSupervisor;
use crate::hosts::Report;
use crate::output::console::say;
use crate::{Code, Error};

pub fn asks_to_end(signal: Signal) -> bool {
    [Signal::TERM, Signal::INT, Signal::HUP, Signal::QUIT].contains(&signal)
}

impl HostSupervisor {
    pub(super) fn handle_signal(&mut self, signal: Signal) {
        match signal {
            Signal::CHILD => self.reap_children(),
            Signal::TSTP => {
                say("Ctrl-Z is ignored, since the other hosts would take this one for lost")
            }
            Signal::TERM if self.got_sigterm => {}
            Signal::TERM => {
                self.got_sigterm = true;
                self.link.report(Report::Terminated);
            }
            _ if asks_to_end(signal) => self.interrupt(),
            _ => {
                if let Some(tasks) = &self.tasks {
                    tasks.signal_all(signal);
                }
            }
        }
    }

    fn interrupt(&mut self) {
        let is_again = std::mem::replace(&mut self.is_interrupted, true);
        if self.setup.coordinator.is_none() {
            if is_again {
                return self.give_up(Error::new(Code::Aborted, "it was interrupted twice"));
            }
            say("this host leaves once the tasks have checkpointed; another Ctrl-C kills its own");
        }
        self.link.report(Report::Interrupted);
    }
}
