//! Where a client command looks for its coordinator. The answer can change while it waits.

use std::fs;
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use super::runs::{self, Entry};
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::DEFAULT_ADDRESS;
use crate::text::read_line_file;
use crate::transport::tls::TlsSettings;

/// How many runs a message lists.
const LISTED_RUNS: usize = 8;

/// What the user has said of the address.
#[derive(Clone)]
pub enum Source {
    Address(String),
    File(PathBuf),
    Nothing,
}

#[derive(Clone)]
pub struct Target {
    pub address: String,
    /// If one of this user's runs is at that address, its token.
    pub token: Option<String>,
    /// Whether that run has no token, and its TLS.
    pub no_auth: bool,
    pub tls: TlsSettings,
    pub choice: Choice,
}

/// How a target was chosen.
#[derive(Clone, PartialEq)]
pub enum Choice {
    /// The user gave it.
    Plain,
    /// It is the user's only run, which these words name.
    OnlyRun(String),
    /// It is the default address, for want of anything else.
    NothingFound,
}

impl Source {
    /// Waits for the file to be written. A pipe can be read only once, and so gives a fixed address.
    pub fn file(path: &Path, timeout: Duration) -> Outcome<Source> {
        let is_unwritten = || match fs::metadata(path) {
            Ok(found) => found.is_file() && found.len() == 0,
            Err(_) => true,
        };
        let began = Instant::now();
        while is_unwritten() && began.elapsed() < timeout {
            thread::sleep(Duration::from_millis(20));
        }
        if path.is_file() {
            return Ok(Source::File(path.to_owned()));
        }
        Ok(Source::Address(read_line_file(path, "address")?))
    }

    /// Where the coordinator should be now.
    pub fn target(&self) -> Outcome<Target> {
        let runs = runs::running();
        let (address, choice) = match self {
            Source::Address(address) => (address.clone(), Choice::Plain),
            Source::File(path) => (read_line_file(path, "address")?, Choice::Plain),
            Source::Nothing => choose(&runs)?,
        };
        let run = runs.into_iter().find(|run| run.is_at(&address));
        let (token, no_auth, tls) = run
            .map(|run| (run.token(), run.no_auth, run.tls))
            .unwrap_or_default();
        Ok(Target {
            address,
            choice,
            tls,
            no_auth,
            token,
        })
    }

    /// The present target, if there is one and it is not `tried`.
    pub fn moved_from(&self, tried: &Target) -> Option<Target> {
        let has_moved = |target: &Target| {
            target.address != tried.address
                || target.token != tried.token
                || target.no_auth != tried.no_auth
                || target.tls != tried.tls
        };
        self.target().ok().filter(has_moved)
    }
}

/// The user's only run, or with none the default address, where another user's coordinator may be.
fn choose(runs: &[Entry]) -> Outcome<(String, Choice)> {
    if runs.is_empty() {
        return Ok((DEFAULT_ADDRESS.to_owned(), Choice::NothingFound));
    }
    if let [run] = runs {
        let address = run.address().to_string();
        let name = format!("{address} (pid {}: {})", run.pid, run.program);
        return Ok((address, Choice::OnlyRun(name)));
    }
    let mut choices = Vec::new();
    for run in runs.iter().take(LISTED_RUNS) {
        let (address, pid) = (run.address(), run.pid);
        choices.push(format!("--address {address} (pid {pid}: {})", run.program));
    }
    Err(Failure::Usage(format!(
        "you have {} runs on this host; choose one with {}",
        runs.len(),
        choices.join(" or ")
    )))
}
