//! `coordinator completions`.

use std::io::{self, Write};

use clap::{Args, Command};
use clap_complete::Shell;

use crate::cli::exit::Outcome;

#[derive(Args)]
#[command(after_help = "Example, for ~/.bashrc:\n  source <(coordinator completions bash)")]
pub struct Completions {
    /// bash, zsh, fish, elvish or powershell
    #[arg(value_parser = shell)]
    shell: Shell,
}

fn shell(text: &str) -> Result<Shell, &'static str> {
    let name = text.trim().to_lowercase();
    name.parse()
        .map_err(|_| "it is not bash, zsh, fish, elvish or powershell")
}

impl Completions {
    pub fn run(self, whole: &Command) -> Outcome {
        // The generator would offer the hidden commands too.
        let shown = whole.get_subcommands().filter(|it| !it.is_hide_set());
        let mut command = Command::new("coordinator")
            .version(env!("CARGO_PKG_VERSION"))
            .subcommands(shown.cloned());
        // It panics if a write fails, so it writes to memory.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut command, "coordinator", &mut script);
        Ok(io::stdout().write_all(&script)?)
    }
}
