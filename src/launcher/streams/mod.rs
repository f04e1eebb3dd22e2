//! A task's output: where each of its two streams goes, and the thread that takes it there.

mod lines;
pub mod logs;
mod source;
pub mod tail;
pub mod traceback;

use std::io::{self, PipeReader, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::Sender;

use self::lines::Lines;
use self::source::Source;
use self::tail::TailWriter;
use crate::output::console::Stream;

/// Where one stream goes.
#[derive(Clone)]
pub struct Route {
    pub stream: Stream,
    /// What goes before each line on the console, unless it is kept from there.
    pub prefix: Option<String>,
    pub files: Vec<PathBuf>,
    /// A file for the console's lines that hold any of these words.
    pub excerpts: Option<(PathBuf, Vec<String>)>,
    /// Whether the task may see a terminal, if the console is one.
    pub may_be_terminal: bool,
    /// Whether any unfinished line is shown, as a debugger's prompt must be. A progress bar always is.
    pub shows_prompts: bool,
}

impl Route {
    /// Those of a process whose lines get its name in front.
    pub fn both(label: &str, log: Option<PathBuf>) -> [Route; 2] {
        [Stream::Stdout, Stream::Stderr].map(|stream| Route {
            stream,
            prefix: Some(format!("[{label}] ")),
            files: Vec::from_iter(log.clone()),
            excerpts: None,
            may_be_terminal: true,
            shows_prompts: false,
        })
    }

    fn terminal(&self) -> Option<(OwnedFd, OwnedFd)> {
        let width = self.prefix.as_ref().filter(|_| self.may_be_terminal)?.len();
        let ends = match self.stream {
            Stream::Stdout => source::terminal(io::stdout().as_fd(), width),
            Stream::Stderr => source::terminal(io::stderr().as_fd(), width),
        };
        ends.ok()
    }

    /// Starts a thread that passes on what is written to the result, and then drops `open`.
    /// `job` closes when the job is over.
    pub fn open(
        self,
        job: Arc<PipeReader>,
        tail: TailWriter,
        open: Sender<()>,
    ) -> io::Result<OwnedFd> {
        let terminal = self.terminal();
        let is_terminal = terminal.is_some();
        let (reader, writer) = match terminal {
            Some(ends) => ends,
            None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        thread::Builder::new()
            .stack_size(128 << 10)
            .spawn(move || {
                let mut lines = Lines::new(self, is_terminal, tail);
                // A terminal ends with an error.
                let _ = copy(Source::new(reader, job), &mut lines);
                lines.end();
                drop(open);
            })?;
        Ok(writer)
    }
}

fn copy(mut source: Source, lines: &mut Lines) -> io::Result<()> {
    let mut buffer = vec![0; 8 << 10];
    loop {
        if source.is_ready(lines.time_to_hold())? {
            match source.read(&mut buffer)? {
                0 => return Ok(()),
                count => lines.take(&buffer[..count]),
            }
        }
        lines.show_if_due();
    }
}
