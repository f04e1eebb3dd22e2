//! `coordinator status`, `stacks`, `abort`, `evict` and `preempt`.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use crate::TaskId;
use crate::text::Printable;
use clap::Args;

use crate::cli::discovery::client::Client;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::task;

const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(Args)]
pub struct Status {
    /// Print everything, as one line of JSON
    #[arg(long)]
    json: bool,
    /// Print it again every second
    #[arg(long)]
    watch: bool,
    #[command(flatten)]
    client: Client,
}

impl Status {
    pub fn run(self) -> Outcome {
        let store = self.client.connect()?;
        let redraws = self.watch && !self.json && io::stdout().is_terminal();
        loop {
            let status = store.status()?;
            let text = if self.json {
                status.to_json()
            } else {
                status.to_string()
            };
            // One write, so that a redraw does not flicker.
            let mut screen = String::new();
            if redraws {
                screen += CLEAR_SCREEN;
            }
            for line in text.lines() {
                screen += &format!("{}\n", Printable(line));
            }
            io::stdout().write_all(screen.as_bytes())?;
            if !self.watch {
                return Ok(());
            }
            std::thread::sleep(Duration::from_secs(1));
        }
    }
}

#[derive(Args)]
pub struct Stacks {
    /// Only these, such as worker:3
    #[arg(value_name = "TASK", value_parser = task)]
    tasks: Vec<TaskId>,
    /// Print them as one line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Stacks {
    pub fn run(self) -> Outcome {
        let mut stacks = self.client.connect()?.stacks()?;
        let is_known = |task: &&TaskId| stacks.groups.iter().any(|it| it.tasks().contains(task));
        if let Some(unknown) = self.tasks.iter().find(|task| !is_known(task)) {
            return Err(Failure::Usage(format!("the job has no task {unknown}")));
        }
        stacks.retain(|task| self.tasks.is_empty() || self.tasks.contains(task));
        match self.json {
            true => writeln!(io::stdout(), "{}", stacks.to_json())?,
            false => write!(io::stdout(), "{stacks}")?,
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Abort {
    /// What every task will be told
    #[arg(required = true)]
    message: Vec<String>,
    #[command(flatten)]
    client: Client,
}

impl Abort {
    pub fn run(self) -> Outcome {
        Ok(self
            .client
            .connect_to_change()?
            .abort(self.message.join(" "))?)
    }
}

#[derive(Args)]
pub struct Evict {
    /// A task such as worker:3, or just 3
    #[arg(value_parser = task)]
    task: TaskId,
    /// What it and the other tasks will be told
    reason: Vec<String>,
    #[command(flatten)]
    client: Client,
}

impl Evict {
    pub fn run(self) -> Outcome {
        if let Some(word) = self.reason.first()
            && task(word).is_ok()
        {
            return Err(Failure::Usage(format!(
                "{word:?} looks like a second task, but `evict` takes one task and then a reason; \
                 evict each in turn, or give a reason of several words in quotes"
            )));
        }
        let store = self.client.connect_to_change()?;
        Ok(store.evict(self.task, self.reason.join(" "))?)
    }
}

#[derive(Args)]
pub struct Preempt {
    #[command(flatten)]
    client: Client,
}

impl Preempt {
    pub fn run(self) -> Outcome {
        Ok(self.client.connect_to_change()?.preempt()?)
    }
}

#[derive(Args)]
pub struct Drain {
    /// Its name, as `status` shows it
    host: String,
    #[command(flatten)]
    client: Client,
}

impl Drain {
    pub fn run(self) -> Outcome {
        Ok(self.client.connect_to_change()?.drain(self.host)?)
    }
}
