//! The hidden commands, with which `run` and `lock` start their helpers.

use std::ffi::OsString;
use std::path::PathBuf;

use clap::Args;

use crate::cli::exit::{Failure, Outcome};
use crate::launcher::guard::{Separation, become_program, reaper};

#[derive(Args)]
pub struct Child {
    #[arg(long)]
    session: bool,
    #[arg(long)]
    cpu: Vec<usize>,
    parent: u32,
    #[arg(last = true, required = true)]
    program: Vec<OsString>,
}

impl Child {
    pub fn run(self) -> Outcome {
        let separation = Separation {
            has_session: self.session,
            cpus: self.cpu,
        };
        become_program(self.parent, &self.program, &separation)
            .map_err(|fault| Failure::Failed(fault.message().to_owned()))
    }
}

#[derive(Args)]
pub struct Reaper {
    leftovers: Vec<PathBuf>,
}

impl Reaper {
    pub fn run(self) -> Outcome {
        Ok(reaper::serve(self.leftovers)?)
    }
}
