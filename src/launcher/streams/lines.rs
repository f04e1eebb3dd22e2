//! One stream's bytes as lines, which never mix with another's on the console.
//!
//! A line that stays unfinished, such as a progress bar or a prompt, is shown as it goes. If another stream
//! then writes, the console starts a new line, and this one is shown again when it goes on.

use std::borrow::Cow;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::Route;
use super::logs::LogFile;
use super::tail::TailWriter;
use crate::output::console::{self, OpenLine};

/// A longer line is passed on in pieces of this size.
const LINE_BYTES: usize = 1 << 20;
/// How long the start of a line waits for its end.
const HOLD: Duration = Duration::from_millis(100);
/// The most that is shown again of a line that was interrupted.
const REPEATED_BYTES: usize = 1 << 10;
const CURSOR_UP: &[u8] = b"\x1b[A";

static STREAMS: AtomicU64 = AtomicU64::new(0);

pub struct Lines {
    id: u64,
    route: Route,
    is_terminal: bool,
    tail: TailWriter,
    files: Vec<LogFile>,
    excerpts: Option<(LogFile, Vec<String>)>,
    /// The present line, or what a carriage return has left of it, and how much of that has been passed on.
    line: Vec<u8>,
    shown: usize,
    due: Option<Instant>,
    /// The task moves the cursor, as for one bar below another, so the console gets its bytes as they are.
    is_drawing: bool,
}

impl Lines {
    /// Call it on the thread that writes, since a disk may hang.
    pub fn new(mut route: Route, is_terminal: bool, tail: TailWriter) -> Lines {
        Lines {
            id: STREAMS.fetch_add(1, Relaxed),
            files: route.files.drain(..).map(LogFile::open).collect(),
            excerpts: route
                .excerpts
                .take()
                .map(|(path, words)| (LogFile::open(path), words)),
            route,
            is_terminal,
            tail,
            line: Vec::new(),
            shown: 0,
            due: None,
            is_drawing: false,
        }
    }

    pub fn take(&mut self, mut bytes: &[u8]) {
        let may_draw = self.is_terminal && self.route.prefix.as_deref() == Some("");
        if self.is_drawing {
            console::write_output(self.route.stream, |_| bytes.to_vec());
        } else if may_draw && bytes.windows(CURSOR_UP.len()).any(|it| it == CURSOR_UP) {
            self.is_drawing = true;
            console::write_output(self.route.stream, |_| {
                [&self.line[self.shown..], bytes].concat()
            });
        }
        while !bytes.is_empty() {
            let fitting = &bytes[..bytes.len().min(LINE_BYTES - self.line.len())];
            let end = fitting.iter().position(|byte| *byte == b'\n');
            let (piece, rest) = bytes.split_at(end.map_or(fitting.len(), |end| end + 1));
            self.line.extend(piece);
            if end.is_some() || self.line.len() == LINE_BYTES {
                self.end();
            } else if self.shown > 0 {
                self.due = Some(Instant::now());
            } else if self.route.shows_prompts || piece.contains(&b'\r') {
                self.due.get_or_insert(Instant::now() + HOLD);
            }
            bytes = rest;
        }
    }

    pub fn time_to_hold(&self) -> Option<Duration> {
        Some(self.due?.saturating_duration_since(Instant::now()))
    }

    pub fn show_if_due(&mut self) {
        if self.due.take_if(|due| *due <= Instant::now()).is_none() {
            return;
        }
        self.pass_on();
        // A bar may redraw for hours. Its last carriage return stays, and marks it as one.
        let overwritten = self.line.len() - visible(&self.line).len();
        self.line.drain(..overwritten.saturating_sub(1));
        self.shown = self.line.len();
    }

    /// Ends the present line, if there is one.
    pub fn end(&mut self) {
        if self.line.is_empty() {
            return;
        }
        if !self.line.ends_with(b"\n") {
            self.line.push(b'\n');
        }
        self.pass_on();
        let text = without_colours(visible(&self.line));
        self.tail.keep(&text);
        if let Some((file, words)) = &mut self.excerpts
            && words
                .iter()
                .any(|word| String::from_utf8_lossy(&text).contains(word))
        {
            file.write(
                &[
                    self.route.prefix.as_deref().unwrap_or_default().as_bytes(),
                    &text,
                ]
                .concat(),
            );
        }
        self.line.clear();
        (self.shown, self.due) = (0, None);
    }

    fn pass_on(&mut self) {
        let new = &self.line[self.shown..];
        for file in &mut self.files {
            match self.is_terminal {
                true => file.write(&without_colours(new)),
                false => file.write(new),
            }
        }
        if let Some(prefix) = self.route.prefix.as_ref().filter(|_| !self.is_drawing) {
            console::write_output(self.route.stream, |open| {
                self.render(prefix.as_bytes(), open)
            });
        }
    }

    /// What to write, given the line that is open on the console. It leaves that as it will then be.
    fn render(&self, prefix: &[u8], open: &mut Option<OpenLine>) -> Vec<u8> {
        let (old, new) = self.line.split_at(self.shown);
        let is_finished = new.ends_with(b"\n");
        let is_bar = !is_finished && self.line.contains(&b'\r');
        let is_own = open.is_some_and(|open| open.writer == self.id);
        if !is_own && !old.is_empty() && new.trim_ascii().is_empty() && is_finished {
            return Vec::new();
        }
        let mut bytes = match *open {
            // Bars take turns on one line, or each redraw would take a new one.
            Some(other) if !is_own && other.is_bar && is_bar && self.is_terminal => {
                b"\r\x1b[K".to_vec()
            }
            Some(other) if !is_own && other.is_bar && is_bar => b"\r".to_vec(),
            Some(_) if !is_own => b"\n".to_vec(),
            _ => Vec::new(),
        };
        let writer = self.id;
        *open = (!is_finished).then_some(OpenLine { writer, is_bar });

        let repeated = match visible(old) {
            old if is_own
                || old.len() > REPEATED_BYTES
                || old.ends_with(b"\r")
                || new.starts_with(b"\r") =>
            {
                &[]
            }
            old => old,
        };
        let mut is_at_start = !is_own || old.ends_with(b"\r");
        for part in [repeated, new]
            .concat()
            .split_inclusive(|byte| *byte == b'\r')
        {
            if is_at_start && (!matches!(part, b"\r" | b"\n") || self.line == b"\n") {
                bytes.extend(prefix);
            }
            bytes.extend(part);
            is_at_start = true;
        }
        bytes
    }
}

/// What follows the last carriage return that any text follows.
fn visible(line: &[u8]) -> &[u8] {
    let start = line
        .trim_ascii_end()
        .iter()
        .rposition(|byte| *byte == b'\r');
    &line[start.map_or(0, |start| start + 1)..]
}

/// Without a terminal's control sequences.
fn without_colours(text: &[u8]) -> Cow<'_, [u8]> {
    if !text.contains(&0x1b) {
        return text.into();
    }
    let mut parts = text.split(|byte| *byte == 0x1b);
    let mut plain = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let sequence = part
            .strip_prefix(b"[")
            .and_then(|rest| rest.iter().position(|it| (0x40..0x7f).contains(it)));
        plain.extend(&part[sequence.map_or(0, |last| last + 2)..]);
    }
    plain.into()
}
