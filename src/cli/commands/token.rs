//! `coordinator token`.

use std::fs::{File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use clap::Args;

use crate::cli::exit::{Failure, Outcome};
use crate::environment::Vars;
use crate::protocol::token::generate_token;
use crate::settings::Access;
use crate::text::read_line_file;
use crate::viewer_key;

#[derive(Args)]
#[command(
    after_help = "Example:\n  coordinator token > token    # only you can then read the file"
)]
pub struct Token {
    /// Instead, print the status pages' password for the token in this file, or for your default token; it grants only reading
    #[arg(long, value_name = "PATH")]
    viewer_key: Option<Option<PathBuf>>,
}

impl Token {
    pub fn run(self) -> Outcome {
        let secret = match &self.viewer_key {
            Some(Some(path)) => viewer_key(&read_line_file(path, "token")?)?,
            Some(None) => {
                let access = Vars::of_this_process().access_or(Access::default())?;
                let none =
                    || Failure::Usage("with COORDINATOR_NO_AUTH there is no password".into());
                access.token()?.ok_or_else(none)?.viewer_key()
            }
            None => {
                keep_output_private()?;
                generate_token()
            }
        };
        Ok(writeln!(io::stdout(), "{secret}")?)
    }
}

/// The shell has made the file with the user's umask, which mostly lets everyone read.
fn keep_output_private() -> io::Result<()> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let found = output.metadata()?;
    // A file that has other content is a log, say, whose permissions are not ours to change.
    if found.is_file() && found.len() == 0 {
        output.set_permissions(Permissions::from_mode(0o600))?;
    }
    Ok(())
}
