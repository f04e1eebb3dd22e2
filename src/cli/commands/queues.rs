//! `coordinator push` and `pop`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Duration;
use std::{env, thread};

use clap::Args;

use crate::cli::discovery::client::Client;
use crate::cli::exit::{ABSENT, Failure, Outcome};
use crate::cli::guarded::Guarded;
use crate::cli::options::settings::duration;
use crate::cli::values::{Record, given_or_stdin};
use crate::cli::waiting::with_progress;
use crate::output::console;
use crate::{Code, ItemGuard};

/// It is set for the command of a `pop`.
const INSIDE_POP: &str = "COORDINATOR_POP";

#[derive(Args)]
pub struct Push {
    /// A path such as work/shards
    queue: String,
    /// Without it, the item is read from standard input
    #[arg(allow_negative_numbers = true)]
    item: Option<OsString>,
    #[command(flatten)]
    client: Client,
}

impl Push {
    pub fn run(self) -> Outcome {
        let store = self.client.connect_to_share()?;
        Ok(store.push(&self.queue, given_or_stdin(self.item, &store)?)?)
    }
}

#[derive(Args)]
#[command(after_help = "\
A command gets the item on standard input. Unless it exits with 0, the item goes to the back of the
queue, also if `pop` is killed. Exit status: 3 once the queue is done, or the command's, but 1 for its 3.")]
pub struct Pop {
    /// A path such as work/shards
    queue: String,
    /// Wait this long for an item
    #[arg(long, value_name = "D", value_parser = duration)]
    timeout: Option<Duration>,
    /// Print the item as a line of JSON; one that is not UTF-8 is given in base64
    #[arg(long)]
    json: bool,
    /// A program that works on the item, and its arguments
    #[arg(last = true, conflicts_with = "json")]
    command: Vec<OsString>,
    #[command(flatten)]
    client: Client,
}

impl Pop {
    pub fn run(self, own_command: &[OsString]) -> Outcome {
        if !self.command.is_empty() {
            return self.work(&Guarded::new(own_command, &self.command, "item")?);
        }
        if console::was_stdout_closed() {
            return Err(Failure::Failed(
                "standard output is closed, so no item was taken; to discard one, use >/dev/null"
                    .into(),
            ));
        }
        let guard = self.reserve()?;
        // Other commands end quietly when their reader has gone, but here that would lose work.
        if let Err(cause) = self.print(guard.item()) {
            return Err(Failure::Failed(format!(
                "cannot write the item: {cause}; it is now at the back of the queue {:?}",
                self.queue
            )));
        }
        finish(guard)
    }

    fn work(&self, command: &Guarded<'_>) -> Outcome {
        let guard = self.reserve()?;
        let (input, mut writer) = io::pipe()?;
        let item = guard.item().to_vec();
        // The command need not read it all.
        thread::Builder::new().spawn(move || writer.write_all(&item))?;
        // It may go on through an outage, since an item that is worked on twice is not lost.
        let mut end = command.run(input.as_fd(), vec![(INSIDE_POP, "1".to_owned())], || {
            Some(Duration::MAX)
        })?;
        if end.status == 0 {
            return end.unless_signalled(|| finish(guard));
        }
        drop(guard);
        console::say(&format!(
            "the command ended with {}, so its item is now at the back of the queue {:?}",
            end.status, self.queue
        ));
        if end.status == ABSENT {
            end.status = 1;
        }
        end.pass_on()
    }

    fn reserve(&self) -> Outcome<ItemGuard> {
        let store = self.client.connect_to_share()?;
        let Some(timeout) = self.timeout else {
            let empty = || Failure::Absent(format!("the queue {:?} is empty", self.queue));
            // The item of an outer `pop` would not be finished before this one has ended.
            if self.command.is_empty() || env::var_os(INSIDE_POP).is_some() {
                return store.try_reserve(&self.queue)?.ok_or_else(empty);
            }
            let what = format!(
                "for the other workers of the queue {:?} to finish",
                self.queue
            );
            let last = with_progress(&what, Duration::MAX, || {
                store.reserve_until_done(&self.queue)
            });
            return last?.ok_or_else(empty);
        };
        let what = format!("on the queue {:?}", self.queue);
        match with_progress(&what, timeout, || store.reserve(&self.queue, timeout)) {
            Err(error) if error.code() == Code::DeadlineExceeded => {
                Err(Failure::Absent(error.message().to_owned()))
            }
            outcome => Ok(outcome?),
        }
    }

    fn print(&self, item: &[u8]) -> io::Result<()> {
        let mut stdout = io::stdout();
        if self.json {
            stdout.write_all(Record::new(&self.queue, Some(item)).line().as_bytes())?;
        } else {
            stdout.write_all(item)?;
        }
        stdout.flush()
    }
}

fn finish(guard: ItemGuard) -> Outcome {
    guard.finish().map_err(|cause| {
        Failure::Failed(format!(
            "the item is done, but another worker may get it too: {cause}"
        ))
    })
}
