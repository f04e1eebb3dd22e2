//! The hosts of a job that runs across several.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::Status;
use super::json_text::as_optional_date;
use crate::text::{Printable, counted, show_duration};

const SHOWN_GROUPS: usize = 8;
const NAMED_HOSTS: usize = 8;

/// One host in a [`Status`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostStatus {
    /// Its name, not escaped.
    #[serde(rename = "host")]
    pub name: String,
    /// What it is to the job.
    pub state: HostState,
    /// Since when, to the second, unless that was before this coordinator started.
    #[serde(default, with = "as_optional_date")]
    pub since: Option<SystemTime>,
    /// Its ranks in the generation that is running, which for a spare are none.
    /// If it has tasks of several jobs, these are the first that follow each other.
    pub ranks: Range<usize>,
    /// How many restarts it has been the root cause of.
    pub failures: u32,
    /// Words for people that follow its name, such as `is a spare`. The wording may change.
    pub summary: String,
}

/// What a host is to the job. The most alarming are ordered first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum HostState {
    /// It has died, or was cut off.
    Lost,
    /// Its check has failed.
    Unfit,
    /// It has been the root cause too often, and another has its place.
    SetAside,
    /// It is to leave.
    Draining,
    /// It is getting ready for the next generation, or is waiting for others to.
    Waiting,
    /// It is ready, and the generation is running without it.
    Spare,
    /// It has a part in the generation.
    Active,
    /// It has gone by agreement.
    Left,
    /// A state that only a later release knows.
    #[serde(other)]
    Other,
}

impl HostState {
    /// All that this release gives.
    pub(super) const ALL: [HostState; 8] = [
        HostState::Lost,
        HostState::Unfit,
        HostState::SetAside,
        HostState::Draining,
        HostState::Waiting,
        HostState::Spare,
        HostState::Active,
        HostState::Left,
    ];
}

/// The name that the JSON has.
impl fmt::Display for HostState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

impl Status {
    pub(super) fn write_warm_hosts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named = &self.warm_hosts[..self.warm_hosts.len().min(NAMED_HOSTS)];
        match self.warm_hosts.len() - named.len() {
            _ if named.is_empty() => Ok(()),
            0 => writeln!(f, "warm: {}", Printable(&named.join(", "))),
            more => writeln!(f, "warm: {} and {more} more", Printable(&named.join(", "))),
        }
    }

    pub(super) fn write_hosts(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(summary) = &self.hosts_summary else {
            return Ok(());
        };
        if self.hosts.is_empty() {
            return writeln!(f, "hosts: none has come; {}", Printable(summary));
        }
        writeln!(f, "hosts, of which {}:", Printable(summary))?;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for host in &self.hosts {
            groups
                .entry((host.state, &host.summary))
                .or_default()
                .push(host);
        }
        for ((_, summary), hosts) in groups.iter().take(SHOWN_GROUPS) {
            let mut names = Vec::from_iter(hosts.iter().take(NAMED_HOSTS).map(|it| label(it)));
            if hosts.len() > NAMED_HOSTS {
                names.push(format!("and {} more", hosts.len() - NAMED_HOSTS));
            }
            let each = if hosts.len() > 1 { "each " } else { "" };
            let mut line = format!("{:>6}  {each}{summary}: {}", hosts.len(), names.join(", "));
            if let Some(since) = hosts.iter().filter_map(|it| it.since).max() {
                let age = show_duration(self.time.duration_since(since).unwrap_or_default());
                line += &format!(
                    "; {}for {age}",
                    if hosts.len() > 1 { "the latest " } else { "" }
                );
            }
            writeln!(f, "{}", Printable(&line))?;
        }
        if groups.len() > SHOWN_GROUPS {
            writeln!(f, "        and more; see --json")?;
        }
        Ok(())
    }
}

/// Such as `n02 (ranks 8-15; the cause of 1 restart)`.
fn label(host: &HostStatus) -> String {
    let mut details = Vec::new();
    match host.ranks.len() {
        0 => {}
        1 => details.push(format!("rank {}", host.ranks.start)),
        _ => details.push(format!("ranks {}-{}", host.ranks.start, host.ranks.end - 1)),
    }
    if host.failures > 0 {
        details.push(format!(
            "the cause of {}",
            counted(host.failures as usize, "restart")
        ));
    }
    if details.is_empty() {
        return host.name.clone();
    }
    format!("{} ({})", host.name, details.join("; "))
}
