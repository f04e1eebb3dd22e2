//! The last few lines of a task's output. Stack frames count as one, so that they do not push out the error.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::traceback::without_rank;

const KEPT_LINES: usize = 10;
const KEPT_BYTES: usize = 500;

struct Line {
    text: String,
    /// How many lines of stack frames it stands for. `text` is the first.
    frames: usize,
}

/// Of both of a process's streams.
#[derive(Clone, Default)]
pub struct Tail {
    lines: Arc<Mutex<VecDeque<Line>>>,
}

impl Tail {
    pub fn lines(&self) -> Vec<String> {
        let show = |line: &Line| match line.frames {
            0 | 1 => line.text.clone(),
            frames => format!("  [{frames} lines of stack frames]"),
        };
        self.lines.lock().iter().map(show).collect()
    }

    /// Each stream has a writer of its own, since a trace goes on in only one.
    pub fn writer(&self) -> TailWriter {
        TailWriter {
            tail: self.clone(),
            trace: None,
        }
    }
}

/// How the frames of a trace are known, once its heading has been seen.
#[derive(Clone, Copy)]
enum Trace {
    /// Python's and Rust's.
    Indented,
    /// Go's.
    UntilBlank,
}

pub struct TailWriter {
    tail: Tail,
    trace: Option<Trace>,
}

impl TailWriter {
    pub fn keep(&mut self, line: &[u8]) {
        let text = String::from_utf8_lossy(&line[..line.len().min(KEPT_BYTES)]);
        let text = text.trim_end();
        let is_frame = self.is_frame(without_rank(text));
        let mut lines = self.tail.lines.lock();
        if let Some(last) = lines.back_mut().filter(|last| is_frame && last.frames > 0) {
            last.frames += 1;
            return;
        }
        if lines.len() == KEPT_LINES {
            lines.pop_front();
        }
        lines.push_back(Line {
            text: text.to_owned(),
            frames: usize::from(is_frame),
        });
    }

    fn is_frame(&mut self, line: &str) -> bool {
        let goes_on = match self.trace {
            Some(Trace::Indented) => line.starts_with([' ', '\t']),
            Some(Trace::UntilBlank) => !line.is_empty(),
            None => false,
        };
        if !goes_on {
            self.trace = trace_after(line);
        }
        goes_on || is_frame_by_itself(line)
    }
}

fn trace_after(heading: &str) -> Option<Trace> {
    if heading.starts_with("goroutine ") && heading.ends_with("]:") {
        return Some(Trace::UntilBlank);
    }
    let ends = [
        "tack backtrace:",
        "(most recent call last):",
        "(most recent call first):",
    ];
    let is_heading = ends.iter().any(|end| heading.ends_with(end));
    is_heading.then_some(Trace::Indented)
}

/// As PyTorch's C++, Java and Node, glog, and gdb and the sanitizers write them.
fn is_frame_by_itself(line: &str) -> bool {
    let mut words = line.split_whitespace();
    let (first, second) = (
        words.next().unwrap_or_default(),
        words.next().unwrap_or_default(),
    );
    match first {
        "frame" => second.starts_with('#'),
        "at" => line.starts_with([' ', '\t']),
        _ => (first == "@" || first.starts_with('#')) && second.starts_with("0x"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_outlasts_its_stack_frames() {
        for (heading, frame) in [
            (
                "stack backtrace:",
                "   7: main::train\n             at ./src/main.rs:4:5",
            ),
            (
                "Current thread 0x7f (most recent call first):",
                "  File \"a.py\", line 3 in f",
            ),
            (
                "[rank1]: Traceback (most recent call last):",
                "[rank1]:   File \"a.py\", line 3",
            ),
            (
                "goroutine 1 [running]:",
                "main.train()\n\t/src/main.go:8 +0x1d",
            ),
            ("", "frame #3: c10::Error::Error() + 0x9c"),
            ("", "\tat Train.main(Train.java:8)"),
            ("", "    @     0x7f3c2a1b4c2d  google::LogMessage::Fail()"),
            ("", "    #4 0x55d0 in main train.c:8"),
        ] {
            let tail = Tail::default();
            let mut writer = tail.writer();
            let frames = format!("{frame}\n").repeat(30);
            for line in format!("the error\n{heading}\n{frames}\n  7: loss 0.3").lines() {
                writer.keep(line.as_bytes());
            }
            let collapsed = format!("  [{} lines of stack frames]", frames.lines().count());
            let expected = ["the error", heading, &collapsed, "", "  7: loss 0.3"];
            assert_eq!(tail.lines(), expected);
        }
    }
}
