//! torchrun's flags for the tasks themselves: their program, their number, and their output.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fs};

use rustix::thread::sched_getaffinity;

use super::flags::{Flags, usage};
use super::python::Python;
use crate::cli::exit::Outcome;
use crate::cli::options::gpus;
use crate::launcher::torchrun::{Streams, Torchrun};
use crate::output::console::say;
use crate::protocol::token::generate_token;
use crate::sys;

pub fn program(flags: &Flags, python: &Python) -> Outcome<Vec<OsString>> {
    if flags.script.is_empty() {
        return usage("the script is missing; see `coordinator torchrun --help`".to_owned());
    }
    let is_script = flags.is_on("run-path");
    let start = match (
        flags.is_on("no-python") && !is_script,
        flags.is_on("module") && !is_script,
    ) {
        (true, true) => return usage("--no-python and --module cannot both be given".to_owned()),
        (true, false) => vec![],
        (false, true) => vec![python.0.clone(), "-u".into(), "-m".into()],
        (false, false) => vec![python.0.clone(), "-u".into()],
    };
    Ok([start, flags.script.clone()].concat())
}

pub fn count(flags: &Flags, python: &Python) -> Outcome<usize> {
    let cpus = || sched_getaffinity(None).map_or(1, |cpus| cpus.count() as usize);
    let word = flags.get("nproc-per-node").unwrap_or("1").to_lowercase();
    let count = match word.as_str() {
        "cpu" => cpus(),
        "gpu" => gpus::count().or_else(usage)?,
        "auto" if sys::gpus::nvidia().or(sys::gpus::amd()).is_some() => {
            gpus::count().unwrap_or_else(|_| cpus())
        }
        // It may be an accelerator of which only PyTorch knows.
        "auto" => python
            .count_devices("accelerator")
            .ok()
            .filter(|count| *count > 0)
            .unwrap_or_else(cpus),
        kind if kind.chars().all(|c| c.is_ascii_alphabetic()) => python.count_devices(kind)?,
        _ => flags.number("nproc-per-node")?.unwrap_or(1),
    };
    match count {
        0 => usage(format!("--nproc-per-node {word} leaves this host no task")),
        count => Ok(count),
    }
}

pub fn options(flags: &Flags, python: &Python, tasks: usize) -> Outcome<Torchrun> {
    for (name, built_in) in [
        ("logs-specs", &["default"][..]),
        ("event-log-handler", &["null", "console"]),
    ] {
        if let Some(plug_in) = flags.get(name).filter(|it| !built_in.contains(it)) {
            return usage(format!(
                "--{name} {plug_in} is a Python plug-in of torchrun's, which cannot be loaded here"
            ));
        }
    }
    let (redirects, tee) = (streams(flags, "redirects")?, streams(flags, "tee")?);
    let template = flags.exactly("log-line-prefix-template").map(str::to_owned);
    let template = template.or(env::var("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        .ok()
        .filter(|it| !it.is_empty()));
    let numa = flags
        .get("numa-binding")
        .map(|mode| python.bind_to_numa(mode, tasks));
    Ok(Torchrun {
        role: flags.get("role").unwrap_or("default").to_owned(),
        prefix_template: template.unwrap_or("[${role_name}${local_rank}]:".to_owned()),
        shown_ranks: flags
            .get("local-ranks-filter")
            .map(local_ranks)
            .transpose()?,
        filters: ["duplicate-stdout-filters", "duplicate-stderr-filters"]
            .map(|name| filters(flags, name)),
        own_gpus: own_gpus(flags, tasks)?,
        cpus: numa.transpose()?.unwrap_or_default(),
        signals: flags
            .get("signals-to-handle")
            .unwrap_or("SIGTERM,SIGINT,SIGHUP,SIGQUIT")
            .to_owned(),
        directory: directory(flags, !redirects.is_empty() || !tee.is_empty())?,
        redirects,
        tee,
    })
}

/// That of `--log-dir`, unless it asks for no logs.
pub fn log_dir(flags: &Flags) -> Option<&str> {
    flags.exactly("log-dir").filter(|path| *path != "/dev/null")
}

/// Makes this run's own.
fn directory(flags: &Flags, has_files: bool) -> Outcome<Option<PathBuf>> {
    let unique = &generate_token()[..8];
    let base = match log_dir(flags) {
        Some(path) => Path::new(path).to_owned(),
        None if has_files && flags.get("log-dir").is_none() => {
            sys::private::temp_dir().join(format!("torchelastic_{unique}"))
        }
        None => return Ok(None),
    };
    let run_id = flags.get("rdzv-id").unwrap_or("none").replace('/', "_");
    let directory = std::path::absolute(base.join(format!("{run_id}_{unique}")))?;
    let mut builder = fs::DirBuilder::new();
    // Other users can look into a temporary directory.
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700).recursive(true);
    let made = fs::create_dir_all(&base).and_then(|()| builder.create(&directory));
    made.or_else(|cause| {
        usage(format!(
            "cannot write to the log directory {}: {cause}",
            base.display()
        ))
    })?;
    if has_files {
        say(&format!("the tasks' logs go to {}", directory.display()));
    }
    Ok(Some(directory))
}

fn streams(flags: &Flags, name: &str) -> Outcome<Streams> {
    let text = flags.get(name).unwrap_or("0");
    let bits = |text: &str| text.trim().parse().ok().filter(|bits| *bits <= 3);
    let of_rank = |pair: &str| {
        let (rank, streams) = pair.split_once(':')?;
        Some((rank.trim().parse().ok()?, bits(streams)?))
    };
    let by_rank = || {
        text.split(',')
            .map(of_rank)
            .collect::<Option<_>>()
            .map(Streams::ByLocalRank)
    };
    match bits(text).map(Streams::Everywhere).or_else(by_rank) {
        Some(streams) => Ok(streams),
        None => usage(format!(
            "--{name} is {text:?}; write 1 for standard output, 2 for standard error, 3 for both, or for each local rank as 0:1,1:2"
        )),
    }
}

fn local_ranks<T: FromIterator<usize>>(text: &str) -> Outcome<T> {
    let ranks: Result<T, _> = text.split(',').map(|rank| rank.trim().parse()).collect();
    ranks.or(usage(format!(
        "--local-ranks-filter is {text:?}; write it as 0,1,2"
    )))
}

/// Two commas stand for one within a word.
fn filters(flags: &Flags, name: &str) -> Vec<String> {
    let text = flags.exactly(name).unwrap_or_default().replace(",,", "\0");
    text.split_terminator(',')
        .map(|word| word.replace('\0', ","))
        .collect()
}

fn own_gpus(flags: &Flags, tasks: usize) -> Outcome<Vec<String>> {
    if !flags.is_on("virtual-local-rank") {
        return Ok(Vec::new());
    }
    let Ok(list) = env::var("CUDA_VISIBLE_DEVICES") else {
        return Ok((0..tasks).map(|gpu| gpu.to_string()).collect());
    };
    let gpus = Vec::from_iter(list.split(',').map(|gpu| gpu.trim().to_owned()));
    if gpus.len() < tasks {
        return usage(format!(
            "--virtual-local-rank needs a GPU for each of {tasks} tasks, but CUDA_VISIBLE_DEVICES is {list:?}"
        ));
    }
    Ok(gpus)
}
