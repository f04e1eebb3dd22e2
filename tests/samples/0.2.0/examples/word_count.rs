//! Counts words with a coordinator and four worker processes.
//!
//!     word_count [--kill WORKER] [--top N] [FILE ...]
//!
//! Without files it counts this project's docs. With `--kill`, that worker is killed midway.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitCode};
use std::time::Duration;
use std::{env, fs};

use coordination_service::{Agent, Code, Coordinator, Error, Result};

const WORKERS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(600);
/// Set only in the workers, which are further copies of this program.
const WORKER_NAME: &str = "WORD_COUNT_WORKER";

type Counts = HashMap<String, u64>;

struct Options {
    victim: Option<usize>,
    top: usize,
    files: Vec<PathBuf>,
}

fn usage(fault: &str) -> Error {
    let usage = "usage: word_count [--kill WORKER] [--top N] [FILE ...]";
    Error::new(Code::InvalidArgument, format!("{fault}; {usage}"))
}

fn number(argument: Option<OsString>) -> Option<usize> {
    argument?.to_str()?.trim().parse().ok()
}

fn options() -> Result<Options> {
    let mut options = Options {
        victim: None,
        top: 10,
        files: Vec::new(),
    };
    let mut arguments = env::args_os().skip(1);
    while let Some(argument) = arguments.next() {
        if argument == "--kill" {
            let Some(victim @ ..WORKERS) = number(arguments.next()) else {
                return Err(usage(&format!("--kill takes a worker below {WORKERS}")));
            };
            options.victim = Some(victim);
        } else if argument == "--top" {
            options.top = number(arguments.next()).ok_or_else(|| usage("--top takes a number"))?;
        } else if Path::new(&argument).is_file() {
            options.files.push(argument.into());
        } else {
            return Err(usage(&format!("{} is not a file", argument.display())));
        }
    }
    if options.files.is_empty() {
        options.files = project_docs()?;
    }
    Ok(options)
}

fn project_docs() -> Result<Vec<PathBuf>> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut files = Vec::new();
    for entry in fs::read_dir(root)?.chain(fs::read_dir(root.join("docs"))?) {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "md") {
            files.push(path);
        }
    }
    files.sort();
    Ok(files)
}

/// Each worker takes every fourth line, so that one large file is shared as evenly as many small ones.
fn count_share(files: &[PathBuf], rank: usize) -> Result<Counts> {
    let mut counts = Counts::new();
    for file in files {
        let bytes = fs::read(file)
            .map_err(|cause| Error::new(Code::NotFound, format!("{}: {cause}", file.display())))?;
        let text = String::from_utf8_lossy(&bytes);
        for line in text.lines().skip(rank).step_by(WORKERS) {
            for word in line.split(|c: char| !c.is_alphabetic()) {
                if !word.is_empty() {
                    *counts.entry(word.to_lowercase()).or_default() += 1;
                }
            }
        }
    }
    Ok(counts)
}

/// A line for each word, with its count.
fn encode(counts: &Counts) -> String {
    let mut text = String::new();
    for (word, count) in counts {
        text += &format!("{word} {count}\n");
    }
    text
}

fn add_encoded(totals: &mut Counts, encoded: &[u8]) -> Result<()> {
    let damaged = || Error::new(Code::DataLoss, "a line is not a word and a count");
    for line in String::from_utf8_lossy(encoded).lines() {
        let (word, count) = line.split_once(' ').ok_or_else(damaged)?;
        let count: u64 = count.parse().map_err(|_| damaged())?;
        *totals.entry(word.to_owned()).or_default() += count;
    }
    Ok(())
}

fn print_totals(totals: Counts, options: &Options) {
    let words: u64 = totals.values().sum();
    let files = options.files.len();
    println!("{WORKERS} workers counted {words} words in {files} files");

    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|(word, count)| (Reverse(*count), word.clone()));
    for (word, count) in totals.iter().take(options.top) {
        println!("{count:>7} {word}");
    }
}

fn work(agent: &Agent) -> Result<()> {
    let options = options()?;
    let store = agent.store();
    let rank = agent.rank();
    agent.wait_at_barrier("started", TIMEOUT)?;

    let counts = count_share(&options.files, rank)?;
    if options.victim == Some(rank) {
        store.set("midway", "")?;
        store.get("never", TIMEOUT)?;
    }
    store.insert(format!("counts/{rank}"), encode(&counts))?;
    agent.wait_at_barrier("counted", TIMEOUT)?;

    if rank == 0 {
        let mut totals = Counts::new();
        for (_key, encoded) in store.list("counts")? {
            add_encoded(&mut totals, &encoded)?;
        }
        print_totals(totals, &options);
    }
    Ok(())
}

fn start_worker(coordinator: &Coordinator, rank: usize) -> Result<Child> {
    let worker = Command::new(env::current_exe()?)
        .args(env::args_os().skip(1))
        .env_clear()
        .env(WORKER_NAME, format!("worker:{rank}"))
        .env("COORDINATOR_ADDRESS", coordinator.address().to_string())
        .env("COORDINATOR_TASK", rank.to_string())
        .spawn()?;
    Ok(worker)
}

fn lead() -> Result<()> {
    let options = options()?;
    let coordinator = Coordinator::builder().tasks(WORKERS).bind("127.0.0.1:0")?;
    let mut workers = Vec::new();
    for rank in 0..WORKERS {
        workers.push(start_worker(&coordinator, rank)?);
    }
    if let Some(victim) = options.victim {
        coordinator.store().get("midway", TIMEOUT)?;
        eprintln!("killing worker:{victim}");
        workers[victim].kill()?;
    }
    for worker in &mut workers {
        worker.wait()?;
    }
    coordinator.stop();
    coordinator.wait()
}

pub fn main() -> ExitCode {
    let (name, outcome) = match env::var(WORKER_NAME) {
        Ok(name) => (
            name,
            Agent::connect_from_env().and_then(|agent| agent.run(work)),
        ),
        Err(_) => ("word_count".to_owned(), lead()),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    let line = match error.root_cause() {
        Some(cause) => format!("{name}: root cause: {cause}\n"),
        None => format!("{name}: {error}\n"),
    };
    // One write, so that the workers' lines do not mix.
    eprint!("{line}");
    ExitCode::FAILURE
}
