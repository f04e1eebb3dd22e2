//! `coordinator torchrun`: torchrun's command line, translated to `run --torch`.

mod flags;
mod python;
mod rendezvous;
mod tasks;

use std::env;
use std::ffi::OsString;
use std::io::{self, Write};
use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

use clap::{Args, FromArgMatches};

use self::flags::{Flags, usage};
use self::python::Python;
use super::completions::Completions;
use super::run::{Run, Translated};
use crate::cli::exit::{Failure, Outcome};
use crate::transport::address::Address;

/// It only lets the words through, since torchrun's parser has other rules than ours.
#[derive(Args)]
#[command(disable_help_flag = true)]
pub struct Line {
    /// torchrun's options, the script, and its arguments
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    words: Vec<OsString>,
}

/// `words` follow `torchrun`, and `grammar` is that of the whole command.
pub fn run(own_command: &[OsString], words: &[OsString], grammar: &clap::Command) -> Outcome {
    let flags = Flags::parse(words, &grammar_of::<Run>())?;
    if flags.is_on("help") {
        return Ok(io::stdout().write_all(flags::help().as_bytes())?);
    }
    if let Some(shell) = flags.get("print-completion") {
        return parse::<Completions>(vec![shell.into()])?.run(grammar);
    }
    let python = Python::find(own_command);
    let program = tasks::program(&flags, &python)?;
    let count = tasks::count(&flags, &python)?;
    let mut translated = Translated {
        ip: local_ip(&flags)?,
        ..Translated::default()
    };

    let mut line = vec!["--torch".to_owned(), format!("--tasks={count}")];
    line.extend(rendezvous::translate(&flags, &mut translated)?);
    line.extend(
        flags
            .get("max-restarts")
            .map(|it| format!("--max-restarts={it}")),
    );
    line.extend(tasks::log_dir(&flags).map(|it| format!("--log-dir={it}")));
    let grace = flags.get("shutdown-timeout").map(str::to_owned);
    if let Some(grace) = grace.or(env::var("TORCH_ELASTIC_SHUTDOWN_TIMEOUT").ok()) {
        line.extend([
            format!("--stop-grace={grace}"),
            format!("--preempt-grace={grace}"),
        ]);
    }
    // Our own flags come last, and so override what was translated.
    let line = line
        .into_iter()
        .map(OsString::from)
        .chain(flags.ours.clone());
    let mut run = parse::<Run>(line.chain(["--".into()]).chain(program).collect())?;
    translated.torchrun = Some(Arc::new(tasks::options(&flags, &python, count)?));
    translated.script = flags.script.first().map(PathBuf::from);
    run.translated = translated;
    run.run(own_command)
}

fn grammar_of<T: Args>() -> clap::Command {
    let command = clap::Command::new("coordinator torchrun")
        .no_binary_name(true)
        .args_override_self(true);
    T::augment_args(command).override_usage("coordinator torchrun [OPTIONS] SCRIPT [ARGUMENTS]...")
}

fn parse<T: Args + FromArgMatches>(words: Vec<OsString>) -> Outcome<T> {
    let matches = grammar_of::<T>().try_get_matches_from(words);
    matches
        .and_then(|matches| T::from_arg_matches(&matches))
        .map_err(|message| {
            let _ = message.print();
            Failure::Said(2)
        })
}

fn local_ip(flags: &Flags) -> Outcome<Option<IpAddr>> {
    let Some(host) = flags.get("local-addr") else {
        return Ok(None);
    };
    match Address::parse(host)?.resolve() {
        Ok(addresses) => Ok(addresses.first().map(|address| address.ip())),
        Err(cause) => usage(format!("cannot resolve --local-addr {host}: {cause}")),
    }
}
