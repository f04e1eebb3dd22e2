//! What `run` does when a signal comes.

use rustix::process::Signal;

use super::Supervisor;
use crate::cli::exit::Outcome;
use crate::sys::signals::{can_be_stopped, stop_self};

impl Supervisor<'_> {
    pub(super) fn handle_signal(&mut self, signal: Signal) -> Outcome {
        match signal {
            Signal::CHILD => self.reap_children()?,
            Signal::USR1 | Signal::USR2 => self.signal_all(signal),
            // If SIGCONT follows SIGSTOP within one fork, Linux leaves the new process stopped.
            Signal::TSTP if !can_be_stopped() => {}
            Signal::TSTP => {
                // A task that ignored a gentler signal would take the coordinator for dead.
                self.signal_all(Signal::STOP);
                stop_self()?;
                self.signal_all(Signal::CONT);
            }
            Signal::TERM => self.handle_sigterm(),
            _ => self.interrupt(signal),
        }
        Ok(())
    }

    fn signal_all(&self, signal: Signal) {
        for worker in &self.workers {
            worker.signal(signal);
        }
    }

    fn interrupt(&mut self, signal: Signal) {
        if self.has_processes() {
            let passed_on = match signal {
                _ if self.is_stopping() && self.failure.is_some() => Signal::KILL,
                Signal::QUIT => Signal::QUIT,
                _ => Signal::INT,
            };
            self.abort("`coordinator run` was interrupted", passed_on);
            if self.torch.is_some() && passed_on == Signal::INT {
                // Under torchrun, a script has time to save after Ctrl-C.
                let deadline = self.clock.after(self.policy.preempt_grace);
                for worker in &mut self.workers {
                    worker.ask_to_end(Signal::INT);
                    worker.signal_at(deadline, Signal::KILL);
                }
            }
        }
        self.is_interrupted = true;
        self.restart_was_preempted = false;
    }
}
