//! How the JSON forms write text, tasks and times.

use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use super::groups::task_list;
use crate::cluster::ranks::MAX_TASKS;
use crate::cluster::task::{TaskId, TaskList};
use crate::text::quoted;

/// Rewrites the characters that JSON allows in a string, but that a terminal or a browser acts on.
/// They can occur nowhere but in strings, so the meaning stays the same.
pub fn escape(json: &str) -> String {
    let mut escaped = String::with_capacity(json.len());
    for c in json.chars() {
        if c <= '~' && !matches!(c, '<' | '>' | '&') {
            escaped.push(c);
            continue;
        }
        for unit in c.encode_utf16(&mut [0; 2]) {
            escaped += &format!("\\u{unit:04x}");
        }
    }
    escaped
}

/// A task's name, such as `worker:3`.
impl Serialize for TaskId {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for TaskId {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<TaskId, D::Error> {
        let name = String::deserialize(input)?;
        let task: TaskId = name.parse().map_err(de::Error::custom)?;
        if task.index() >= MAX_TASKS as usize {
            return Err(de::Error::custom(format!("no cluster holds {task}")));
        }
        Ok(task)
    }
}

impl Serialize for TaskList {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        self.as_slice().serialize(out)
    }
}

impl<'de> Deserialize<'de> for TaskList {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<TaskList, D::Error> {
        let tasks = Vec::<TaskId>::deserialize(input)?;
        Ok(task_list(&Vec::from_iter(&tasks)))
    }
}

/// To the millisecond.
pub fn seconds(duration: Duration) -> f64 {
    duration.as_millis() as f64 / 1e3
}

/// The cast turns what is out of range into the nearest duration.
pub fn duration(seconds: f64) -> Duration {
    Duration::from_millis((seconds * 1e3).round() as u64)
}

/// A duration as [`seconds`].
pub mod as_seconds {
    use super::*;

    pub fn serialize<S: Serializer>(duration: &Duration, out: S) -> Result<S::Ok, S::Error> {
        seconds(*duration).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<Duration, D::Error> {
        f64::deserialize(input).map(duration)
    }
}

/// A time in UTC, to the millisecond.
pub mod as_date {
    use std::time::SystemTime;

    use super::*;

    pub fn serialize<S: Serializer>(time: &SystemTime, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&humantime::format_rfc3339_millis(*time))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(input: D) -> Result<SystemTime, D::Error> {
        let text = String::deserialize(input)?;
        humantime::parse_rfc3339(&text)
            .map_err(|cause| de::Error::custom(format!("{} is no time: {cause}", quoted(&text))))
    }
}

/// The same, or null.
pub mod as_optional_date {
    use std::time::SystemTime;

    use super::*;

    #[derive(Serialize, Deserialize)]
    struct Date(#[serde(with = "as_date")] SystemTime);

    pub fn serialize<S: Serializer>(time: &Option<SystemTime>, out: S) -> Result<S::Ok, S::Error> {
        time.map(Date).serialize(out)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Option<SystemTime>, D::Error> {
        Ok(Option::<Date>::deserialize(input)?.map(|date| date.0))
    }
}
