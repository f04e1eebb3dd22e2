//! `coordinator token`.

use std::io::{self, Write};
use std::path::PathBuf;

use clap::Args;

use crate::cli::exit::Outcome;
use crate::protocol::token::generate_token;
use crate::text::read_line_file;
use crate::viewer_key;

#[derive(Args)]
#[command(after_help = "Example:\n  (umask 077; coordinator token > token)")]
pub struct Token {
    /// Instead, print the status pages' password for the token in this file; it grants only reading
    #[arg(long, value_name = "PATH")]
    viewer_key: Option<PathBuf>,
}

impl Token {
    pub fn run(self) -> Outcome {
        let secret = match &self.viewer_key {
            Some(path) => viewer_key(&read_line_file(path, "token")?)?,
            None => generate_token(),
        };
        Ok(writeln!(io::stdout(), "{secret}")?)
    }
}
