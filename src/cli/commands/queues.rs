//! `coordinator push` and `pop`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;

use clap::Args;

use crate::cli::discovery::client::Client;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::duration;
use crate::cli::values::{Record, escaped, given_or_stdin};
use crate::cli::waiting::with_progress;
use crate::output::console;
use crate::text::clip;
use crate::{Code, Store};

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
        let store = self.client.connect()?;
        Ok(store.push(&self.queue, given_or_stdin(self.item, &store)?)?)
    }
}

#[derive(Args)]
pub struct Pop {
    /// A path such as work/shards
    queue: String,
    /// Wait this long for an item
    #[arg(long, value_name = "D", value_parser = duration)]
    timeout: Option<Duration>,
    /// Print the item as a line of JSON; one that is not UTF-8 is given in base64
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Pop {
    pub fn run(self) -> Outcome {
        if console::was_stdout_closed() {
            return Err(Failure::Failed(
                "standard output is closed, so no item was taken; to discard one, use >/dev/null"
                    .into(),
            ));
        }
        let store = self.client.connect()?;
        let item = self.take(&store)?;
        let Err(cause) = self.print(&item) else {
            return Ok(());
        };
        // Other commands end quietly when their reader has gone, but here that would lose work.
        let fate = match store.push(&self.queue, &item) {
            Ok(()) => format!("it is now at the back of the queue {:?}", self.queue),
            Err(error) => {
                let start = clip(escaped(&item[..item.len().min(1024)]), 1000);
                format!("it is lost, as it could not be put back ({error}): {start}")
            }
        };
        Err(Failure::Failed(format!(
            "cannot write the item: {cause}; {fate}"
        )))
    }

    fn take(&self, store: &Store) -> Outcome<Vec<u8>> {
        let Some(timeout) = self.timeout else {
            let empty = || Failure::Absent(format!("the queue {:?} is empty", self.queue));
            return store.try_pop(&self.queue)?.ok_or_else(empty);
        };
        let what = format!("on the queue {:?}", self.queue);
        match with_progress(&what, timeout, || store.pop(&self.queue, timeout)) {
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
