//! How the client commands reach a coordinator.

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;

use super::locate::{Choice, Source, Target};
use crate::cli::exit::{Failure, Outcome};
use crate::cli::options::settings::{DEFAULT_PORT, access_of, duration};
use crate::cli::options::tls::TlsFlags;
use crate::environment::Vars;
use crate::output::console::say;
use crate::protocol::token::Token;
use crate::settings::Access;
use crate::sys::sockets::has_own_listener;
use crate::transport::tls::TlsScope;
use crate::{Code, Store, StoreBuilder, interruptible};

/// Shorter than a task's, since a person is usually waiting.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Args)]
#[command(next_help_heading = "Connection")]
pub struct Client {
    /// The coordinator [default: $COORDINATOR_ADDRESS, or your `run` on this host, or else 127.0.0.1:7470]
    #[arg(long, value_name = "ADDR")]
    address: Option<String>,
    /// A file that holds the address, as `serve --address-file` writes it
    #[arg(long, value_name = "PATH", conflicts_with = "address")]
    address_file: Option<PathBuf>,
    /// A file that holds the token [default: that of your `run` at the address, or $COORDINATOR_TOKEN_FILE, or else ~/.coordinator-token]
    #[arg(long, value_name = "PATH")]
    token_file: Option<PathBuf>,
    /// Prove no token, to a coordinator that has this flag too
    #[arg(long, conflicts_with = "token_file")]
    no_auth: bool,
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

    /// For a command that is wrong unless all its peers come to the same coordinator, whatever runs come and go.
    pub fn connect_to_share(&self) -> Outcome<Store> {
        let (store, choice) = self.reach()?;
        match choice {
            Choice::OnlyRun(name)
                if has_own_listener(DEFAULT_PORT)
                    && !name.contains(&format!(":{DEFAULT_PORT} (pid")) =>
            {
                Err(Failure::Usage(format!(
                    "you have a run at {name}, and a coordinator at port {DEFAULT_PORT}; choose one with --address or COORDINATOR_ADDRESS"
                )))
            }
            _ => Ok(store),
        }
    }

    /// Waits for the coordinator, and starts again whenever it turns out to be somewhere else.
    fn reach(&self) -> Outcome<(Store, Choice)> {
        let vars = Vars::of_this_process();
        let timeout = self.connect_timeout.or(vars.timeouts()?.connect);
        let timeout = timeout.unwrap_or(CONNECT_TIMEOUT);
        let source = self.source(&vars, timeout)?;
        let token_file = self.token_file.as_deref();
        let given = access_of(token_file, self.no_auth, self.run_id.as_deref(), &self.tls)?;
        let mut target = source.target()?;
        loop {
            let builder = self.builder(&vars, &target, given.clone())?;
            let (watched, tried) = (source.clone(), target.clone());
            let outcome = interruptible(
                move || watched.moved_from(&tried).is_some(),
                || builder.connect_timeout(timeout).connect(),
            );
            let error = match outcome {
                Ok(store) => return Ok((store, target.choice)),
                Err(error) => error,
            };
            match source.moved_from(&target) {
                Some(moved) => target = moved,
                None if error.code() == Code::Cancelled => {}
                None if error.code() == Code::Unauthenticated => {
                    let origin = self.origin_of_token(&vars, &target);
                    return Err(Failure::Failed(format!("{error}{origin}")));
                }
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

    fn source(&self, vars: &Vars, timeout: Duration) -> Outcome<Source> {
        if let Some(path) = &self.address_file {
            return Source::file(path, timeout);
        }
        if let Some(address) = &self.address {
            return Ok(Source::Address(address.clone()));
        }
        Ok(match vars.address()? {
            Some(address) => Source::Address(address.to_string()),
            None => Source::Nothing,
        })
    }

    /// The token is that of the flag, or else that of the user's run at the address, or else that of the
    /// variables. The run comes before them since they may be meant for another job.
    fn builder(&self, vars: &Vars, target: &Target, given: Access) -> Outcome<StoreBuilder> {
        let mut builder = Store::builder(&target.address).with_env()?;
        if let Some(path) = &self.address_file {
            builder = builder.address_file(path);
        }
        let mut of_run = Access {
            token: target.token.as_deref().map(Token::new),
            no_auth: target.no_auth,
            ..Access::default()
        };
        if self.tls.or(vars)?.scope() == TlsScope::BeyondLoopback {
            of_run.tls = target.tls.clone();
        }
        Ok(builder.access(given.or(of_run)))
    }

    /// Words to follow a refusal, if a token was tried.
    fn origin_of_token(&self, vars: &Vars, target: &Target) -> String {
        let origin = match (&self.token_file, &target.token, vars.token_variable()) {
            (Some(path), ..) => format!("--token-file {}", path.display()),
            (None, Some(_), _) => "your run at that address".to_owned(),
            (None, None, Some(variable)) => variable.to_owned(),
            (None, None, None) => return String::new(),
        };
        format!("; this command's token came from {origin}")
    }
}
