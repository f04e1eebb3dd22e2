//! A task's output: where each of its two streams goes, and the thread that takes it there.

mod lines;
pub mod logs;
mod source;
pub mod tail;

use std::io::{self, PipeReader, Read};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread;

use crossbeam_channel::Sender;

use self::lines::Lines;
use self::source::{Screen, Source};
use self::tail::TailWriter;
use crate::output::console::{self, Stream};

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

/// This process's end of a task's stream.
pub struct Reader {
    end: OwnedFd,
    is_terminal: bool,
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

    /// Whether one pipe will do for both, which keeps their lines in order.
    /// Only unbuffered streams may share one, since a buffer can end in the middle of a line.
    pub fn can_carry(&self, other: &Route) -> bool {
        let is_plain = |it: &Route| it.shows_prompts && it.may_be_terminal && it.excerpts.is_none();
        console::streams_are_one()
            && is_plain(self)
            && is_plain(other)
            && (&self.prefix, &self.files) == (&other.prefix, &other.files)
    }

    /// The console, if the task may see a terminal like it.
    fn screen(&self) -> Option<Screen> {
        let prefix_width = self.prefix.as_ref().filter(|_| self.may_be_terminal)?.len();
        let real = match self.stream {
            Stream::Stdout => rustix::stdio::stdout(),
            Stream::Stderr => rustix::stdio::stderr(),
        };
        Some(Screen { real, prefix_width })
    }

    /// Gives the ends to read and to write.
    pub fn pipe(&self) -> io::Result<(Reader, OwnedFd)> {
        let terminal = self.screen().and_then(|it| it.imitate().ok());
        let is_terminal = terminal.is_some();
        let (end, writer) = match terminal {
            Some(ends) => ends,
            None => io::pipe().map(|(reader, writer)| (reader.into(), writer.into()))?,
        };
        Ok((Reader { end, is_terminal }, writer))
    }

    /// Starts a thread that passes on what the reader gives, and then drops `open`. `job` closes when the job is over.
    pub fn follow(
        self,
        reader: Reader,
        job: Arc<PipeReader>,
        tail: TailWriter,
        open: Sender<()>,
    ) -> io::Result<()> {
        let screen = self.screen().filter(|_| reader.is_terminal);
        thread::Builder::new()
            .stack_size(128 << 10)
            .spawn(move || {
                let mut lines = Lines::new(self, screen.is_some(), tail);
                // A terminal ends with an error.
                let _ = copy(Source::new(reader.end, screen, job), &mut lines);
                lines.end();
                drop(open);
            })?;
        Ok(())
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
