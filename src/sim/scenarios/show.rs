//! The rules' output, as a script writes it.

use crate::cluster::task::TaskStatus;
use crate::error::{Error, Reason};
use crate::protocol::{HeartbeatResponse, LateJoin, Reply, decode, split_payload};
use crate::state::{Answer, Event};

/// The error's own line, and in brackets what it carries as data.
pub fn error(error: &Error) -> String {
    let mut data = Vec::new();
    if error.reason() != Reason::Plain {
        data.push(format!("{:?}", error.reason()).to_lowercase());
    }
    if let Some(origin) = error.origin() {
        data.push(format!("origin {origin}"));
    }
    if error.is_reported() {
        data.push("reported".to_owned());
    }
    if !error.missing().is_empty() {
        data.push(format!("missing {:?}", error.missing()));
    }
    if data.is_empty() {
        error.to_string()
    } else {
        format!("{error} ({})", data.join(", "))
    }
}

fn task(status: &TaskStatus) -> String {
    let mut text = format!("{} {:?}", status.task, status.state);
    if let Some(pid) = status.pid {
        text += &format!(" pid {pid}");
    }
    text
}

fn value(bytes: &[u8]) -> String {
    format!("\"{}\"", bytes.escape_ascii())
}

fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(", "))
}

pub fn answer(answer: &Answer) -> String {
    let payload = Vec::from_iter(answer.payload()).concat();
    match answer.reply() {
        Reply::Waiting => unreachable!("only the server says that a call still waits"),
        Reply::Failed(failure) => error(failure),
        Reply::Done if payload.is_empty() => "done".to_owned(),
        Reply::Done => value(&payload),
        Reply::Number(number) => number.to_string(),
        Reply::Parts { lengths } => {
            let parts = split_payload(&payload, lengths.iter().copied()).unwrap();
            list(parts.into_iter().map(value))
        }
        Reply::Changes(changes) => {
            let lengths = changes.iter().map(|change| change.length.unwrap_or(0));
            let values = split_payload(&payload, lengths).unwrap();
            list(changes.iter().zip(values).map(|(change, bytes)| {
                match (change.length, decode(bytes)) {
                    (None, _) => format!("{} deleted", change.key),
                    (_, Ok(status)) => task(&status),
                    _ => format!("{} = {}", change.key, value(bytes)),
                }
            }))
        }
        Reply::Tasks(tasks) => list(tasks.iter().map(task)),
        Reply::Joined(joined) => {
            let mut text = format!("generation {}", joined.generation);
            if joined.neighbours.len() > 1 {
                text += &format!(
                    ", in the host group {:?}",
                    Vec::from_iter(joined.neighbours.iter())
                );
            }
            if joined.agreement.notices > 0 {
                text += &format!(", {:?}", joined.agreement);
            }
            if let Ok(late) = decode::<LateJoin>(&payload) {
                text += &format!(", {late:?}");
            }
            text
        }
        Reply::Holder(None) => "free".to_owned(),
        Reply::Holder(Some(holder)) => holder.to_string(),
        Reply::LiveSet(set) => format!(
            "live set {} of {:?}",
            set.id,
            Vec::from_iter(set.members.iter())
        ),
    }
}

/// Only what differs from a response that has nothing to say.
pub fn notice(notice: &HeartbeatResponse) -> String {
    let mut news = Vec::new();
    if notice.probe > 0 {
        news.push(format!("probe {}", notice.probe));
    }
    if notice.agreement.notices > 0 {
        news.push(format!("{:?}", notice.agreement));
    }
    if let Some(failure) = &notice.failure {
        news.push(format!("failure {}", error(failure)));
    }
    if let Some(closed) = &notice.closed {
        news.push(format!("closed {}", error(closed)));
    }
    if news.is_empty() {
        "nothing".to_owned()
    } else {
        news.join("; ")
    }
}

pub fn event(event: &Event) -> String {
    match event {
        Event::Formed { generation } => format!("generation {generation} has formed"),
        Event::Ended(Ok(())) => "the generation has finished".to_owned(),
        Event::Ended(Err(cause)) => format!("the cluster has failed with {}", cause.code()),
        Event::Lost(cause) => format!("a task was lost with {}", cause.code()),
        Event::Replaced { rank, .. } => format!("rank {rank} was replaced"),
        Event::Hosts(words) | Event::Hang(words) => words.clone(),
        Event::JobEnded(Ok(())) => "the job has ended".to_owned(),
        Event::JobEnded(Err(cause)) => format!("the job has ended with {}", cause.code()),
        Event::SyncPoint { step } => format!("the sync point is step {step}"),
    }
}
