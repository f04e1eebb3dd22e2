//! torchrun's command line, read as Python's argparse reads it, with our own flags among its own.

use std::collections::HashMap;
use std::env;
use std::ffi::OsString;

use crate::cli::exit::{Failure, Outcome};

/// Each flag's name, what stands for its value if it takes one, and what it does here.
const FLAGS: &[(&str, &str, &str)] = &[
    ("nnodes", "N", "the number of hosts, or MIN:MAX"),
    (
        "nproc-per-node",
        "N",
        "the tasks on this host: a number, gpu, cpu or auto",
    ),
    ("standalone", "", "be a job of its own, on this host"),
    ("rdzv-backend", "NAME", "static or c10d"),
    ("rdzv-endpoint", "ADDR", "where the coordinator is to be"),
    ("rdzv-id", "ID", "tells this job from others"),
    (
        "rdzv-conf",
        "K=V,...",
        "join_timeout, last_call_timeout, is_host and others",
    ),
    (
        "master-addr",
        "HOST",
        "where the coordinator is to be, in a static job",
    ),
    ("master-port", "PORT", "its port"),
    ("node-rank", "N", "this host's place in a static job"),
    ("local-addr", "HOST", "where the other hosts reach this one"),
    ("max-restarts", "K", "restart after up to K failures"),
    (
        "shutdown-timeout",
        "SECONDS",
        "the time between SIGTERM and SIGKILL",
    ),
    ("role", "NAME", "the tasks' role"),
    ("module", "", "run the script as a module (-m)"),
    ("no-python", "", "run it as a program"),
    ("run-path", "", "run it as a script, despite --no-python"),
    ("log-dir", "DIR", "where the logs go"),
    (
        "redirects",
        "STREAMS",
        "send output to files only (-r): 1, 2, 3 or 0:1,1:2",
    ),
    ("tee", "STREAMS", "send it to files and to the console (-t)"),
    (
        "log-line-prefix-template",
        "TEXT",
        "what goes before each line of --tee",
    ),
    ("local-ranks-filter", "RANKS", "show only these local ranks"),
    (
        "duplicate-stdout-filters",
        "WORDS",
        "also keep apart the lines that have these",
    ),
    (
        "duplicate-stderr-filters",
        "WORDS",
        "the same for standard error",
    ),
    (
        "numa-binding",
        "MODE",
        "node, socket, exclusive or core-complex",
    ),
    ("virtual-local-rank", "", "show each task only its own GPU"),
    (
        "print-completion",
        "SHELL",
        "print a script that completes `coordinator`",
    ),
    ("signals-to-handle", "NAMES", "only passed on to the tasks"),
    ("monitor-interval", "SECONDS", "not needed"),
    ("exit-barrier-timeout", "SECONDS", "not needed"),
    ("start-method", "NAME", "not needed"),
    (
        "event-log-handler",
        "NAME",
        "null or console; see --history-file",
    ),
    ("logs-specs", "NAME", "only default"),
];
const SHORT_FLAGS: [(&str, &str); 4] = [
    ("-m", "module"),
    ("-r", "redirects"),
    ("-t", "tee"),
    ("-h", "help"),
];
/// Every other flag can be given as a variable, such as `PET_NNODES`.
const WITHOUT_VARIABLE: [&str; 3] = ["logs-specs", "numa-binding", "print-completion"];

pub fn help() -> String {
    let mut text = "Take torchrun's command line, and run its job\n\n\
        Usage: coordinator torchrun [OPTIONS] SCRIPT [ARGUMENTS]...\n\nOptions:\n"
        .to_owned();
    for (name, value, meaning) in FLAGS {
        text += &format!("  {:<34}{meaning}\n", format!("--{name} {value}"));
    }
    text + "\nEach may be spelled with underscores, or be given as a variable such as PET_NNODES.\n\
        The options of `coordinator run --help` may be added.\n"
}

pub fn usage<T>(fault: String) -> Outcome<T> {
    Err(Failure::Usage(fault))
}

#[derive(Default)]
pub struct Flags {
    /// A flag that takes no value has `1`.
    given: HashMap<&'static str, String>,
    /// The words that are for `run`.
    pub ours: Vec<OsString>,
    /// The script and its arguments.
    pub script: Vec<OsString>,
}

impl Flags {
    /// `run` says which flags are ours.
    pub fn parse(words: &[OsString], run: &clap::Command) -> Outcome<Flags> {
        let mut flags = Flags::default();
        let mut words = words.iter().peekable();
        while let Some(word) =
            words.next_if(|word| word.as_encoded_bytes().starts_with(b"-") && *word != "-")
        {
            if word == "--" {
                break;
            }
            let text = word.to_string_lossy();
            let (flag, attached) = split(&text);
            let mut next = || {
                words
                    .next()
                    .ok_or(Failure::Usage(format!("{flag} needs a value")))
            };
            match identify(flag, run)? {
                Flag::Theirs { name, takes_value } => {
                    let value = match attached {
                        Some(_) if !takes_value => return usage(format!("{flag} takes no value")),
                        Some(value) => value.to_owned(),
                        None if takes_value => next()?.to_string_lossy().into_owned(),
                        None => "1".to_owned(),
                    };
                    flags.given.insert(name, value);
                }
                Flag::Ours { name, takes_value } => {
                    flags.ours.push(name.into());
                    match attached {
                        Some(value) => flags.ours.push(value.into()),
                        None if takes_value => flags.ours.push(next()?.clone()),
                        None => {}
                    }
                }
            }
        }
        flags.script = words.cloned().collect();
        // An unset shell variable must not quietly make the job smaller.
        for name in [
            "nnodes",
            "nproc-per-node",
            "node-rank",
            "master-port",
            "max-restarts",
        ] {
            if flags.given.contains_key(name) && flags.get(name).is_none() {
                return usage(format!("--{name} is empty"));
            }
        }
        for (name, ..) in FLAGS
            .iter()
            .filter(|(name, ..)| !WITHOUT_VARIABLE.contains(name))
        {
            if let Ok(value) = env::var(format!("PET_{}", name.to_uppercase().replace('-', "_"))) {
                flags.given.entry(name).or_insert(value);
            }
        }
        Ok(flags)
    }

    /// With its spaces, unless it is empty.
    pub fn exactly(&self, name: &str) -> Option<&str> {
        Some(self.given.get(name)?.as_str()).filter(|value| !value.is_empty())
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        Some(self.exactly(name)?.trim()).filter(|value| !value.is_empty())
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.get(name)
            .is_some_and(|value| value != "0" && !value.eq_ignore_ascii_case("false"))
    }

    pub fn number<T: std::str::FromStr>(&self, name: &str) -> Outcome<Option<T>> {
        let parse = |value: &str| {
            value.parse().or(usage(format!(
                "--{name} is {value:?}, which is not a whole number that fits"
            )))
        };
        self.get(name).map(parse).transpose()
    }

    pub fn has_ours(&self, flag: &str) -> bool {
        self.ours.iter().any(|word| word == flag)
    }
}

/// A flag, and the value that is joined to it.
fn split(word: &str) -> (&str, Option<&str>) {
    if !word.starts_with("--")
        && let Some((flag, value)) = word.split_at_checked(2).filter(|(_, it)| !it.is_empty())
    {
        return (flag, Some(value.strip_prefix('=').unwrap_or(value)));
    }
    word.split_once('=')
        .map_or((word, None), |(flag, value)| (flag, Some(value)))
}

enum Flag {
    Theirs {
        name: &'static str,
        takes_value: bool,
    },
    Ours {
        name: String,
        takes_value: bool,
    },
}

/// torchrun's name wins over ours, and ours over an abbreviation.
fn identify(flag: &str, run: &clap::Command) -> Outcome<Flag> {
    let short = SHORT_FLAGS.iter().find(|(short, _)| *short == flag);
    let name = short.map_or(
        flag.trim_start_matches("--").replace('_', "-"),
        |(_, name)| (*name).to_owned(),
    );
    let theirs = |(name, value, _): &(&'static str, &str, &str)| Flag::Theirs {
        name,
        takes_value: !value.is_empty(),
    };
    if let Some(exact) = FLAGS
        .iter()
        .chain([&("help", "", "")])
        .find(|it| it.0 == name)
    {
        return Ok(theirs(exact));
    }
    let is_meant = |it: &&clap::Arg| {
        it.get_long() == Some(&name) || it.get_short().is_some_and(|it| flag == format!("-{it}"))
    };
    if let Some(option) = run.get_arguments().find(is_meant) {
        let name = format!("--{}", option.get_long().unwrap_or_default());
        return Ok(Flag::Ours {
            name,
            takes_value: option.get_action().takes_values(),
        });
    }
    match Vec::from_iter(FLAGS.iter().filter(|it| it.0.starts_with(&name)))[..] {
        [only] => Ok(theirs(only)),
        [] => usage(format!(
            "{flag} is a flag of neither torchrun nor `coordinator run`; the script's own go after its name"
        )),
        [first, second, ..] => usage(format!("{flag} could be --{} or --{}", first.0, second.0)),
    }
}
