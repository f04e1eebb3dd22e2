//! The standard streams: log lines, tasks' lines, and a progress line that they never tear.
//!
//! A write blocks for as long as nobody reads. So `serve` and `run`, which must go on handling
//! signals, leave their own writes to a thread.

use std::fs::File;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{LazyLock, OnceLock};
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{OFlags, fcntl_getfl};
use rustix::io::Errno;

use crate::Coordinator;
use crate::text::Printable;

/// A wait shorter than this is not worth a line.
pub const LONG_WAIT: Duration = Duration::from_secs(2);
/// How long a command that should end waits for its reader.
pub const PATIENCE: Duration = Duration::from_secs(1);
/// The least time between two progress lines in a pipe or a file.
const PLAIN_INTERVAL: Duration = Duration::from_secs(5);
/// How many messages may wait for the reader. Further ones are dropped and counted.
const CAPACITY: usize = 4096;
const ERASE_LINE: &str = "\r\x1b[K";

static STDERR: Mutex<Screen> = Mutex::new(Screen::BLANK);
static STDOUT: Mutex<Screen> = Mutex::new(Screen::BLANK);
static STREAMS_ARE_ONE: LazyLock<bool> =
    LazyLock::new(|| identity(io::stdout().as_fd()) == identity(io::stderr().as_fd()));

static QUEUE: OnceLock<Sender<Message>> = OnceLock::new();
type Line = Vec<u8>;
static COPY: OnceLock<(Sender<Line>, Receiver<Line>)> = OnceLock::new();
static UNWRITTEN: AtomicUsize = AtomicUsize::new(0);
static DROPPED: AtomicUsize = AtomicUsize::new(0);

/// A socket that was given the number of a closed standard stream would get that stream's output.
/// Rust's own `main` sees to this, but a program that carries the command may not.
pub fn fill_closed_descriptors() {
    while let Ok(null) = File::options().read(true).write(true).open("/dev/null")
        && null.as_raw_fd() <= 2
    {
        std::mem::forget(null);
    }
}

/// A closed stream has become `/dev/null`, open for reading too. A shell's `>/dev/null` only writes.
pub fn was_stdout_closed() -> bool {
    let stdout = io::stdout();
    let is_null = |null: File| identity(null.as_fd()) == identity(stdout.as_fd());
    fcntl_getfl(&stdout).is_ok_and(|flags| flags.contains(OFlags::RDWR))
        && File::open("/dev/null").is_ok_and(is_null)
}

/// Whether both streams go to the same file, pipe or terminal.
pub fn streams_are_one() -> bool {
    *STREAMS_ARE_ONE
}

fn identity(stream: BorrowedFd<'_>) -> Option<(u64, u64)> {
    let file = File::from(stream.try_clone_to_owned().ok()?);
    let metadata = file.metadata().ok()?;
    Some((metadata.dev(), metadata.ino()))
}

/// Waits for a slow reader, even on a stream that was inherited in non-blocking mode.
fn write_all(stream: impl AsFd, mut bytes: &[u8]) {
    while !bytes.is_empty() {
        match rustix::io::write(&stream, bytes) {
            Ok(count @ 1..) => bytes = &bytes[count..],
            Err(Errno::INTR) => {}
            Err(Errno::AGAIN) => {
                let _ = poll(&mut [PollFd::new(&stream, PollFlags::OUT)], None);
            }
            // The job must still run when its reader has gone.
            _ => return,
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Stdout,
    Stderr,
}

/// A task's line that has been begun, and not ended.
#[derive(Clone, Copy)]
pub struct OpenLine {
    pub writer: u64,
    /// It redraws itself with carriage returns.
    pub is_bar: bool,
}

struct Screen {
    shows_progress: bool,
    open: Option<OpenLine>,
}

impl Screen {
    const BLANK: Screen = Screen {
        shows_progress: false,
        open: None,
    };

    fn erase_progress(&mut self) {
        if std::mem::take(&mut self.shows_progress) {
            write_all(io::stderr(), ERASE_LINE.as_bytes());
        }
    }
}

/// Writes what `render` makes of the stream's open line, and waits for the reader.
/// Standard output holds up standard error only if it is the same.
pub fn write_output(stream: Stream, render: impl FnOnce(&mut Option<OpenLine>) -> Vec<u8>) {
    if stream == Stream::Stderr || *STREAMS_ARE_ONE {
        let mut screen = STDERR.lock();
        screen.erase_progress();
        return write_all(io::stderr(), &render(&mut screen.open));
    }
    // The lines may yet reach the same terminal, as through `tee`.
    if let Some(mut screen) = STDERR.try_lock() {
        screen.erase_progress();
    }
    let mut screen = STDOUT.lock();
    write_all(io::stdout(), &render(&mut screen.open));
}

enum Message {
    /// Takes the place of the progress line, and may be empty.
    Lines(Vec<u8>),
    Progress(String),
}

impl Message {
    fn own_line(line: &str) -> Message {
        Message::Lines(format!("coordinator: {}\n", Printable(line)).into_bytes())
    }

    fn write(self) {
        match self {
            Message::Lines(lines) => write_output(Stream::Stderr, |open| {
                match open.take_if(|_| !lines.is_empty()) {
                    Some(_) => [b"\n", &*lines].concat(),
                    None => lines,
                }
            }),
            Message::Progress(line) => {
                let mut screen = STDERR.lock();
                // It would overwrite a task's prompt or bar.
                if screen.open.is_none() {
                    write_all(io::stderr(), format!("\r{line}\x1b[K").as_bytes());
                    screen.shows_progress = true;
                }
            }
        }
    }

    fn post(self) {
        let Some(queue) = QUEUE.get() else {
            return self.write();
        };
        UNWRITTEN.fetch_add(1, SeqCst);
        if queue.try_send(self).is_err() {
            DROPPED.fetch_add(1, SeqCst);
            UNWRITTEN.fetch_sub(1, SeqCst);
        }
    }
}

/// From now on, no log line, progress line or `say` waits for the reader.
pub fn write_in_background() {
    let (sender, messages) = crossbeam_channel::bounded::<Message>(CAPACITY);
    let writer = thread::Builder::new().spawn(move || {
        for message in &messages {
            message.write();
            if messages.is_empty()
                && let dropped @ 1.. = DROPPED.swap(0, SeqCst)
            {
                let notice = format!("{dropped} log lines were dropped, as the reader was slow");
                Message::own_line(&notice).write();
            }
            UNWRITTEN.fetch_sub(1, SeqCst);
        }
    });
    // With no thread to be had, the coordinator cannot start either, and its error names the limit.
    if writer.is_ok() {
        let _ = QUEUE.set(sender);
    }
}

pub fn is_flushed() -> bool {
    UNWRITTEN.load(SeqCst) == 0
}

/// Gives the reader a moment to take what is left.
pub fn flush() {
    let began = Instant::now();
    while !is_flushed() && began.elapsed() < PATIENCE {
        thread::sleep(Duration::from_millis(1));
    }
}

struct LogSink;

impl Write for LogSink {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        copy(|| line.to_vec());
        Message::Lines(line.to_vec()).post();
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn install_logger(default_level: &str) {
    let variables = env_logger::Env::default().default_filter_or(default_level);
    // A program that carries the command may have a logger already, and keeps it.
    let _ = env_logger::Builder::from_env(variables)
        .format(|line, record| {
            let time = humantime::format_rfc3339_millis(SystemTime::now());
            let message = record.args().to_string().replace('\n', "\n    ");
            writeln!(line, "[{time} {:<5}] {message}", record.level())
        })
        .target(env_logger::Target::Pipe(Box::new(LogSink)))
        .try_init();
}

/// A line that is shown at any log level.
pub fn say(line: &str) {
    copy(|| {
        format!(
            "[{}] {}\n",
            humantime::format_rfc3339_millis(SystemTime::now()),
            Printable(line)
        )
        .into_bytes()
    });
    Message::own_line(line).post();
}

/// From now on, this process's own lines are also queued, each with its time. Every call gives the same queue.
pub fn keep_copy() -> Receiver<Vec<u8>> {
    COPY.get_or_init(|| crossbeam_channel::bounded(CAPACITY))
        .1
        .clone()
}

fn copy(line: impl FnOnce() -> Vec<u8>) {
    if let Some((queue, _)) = COPY.get() {
        let _ = queue.try_send(line());
    }
}

/// One line that rewrites itself on a terminal. Elsewhere, a plain line when it changes.
#[derive(Default)]
pub struct Progress {
    /// The last plain line, and when it was printed.
    printed: Option<(String, Instant)>,
    is_on_terminal: bool,
}

impl Progress {
    /// Shows the coordinator's oldest wait, if it has lasted long enough.
    pub fn show_oldest_wait(&mut self, coordinator: &Coordinator) {
        match coordinator.waits(LONG_WAIT).first() {
            Some(wait) => self.show(wait.to_string()),
            None => self.erase(),
        }
    }

    pub fn show(&mut self, line: String) {
        // By the time that a slow reader came to it, it would be out of date.
        if !is_flushed() {
            return;
        }
        if io::stderr().is_terminal() {
            Message::Progress(fit_to_terminal(&line).to_owned()).post();
            self.is_on_terminal = true;
            return;
        }
        if let Some((last, at)) = &self.printed
            && (*last == line || at.elapsed() < PLAIN_INTERVAL)
        {
            return;
        }
        say(&line);
        self.printed = Some((line, Instant::now()));
    }

    fn erase(&mut self) {
        if std::mem::take(&mut self.is_on_terminal) {
            Message::Lines(Vec::new()).post();
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.erase();
    }
}

/// Cuts a line short, since one that wrapped could not be erased.
fn fit_to_terminal(line: &str) -> &str {
    let columns = match rustix::termios::tcgetwinsize(io::stderr()) {
        Ok(size) if size.ws_col > 0 => usize::from(size.ws_col),
        _ => 80,
    };
    let mut width = 0;
    for (place, c) in line.char_indices() {
        // No character is wider than two columns.
        width += if c.is_ascii() { 1 } else { 2 };
        if width >= columns {
            return &line[..place];
        }
    }
    line
}
