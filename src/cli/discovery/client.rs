//! How the client commands reach a coordinator.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::locate::{Choice, Source, Target};
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::{connect_timeout, duration, variable};
use crate::cli::options::tls::TlsFlags;
use crate::output::console::say;
use crate::text::read_line_file;
use crate::{Code, Store, StoreBuilder, interruptible};

/// Shorter than a task's, since a person is usually waiting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const TOKEN_VARIABLES: [&str; 2] = ["COORDINATOR_TOKEN", "COORDINATOR_TOKEN_FILE"];

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Client {
    /// The coordinator [default: $COORDINATOR_ADDRESS, or 127.0.0.1:7470, or else your `run` on this host]
    #[arg(long, value_name = "ADDR")]
    address: Option<String>,
    /// A file that holds the address, as `serve --address-file` writes it
    #[arg(long, value_name = "PATH", conflicts_with = "address")]
    address_file: Option<PathBuf>,
    /// A file that holds the token [default: $COORDINATOR_TOKEN_FILE or $COORDINATOR_TOKEN, or that of your `run`]
    #[arg(long, value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// Refuse a coordinator of another run [default: $COORDINATOR_RUN_ID]
    #[arg(long, value_name = "ID")]
    run_id: Option<String>,
    /// How long to wait for the coordinator and its address file [default: 3s]
    #[arg(long, value_name = "D", value_parser = duration)]
    connect_timeout: Option<Duration>,
    #[command(flatten)]
    tls: TlsFlags,
}

impl Client {
    pub fn connect(&self) -> Outcome<Store> {
        Ok(self.reach()?.0)
    }

    /// For a command that changes the job: it says which job that is, if the user did not.
    pub fn connect_to_change(&self) -> Outcome<Store> {
        let (store, choice) = self.reach()?;
        if let Choice::OnlyRun(name) = choice {
            say(&format!("acting on your run at {name}"));
        }
        Ok(store)
    }

    /// Waits for the coordinator, and starts again whenever it turns out to be somewhere else.
    fn reach(&self) -> Outcome<(Store, Choice)> {
        let timeout = connect_timeout(self.connect_timeout, CONNECT_TIMEOUT)?;
        let source = self.source(timeout)?;
        let read_token = |path| read_line_file(path, "token");
        let token = self.token_file.as_deref().map(read_token).transpose()?;
        let mut target = source.target()?;
        // The variables go first, since a run's file may have been rewritten since it started.
        let mut tries_variables = TOKEN_VARIABLES
            .into_iter()
            .any(|name| variable(name).is_some());
        loop {
            let runs_token = target.token_file.as_deref().filter(|_| token.is_none());
            let token = match runs_token {
                Some(path) if !tries_variables => Some(read_line_file(path, "token")?),
                _ => token.clone(),
            };
            let builder = self.builder(&target, token.as_deref())?;
            let (watched, tried) = (source.clone(), target.clone());
            let outcome = interruptible(
                move || watched.moved_from(&tried).is_some(),
                || builder.connect_timeout(timeout).connect(),
            );
            let error = match outcome {
                Ok(store) => return Ok((store, target.choice)),
                Err(error) => error,
            };
            if error.code() == Code::Unauthenticated && tries_variables && runs_token.is_some() {
                tries_variables = false;
                continue;
            }
            match source.moved_from(&target) {
                Some(moved) => target = moved,
                None if error.code() == Code::Cancelled => {}
                None if target.choice == Choice::NothingFound
                    && matches!(error.code(), Code::Unavailable | Code::DeadlineExceeded) =>
                {
                    return Err(Failure::Failed(format!(
                        "{error}; no address was given, and you have no run on this host"
                    )));
                }
                None => return Err(error.into()),
            }
        }
    }

    fn source(&self, timeout: Duration) -> Outcome<Source> {
        if let Some(path) = &self.address_file {
            return Source::file(path, timeout);
        }
        if let Some(address) = &self.address {
            return Ok(Source::Address(address.clone()));
        }
        let Some(address) = variable("COORDINATOR_ADDRESS") else {
            return Ok(Source::Nothing);
        };
        // The library's error for a bad address names the variable.
        let _ = Store::builder_from_env()?;
        Ok(Source::Address(address))
    }

    /// Flags beat the variables.
    fn builder(&self, target: &Target, token: Option<&str>) -> Outcome<StoreBuilder> {
        let mut builder = Store::builder(&target.address).with_env()?;
        if let Some(path) = &self.address_file {
            builder = builder.address_file(path);
        }
        if let Some(token) = token {
            builder = builder.token(token);
        }
        if let Some(run_id) = &self.run_id {
            builder = builder.run_id(run_id);
        }
        let is_chosen = self.tls.with_variables().is_on();
        Ok(if is_chosen { &self.tls } else { &target.tls }.for_client(builder))
    }
}
