//! The tasks and hosts that keep the others waiting.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize, Serializer};

use super::json_text::as_seconds;
use crate::cluster::task::TaskId;
use crate::text::{Printable, counted, quoted, show_duration};

/// A task or a host that comes last more often than chance explains. `Display` says so in one sentence.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Straggler {
    /// The task, or `None` if this is about a whole host.
    pub task: Option<TaskId>,
    /// The host on which it was last late.
    pub host: String,
    /// The section in which that shows, or `None` for barriers and collectives.
    pub section: Option<String>,
    /// In the last one to two minutes.
    pub lately: Lateness,
    /// Over all generations.
    pub in_all: Lateness,
}

/// How much a straggler has held the others up. For a section, it is estimated from samples.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Lateness {
    /// How often it came last, well after the others.
    pub times: u64,
    /// How long it kept them waiting.
    #[serde(rename = "seconds", with = "as_seconds")]
    pub waited: Duration,
    /// That as a part of the whole time, from 0 to 1.
    #[serde(serialize_with = "to_four_places")]
    pub share: f64,
}

impl fmt::Display for Straggler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = Printable(&self.host);
        match &self.task {
            Some(task) => write!(f, "{task} (host {host})")?,
            None => write!(f, "host {host}")?,
        }
        write!(
            f,
            " came last {}",
            counted(self.in_all.times as usize, "time")
        )?;
        if let Some(section) = &self.section {
            write!(f, " in the section {}", quoted(section))?;
        }
        write!(
            f,
            " and kept the others waiting for {}: {:.0}% of the time in all, and {:.0}% lately",
            show_duration(self.in_all.waited),
            100.0 * self.in_all.share,
            100.0 * self.lately.share
        )
    }
}

fn to_four_places<S: Serializer>(share: &f64, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_f64((share * 1e4).round() / 1e4)
}
