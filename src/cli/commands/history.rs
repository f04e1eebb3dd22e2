//! `coordinator history`.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::cli::discovery::client::Client;
use crate::cli::exit::{Failure, Outcome};
use crate::error::{Error, Reason};
use crate::output::console::say;
use crate::output::history_file::IN_LOG_DIR;
use crate::status::HistoryEntry;
use crate::text::Printable;

/// Far more than any entry takes.
const LINE_BYTES: u64 = 1 << 20;
/// How many of a file's torn lines get a warning of their own.
const NAMED_LINES: u64 = 10;

#[derive(Args)]
pub struct History {
    /// Go on printing entries as they are made
    #[arg(long, short)]
    follow: bool,
    /// Print each entry as one line of JSON
    #[arg(long)]
    json: bool,
    /// Print this file, which `serve` or `run` has written, and ask no coordinator
    #[arg(long, value_name = "PATH", conflicts_with_all = ["follow", "address", "address_file"])]
    history_file: Option<PathBuf>,
    /// Print the history of each run that had this --log-dir, the oldest first, and ask no coordinator
    #[arg(long, value_name = "DIR", conflicts_with_all = ["follow", "address", "address_file", "history_file"])]
    log_dir: Option<PathBuf>,
    #[command(flatten)]
    client: Client,
}

impl History {
    pub fn run(self) -> Outcome {
        if let Some(path) = &self.history_file {
            return self.print_file(path);
        }
        if let Some(path) = &self.log_dir {
            return self.print_runs(path);
        }
        let store = self.client.connect()?;
        if self.follow {
            for entry in store.watch_history()?.events() {
                match entry {
                    Err(end) if is_orderly_stop(&end) => break,
                    entry => self.print(&entry?)?,
                }
            }
        } else {
            for entry in store.status()?.history {
                self.print(&entry)?;
            }
        }
        Ok(())
    }

    fn print_runs(&self, directory: &Path) -> Outcome {
        let name = directory.display();
        let entries = fs::read_dir(directory).map_err(|cause| {
            Failure::Usage(format!("cannot read the log directory {name}: {cause}"))
        })?;
        let runs = entries
            .flatten()
            .map(|it| it.path())
            .chain([directory.to_owned()]);
        let with_date = |file: PathBuf| Some((file.metadata().ok()?.modified().ok()?, file));
        let mut files = Vec::from_iter(runs.filter_map(|run| with_date(run.join(IN_LOG_DIR))));
        if files.is_empty() {
            return Err(Failure::Failed(format!(
                "{name} holds no history; only the host that holds the coordinator writes one"
            )));
        }
        files.sort();
        for (_, file) in files {
            if !self.json {
                writeln!(
                    io::stdout(),
                    "{}:",
                    Printable(&file.parent().unwrap_or(&file).display().to_string())
                )?;
            }
            self.print_file(&file)?;
        }
        Ok(())
    }

    fn print_file(&self, path: &Path) -> Outcome {
        let name = path.display();
        let unreadable =
            |cause| Failure::Usage(format!("cannot read the history file {name}: {cause}"));
        let mut file = BufReader::new(File::open(path).map_err(unreadable)?);
        let (mut has_entries, mut torn) = (false, 0);
        for number in 1_u64.. {
            let mut line = Vec::new();
            match file
                .by_ref()
                .take(LINE_BYTES)
                .read_until(b'\n', &mut line)
                .map_err(unreadable)? as u64
            {
                0 => break,
                LINE_BYTES => {
                    return Err(Failure::Failed(format!(
                        "line {number} of {name} is too long for a history file"
                    )));
                }
                _ => {}
            }
            if let Ok(entry) = HistoryEntry::from_json(&line) {
                has_entries = true;
                self.print(&entry)?;
            } else if !line.trim_ascii().is_empty() {
                torn += 1;
                if torn <= NAMED_LINES {
                    say(&format!(
                        "skipped line {number} of {name}, which is not a whole entry"
                    ));
                }
            }
        }
        if torn > NAMED_LINES {
            say(&format!("skipped {torn} lines in all"));
        }
        if torn > 0 && !has_entries {
            return Err(Failure::Failed(format!(
                "{name} holds no entry of a history"
            )));
        }
        Ok(())
    }

    fn print(&self, entry: &HistoryEntry) -> io::Result<()> {
        if self.json {
            writeln!(io::stdout(), "{}", entry.to_json())
        } else {
            writeln!(io::stdout(), "{entry}")
        }
    }
}

/// A coordinator that was killed or cut off is `Unavailable` too, but has not said so itself.
fn is_orderly_stop(end: &Error) -> bool {
    end.root_cause().unwrap_or(end).reason() == Reason::Stopped
}
