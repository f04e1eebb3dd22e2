//! Where the coordinator is, and how it came there.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use super::json_text::{as_date, as_seconds};
use crate::text::{Printable, show_duration};

/// That of a coordinator with a state directory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Holder {
    pub host: String,
    #[serde(with = "as_date")]
    pub since: SystemTime,
    /// The host of the coordinator before, if there was one, and how long none served.
    pub predecessor: Option<String>,
    #[serde(rename = "away_seconds", with = "as_seconds")]
    pub away: Duration,
    pub has_standby: bool,
}

impl Holder {
    /// Such as `took over from host n01 after 3s`.
    pub fn arrival(&self) -> Option<String> {
        let (earlier, away) = (self.predecessor.as_ref()?, show_duration(self.away));
        Some(match *earlier == self.host {
            true => format!("started again after {away}"),
            false => format!("took over from host {} after {away}", Printable(earlier)),
        })
    }
}

impl fmt::Display for Holder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let since = humantime::format_rfc3339_seconds(self.since);
        write!(f, "on host {} since {since}", Printable(&self.host))?;
        if let Some(arrival) = self.arrival() {
            write!(f, ", when it {arrival}")?;
        }
        write!(
            f,
            "; {} standby waits",
            if self.has_standby { "a" } else { "no" }
        )
    }
}
