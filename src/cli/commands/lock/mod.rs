//! `coordinator lock`: holds a lock while a command runs.

mod holders;

use std::ffi::OsString;
use std::io;
use std::os::fd::AsFd;
use std::time::Duration;

use clap::Args;

use crate::Code;
use crate::cli::discovery::client::Client;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::guarded::{Guarded, LOST};
use crate::cli::options::settings::duration;
use crate::cli::waiting::with_late_progress;
use crate::output::console;

/// An exit status that commands seldom use.
const TIMED_OUT: u8 = 124;

#[derive(Args)]
#[command(after_help = "\
The command gets COORDINATOR_LOCK_FENCE, a number that is higher at each grant. Nothing that it
starts outlives the lock.
Exit status: the command's, or 124 if the wait timed out, or 125 if the lock was lost.")]
pub struct Lock {
    /// A path such as jobs/backup
    name: String,
    /// Wait at most this long for the lock; 0 does not wait
    #[arg(long, value_name = "D", value_parser = duration, default_value = "never")]
    timeout: Duration,
    /// The program and its arguments
    #[arg(last = true, required = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    client: Client,
}

impl Lock {
    pub fn run(self, own_command: &[OsString]) -> Outcome {
        let command = Guarded::new(own_command, &self.command, "lock")?;
        let store = self.client.connect_to_share()?;
        let name = &self.name;
        if holders::is_held_by_outer_lock(&store, name) {
            return Err(Failure::Usage(format!(
                "the lock {name:?} is held by a `lock` that this one runs under, and locks are not reentrant"
            )));
        }
        let what = || match holders::holder_of(&store, name) {
            Some(holder) => format!("for the lock {name:?}, held by {holder}"),
            None => format!(
                "for the lock {name:?}, which a new coordinator holds back for one heartbeat timeout"
            ),
        };
        let wait = || store.lock(&self.name, self.timeout);
        let guard = match with_late_progress(what, self.timeout, wait) {
            Err(error) if error.code() == Code::DeadlineExceeded => {
                console::say(error.message());
                console::flush();
                return Err(Failure::Said(TIMED_OUT));
            }
            outcome => outcome?,
        };
        let variables = vec![
            ("COORDINATOR_LOCK_FENCE", guard.fence().to_string()),
            (holders::VARIABLE, holders::with_this_process()),
        ];
        let end = command.run(io::stdin().as_fd(), variables, || guard.check().ok())?;
        if end.status == LOST
            && let Err(error) = guard.check()
        {
            console::say(&error.to_string());
        }
        drop((guard, store));
        end.pass_on()
    }
}
