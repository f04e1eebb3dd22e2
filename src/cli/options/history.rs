//! The option that keeps the history in a file.

use std::path::PathBuf;

use clap::Args;

use crate::cli::exit::{Failure, Outcome};
use crate::output::history_file::HistoryFile;

#[derive(Args)]
pub struct HistorySettings {
    /// Append each entry of the history to this file, as a line of JSON
    #[arg(long, value_name = "PATH")]
    history_file: Option<PathBuf>,
}

impl HistorySettings {
    pub fn open(&self) -> Outcome<Option<HistoryFile>> {
        let file = self.history_file.as_deref().map(HistoryFile::open);
        (file.transpose()).map_err(|fault| Failure::Usage(fault.message().to_owned()))
    }
}
