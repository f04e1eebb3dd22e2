//! The processes above this one. Variables are inherited, so only these show who really started it.

use std::fs;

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
    let text = |file: &str| {
        let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    };
    // It reads `PID (NAME) STATE PARENT ...`, where the name may hold anything.
    let stat = text("stat")?;
    let (_, rest) = stat.split_once('(')?;
    let (name, fields) = rest.rsplit_once(") ")?;
    let parent = fields.split(' ').nth(1)?.parse().ok()?;
    let line = text("cmdline")?;
    let ancestor = Ancestor {
        pid,
        name: name.to_owned(),
        words: line.split_terminator('\0').map(str::to_owned).collect(),
    };
    Some((ancestor, parent))
}
