//! `coordinator set`, `get`, `list`, `delete`, `increment` and `watch`.

use std::ffi::OsString;
use std::io::{self, Write};
use std::time::Duration;

use crate::{Code, Result, Store, WatchEvent};
use clap::Args;

use crate::cli::discovery::client::Client;
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::duration;
use crate::cli::values::{Record, escaped, given_or_stdin};
use crate::cli::waiting::with_progress;

#[derive(Args)]
pub struct Set {
    /// A path such as config/rate
    key: String,
    /// Without it, the value is read from standard input
    #[arg(allow_negative_numbers = true)]
    value: Option<OsString>,
    #[command(flatten)]
    client: Client,
}

impl Set {
    pub fn run(self) -> Outcome {
        let store = self.client.connect()?;
        Ok(store.set(&self.key, given_or_stdin(self.value, &store)?)?)
    }
}

#[derive(Args)]
pub struct Get {
    /// A path such as config/rate
    key: String,
    /// Wait this long for an absent key
    #[arg(long, value_name = "D", value_parser = duration)]
    timeout: Option<Duration>,
    /// Print the key and its value as a line of JSON; a value that is not UTF-8 is given in base64
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Get {
    pub fn run(self) -> Outcome {
        let mut value = match self.wait(&self.client.connect()?) {
            Ok(value) => value,
            Err(error) if error.code() != Code::DeadlineExceeded => return Err(error.into()),
            Err(error) if self.timeout.is_some() => {
                return Err(Failure::Absent(error.message().to_owned()));
            }
            Err(_) => return Err(Failure::Absent(format!("the key {:?} is absent", self.key))),
        };
        if self.json {
            value = Record::new(&self.key, Some(&value)).line().into_bytes();
        }
        io::stdout().write_all(&value)?;
        Ok(io::stdout().flush()?)
    }

    /// Gets the key, with a progress line if that takes long.
    fn wait(&self, store: &Store) -> Result<Vec<u8>> {
        let timeout = self.timeout.unwrap_or_default();
        let what = format!("for the key {:?}", self.key);
        with_progress(&what, timeout, || store.get(&self.key, timeout))
    }
}

#[derive(Args)]
pub struct List {
    /// The directory
    #[arg(value_name = "DIR", default_value = "/")]
    directory: String,
    /// Print each key as a line of JSON; a value that is not UTF-8 is given in base64
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl List {
    pub fn run(self) -> Outcome {
        let mut stdout = io::BufWriter::new(io::stdout());
        for (key, value) in self.client.connect()?.list(&self.directory)? {
            if self.json {
                write!(stdout, "{}", Record::new(&key, Some(&value)).line())?;
            } else {
                writeln!(stdout, "{}\t{}", escaped(key.as_bytes()), escaped(&value))?;
            }
        }
        Ok(stdout.flush()?)
    }
}

#[derive(Args)]
pub struct Delete {
    /// A key or a directory
    key: String,
    #[command(flatten)]
    client: Client,
}

impl Delete {
    pub fn run(self) -> Outcome {
        let count = self.client.connect()?.delete(&self.key)?;
        Ok(writeln!(io::stdout(), "{count}")?)
    }
}

#[derive(Args)]
pub struct Watch {
    /// A key or a directory; / watches everything
    key: String,
    /// Print each change as a line of JSON; a value that is not UTF-8 is given in base64
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: Client,
}

impl Watch {
    pub fn run(self) -> Outcome {
        let watch = self.client.connect()?.watch(&self.key)?;
        for event in watch.events() {
            let (event, key, value) = match event? {
                WatchEvent::Set { key, value } => ("set", key, Some(value)),
                WatchEvent::Deleted { key } => ("deleted", key, None),
                #[allow(unreachable_patterns, reason = "outside the library, the enum is open")]
                _ => continue,
            };
            let line = match value.as_deref() {
                value if self.json => Record::new(&key, value).event(event).line(),
                Some(value) => {
                    format!("{event}\t{}\t{}\n", escaped(key.as_bytes()), escaped(value))
                }
                None => format!("{event}\t{}\n", escaped(key.as_bytes())),
            };
            io::stdout().write_all(line.as_bytes())?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Increment {
    /// A counter, which starts at 0
    key: String,
    /// What to add; it may be negative
    #[arg(default_value = "1", allow_negative_numbers = true, value_parser = amount)]
    amount: i64,
    #[command(flatten)]
    client: Client,
}

fn amount(text: &str) -> Result<i64, &'static str> {
    text.trim()
        .parse()
        .or(Err("it is not a whole number of 64 bits"))
}

impl Increment {
    pub fn run(self) -> Outcome {
        let sum = self.client.connect()?.increment(&self.key, self.amount)?;
        Ok(writeln!(io::stdout(), "{sum}")?)
    }
}
