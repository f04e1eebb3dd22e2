//! `coordinator barrier`.

use std::time::Duration;

use clap::Args;

use crate::cli::discovery::client::Client;
use crate::cli::exit::Outcome;
use crate::cli::options::settings::{count, duration};
use crate::cli::waiting::with_progress;

#[derive(Args)]
pub struct Barrier {
    /// A path such as stage/loaded; it can be used again once it has passed
    name: String,
    /// How many callers must wait, this one included
    #[arg(long, value_name = "N", value_parser = count)]
    count: usize,
    /// Give up after this long, and say who did come
    #[arg(long, value_name = "D", value_parser = duration, default_value = "never")]
    timeout: Duration,
    /// What errors call this caller [default: its host and pid]
    #[arg(long = "as", value_name = "WHO")]
    who: Option<String>,
    #[command(flatten)]
    client: Client,
}

impl Barrier {
    pub fn run(self) -> Outcome {
        let store = self.client.connect_to_share()?;
        let what = format!("for {} at the barrier {:?}", self.count, self.name);
        Ok(with_progress(&what, self.timeout, || match &self.who {
            Some(who) => store.barrier_as(&self.name, self.count, who, self.timeout),
            None => store.barrier(&self.name, self.count, self.timeout),
        })?)
    }
}
