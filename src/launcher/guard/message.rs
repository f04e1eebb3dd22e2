//! What `run` and `lock` tell their helpers, one line each.

use std::io::{BufRead, Write};
use std::time::Duration;

use rustix::process::Signal;

/// An order to a helper.
#[derive(Clone, Debug, PartialEq)]
pub enum Message {
    /// Watch this process group.
    Add(u32),
    /// Forget it, since its id may be reused.
    Remove(u32),
    /// The programs may run until `end`, by [`since_boot`](crate::clock::since_boot).
    /// A reaper then pauses them, and kills them after `longest_pause`.
    RunUntil {
        end: Duration,
        longest_pause: Duration,
    },
    /// Pass this on.
    Signal(Signal),
    /// The host's id, and where to say that its tasks have ended if `run` dies.
    Enlisted { host: u64, address: String },
    /// `run` is ending by itself, so there is nothing to say.
    Leaving,
    /// End everything.
    End,
}

impl Message {
    /// A helper that has gone needs no orders, so a failure is ignored.
    pub fn send(&self, helper: &mut impl Write) {
        let micros = |time: Duration| u64::try_from(time.as_micros()).unwrap_or(u64::MAX);
        let line = match self {
            Message::Add(group) => format!("add {group}\n"),
            Message::Remove(group) => format!("remove {group}\n"),
            Message::RunUntil { end, longest_pause } => {
                format!("until {} {}\n", micros(*end), micros(*longest_pause))
            }
            Message::Signal(signal) => format!("signal {}\n", signal.as_raw()),
            Message::Enlisted { host, address } => format!("enlisted {host} {address}\n"),
            Message::Leaving => "leaving\n".to_owned(),
            Message::End => "end\n".to_owned(),
        };
        let _ = helper.write_all(line.as_bytes());
    }

    /// Waits for the next one. The end of the input, as when the sender was killed, is [`Message::End`].
    pub fn receive(input: &mut impl BufRead) -> Message {
        let mut line = String::new();
        let _ = input.read_line(&mut line);
        line.strip_suffix('\n')
            .and_then(Message::parse)
            .unwrap_or(Message::End)
    }

    fn parse(line: &str) -> Option<Message> {
        let time = |micros: &str| micros.parse().map(Duration::from_micros).ok();
        Some(match Vec::from_iter(line.splitn(3, ' '))[..] {
            ["add", group] => Message::Add(group.parse().ok()?),
            ["remove", group] => Message::Remove(group.parse().ok()?),
            ["until", end, pause] => Message::RunUntil {
                end: time(end)?,
                longest_pause: time(pause)?,
            },
            ["signal", number] => Message::Signal(Signal::from_named_raw(number.parse().ok()?)?),
            ["enlisted", host, address] => Message::Enlisted {
                host: host.parse().ok()?,
                address: address.to_owned(),
            },
            ["leaving"] => Message::Leaving,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_message_arrives_as_it_was_sent_and_a_torn_one_ends_everything() {
        let (end, longest_pause) = (Duration::from_micros(7), Duration::from_secs(3));
        let sent = [
            Message::Add(5),
            Message::Remove(5),
            Message::RunUntil { end, longest_pause },
            Message::Signal(Signal::HUP),
            Message::Enlisted {
                host: 9,
                address: "a:1, b:2".into(),
            },
            Message::Leaving,
            Message::End,
        ];
        let mut pipe = Vec::new();
        sent.iter().for_each(|message| message.send(&mut pipe));
        pipe.extend(b"add 12");
        let mut input = &pipe[..];
        assert_eq!(sent.each_ref().map(|_| Message::receive(&mut input)), sent);
        assert_eq!(Message::receive(&mut input), Message::End);
    }
}
