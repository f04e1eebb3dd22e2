//! The processes above this one. Variables are inherited, so only these show who really started it.

use super::processes;

const MOST: usize = 32;
const SHELLS: [&str; 8] = ["sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"];

pub struct Ancestor {
    pub pid: u32,
    /// The kernel's short name for it.
    pub name: String,
    /// Its command line, with the program first.
    pub words: Vec<String>,
}

impl Ancestor {
    /// Whether it is a shell that was given neither a script nor a command.
    pub fn is_interactive_shell(&self) -> bool {
        let mut arguments = self.words.iter().skip(1);
        SHELLS.contains(&self.name.as_str()) && arguments.all(|word| word.starts_with('-'))
    }
}

/// The parent first, and as far up as this process may look.
pub fn of_this_process() -> Vec<Ancestor> {
    let mut ancestors = Vec::new();
    let mut pid = std::os::unix::process::parent_id();
    while ancestors.len() < MOST
        && let Some((ancestor, parent)) = read(pid)
    {
        ancestors.push(ancestor);
        pid = parent;
    }
    ancestors
}

/// A process, and its parent's pid.
fn read(pid: u32) -> Option<(Ancestor, u32)> {
    let processes::Stat { name, parent, .. } = processes::stat(pid)?;
    let line = processes::read(pid, "cmdline")?;
    let ancestor = Ancestor {
        pid,
        name,
        words: line.split_terminator('\0').map(str::to_owned).collect(),
    };
    Some((ancestor, parent))
}
