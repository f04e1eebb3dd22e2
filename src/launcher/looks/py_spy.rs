//! A Python process's stack, which py-spy reads from its memory without stopping it.

use std::env;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::process::Signal;
use serde::Deserialize;

use crate::sys::descendants;

const PATIENCE: Duration = Duration::from_secs(2);
const OUTPUT_BYTES: u64 = 4 << 20;

#[derive(Deserialize)]
struct Thread {
    thread_name: Option<String>,
    frames: Vec<Frame>,
}

#[derive(Deserialize)]
pub struct Frame {
    name: String,
    filename: String,
    short_filename: Option<String>,
    line: i64,
}

impl Frame {
    /// Such as `load_batch (data.py:88)`.
    pub fn words(&self) -> String {
        let file = self.short_filename.as_ref().unwrap_or(&self.filename);
        format!("{} ({file}:{})", self.name, self.line)
    }

    /// Whether it is in neither Python's own library nor an installed package.
    pub fn is_users(&self) -> bool {
        !["/lib/python3", "-packages/", "<frozen "]
            .iter()
            .any(|it| self.filename.contains(it))
    }

    pub fn is_debuggers(&self) -> bool {
        self.filename.ends_with("/bdb.py") || self.name == "do_wait_suspend"
    }
}

/// The Python package installs it beside the command, in a directory that need not be on the path.
fn program(own_program: &Path) -> io::Result<PathBuf> {
    let beside = Some(own_program.with_file_name("py-spy")).filter(|it| it.is_absolute());
    let found = beside
        .into_iter()
        .chain(["py-spy".into()])
        .find_map(|it| which::which(it).ok());
    found.ok_or(io::ErrorKind::NotFound.into())
}

fn run(own_program: &Path, pid: u32) -> io::Result<String> {
    let (reader, writer) = UnixStream::pair()?;
    reader.set_read_timeout(Some(PATIENCE))?;
    // The supervisor reaps every child. After a failed `exec`, `spawn` would miss its own and panic.
    let child = Command::new(program(own_program)?)
        .args(["dump", "--nonblocking", "--json", "--pid", &pid.to_string()])
        .env_clear()
        .envs(env::var_os("PATH").map(|path| ("PATH", path)))
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(OwnedFd::from(writer.try_clone()?))
        .stderr(OwnedFd::from(writer))
        .spawn()?
        .id();
    let mut output = String::new();
    let read = reader.take(OUTPUT_BYTES).read_to_string(&mut output);
    read.inspect_err(|_| descendants::signal(child, Signal::KILL))?;
    Ok(output)
}

/// The main thread's frames, the innermost first, or else why there are none. A process that is no Python has none.
pub fn frames(own_program: &Path, pid: u32) -> Result<Vec<Frame>, String> {
    let output = run(own_program, pid).map_err(|cause| match cause.kind() {
        io::ErrorKind::NotFound => {
            "no stack, as py-spy is not installed: `pip install py-spy`".to_owned()
        }
        _ => format!("no stack, as py-spy did not answer: {cause}"),
    })?;
    if let Ok(mut threads) = serde_json::from_str::<Vec<Thread>>(&output) {
        // The main thread has no name before `threading` is imported, and is listed last.
        threads.sort_by_key(|it| it.thread_name.as_deref() == Some("MainThread"));
        return Ok(threads.pop().map(|it| it.frames).unwrap_or_default());
    }
    if output.to_lowercase().contains("permi") {
        let cure = "set kernel.yama.ptrace_scope to 0, or give the container SYS_PTRACE";
        return Err(format!("no stack, as its memory may not be read: {cure}"));
    }
    match output.contains("Failed to find python version") {
        true => Ok(Vec::new()),
        false => Err(format!(
            "no stack, as py-spy says {}",
            output.lines().next().unwrap_or_default()
        )),
    }
}
