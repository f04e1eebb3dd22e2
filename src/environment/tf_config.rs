//! TensorFlow's description of a cluster.

use std::collections::BTreeMap;

use serde_json::Value;

use super::launchers::{Launch, NamedHost, Site};
use super::vars::Vars;
use crate::cluster::layout::Layout;
use crate::cluster::task::TaskId;
use crate::error::{Error, Result, error};
use crate::text::quoted;
use crate::transport::address::Address;

/// Jobs that watch the training, and may start late or end early. They lead only if there is no other.
const SIDE_JOBS: [&str; 3] = ["eval", "evaluator", "tensorboard"];

fn wrong(fault: impl Into<String>) -> Error {
    Error::new(crate::Code::InvalidArgument, fault)
}

pub fn read(vars: &Vars) -> Result<Option<Launch>> {
    let leader = vars.parsed("COORDINATOR_LEADER", str::parse)?;
    let coordinated = vars.list("COORDINATOR_JOBS");
    let launch = vars.parsed("TF_CONFIG", |text| parse(text, &coordinated, leader))?;
    Ok(launch.flatten())
}

fn parse(text: &str, coordinated: &[&str], leader: Option<TaskId>) -> Result<Option<Launch>> {
    let config: Value =
        serde_json::from_str(text).map_err(|cause| wrong(format!("it is not JSON: {cause}")))?;
    // TensorFlow reads an empty object as "not distributed".
    if config.as_object().is_some_and(|config| config.is_empty()) {
        return Ok(None);
    }
    let cluster = config["cluster"]
        .as_object()
        .ok_or_else(|| wrong("it has no \"cluster\" object"))?;
    if let Some(job) = coordinated.iter().find(|job| !cluster.contains_key(**job)) {
        return Err(wrong(format!(
            "it has no job {}, which COORDINATOR_JOBS names",
            quoted(job)
        )));
    }
    let mut jobs = BTreeMap::new();
    for (job, tasks) in cluster {
        if !coordinated.is_empty() && !coordinated.contains(&job.as_str()) {
            continue;
        }
        let addresses = addresses(job, tasks)?;
        if !addresses.is_empty() {
            jobs.insert(job.trim(), addresses);
        }
    }
    let sizes = jobs
        .iter()
        .map(|(job, addresses)| (job.to_string(), addresses.len()));
    let layout = Layout::new(sizes.collect())?;

    let (job, index) = own_task(&config["task"])
        .ok_or_else(|| wrong("its \"task\" needs a \"type\" and a whole-number \"index\""))?;
    let filtered = if coordinated.is_empty() {
        ""
    } else {
        ", as COORDINATOR_JOBS limits it"
    };
    let rank = layout
        .rank(job, index)
        .map_err(|fault| wrong(format!("{}{filtered}", fault.message())))?;

    let leader = match leader {
        Some(named) => named,
        None if jobs.contains_key("chief") => TaskId::new("chief", 0),
        None => match jobs.keys().find(|job| !is_side_job(job)) {
            Some(job) => TaskId::new(*job, 0),
            None => layout.task(0),
        },
    };
    let address = jobs
        .get(leader.job())
        .and_then(|addresses| addresses.get(leader.index()));
    let address = address.ok_or_else(|| {
        error!(
            InvalidArgument,
            "it has no task {leader}, which COORDINATOR_LEADER names"
        )
    })?;
    let is_one_host = jobs
        .values()
        .flatten()
        .all(|other| other.host == address.host);
    Ok(Some(Launch {
        rank_variable: "TF_CONFIG",
        size_variable: "TF_CONFIG",
        rank: rank as usize,
        size: Some(layout.size() as usize),
        site: if is_one_host {
            Site::Here
        } else {
            Site::OneOf(vec![NamedHost::new("TF_CONFIG", &address.host)])
        },
        run: Some(format!("tf-{address}")),
        port: Some(address.port),
        layout: Some(layout),
        leader: Some(leader),
        ..Launch::default()
    }))
}

fn is_side_job(job: &str) -> bool {
    SIDE_JOBS.iter().any(|side| job.eq_ignore_ascii_case(side))
}

/// The job and the index, which people also write as `1.0` or `"1"`.
fn own_task(task: &Value) -> Option<(&str, usize)> {
    let job = task["type"].as_str()?;
    let index: f64 = match &task["index"] {
        Value::String(text) => text.trim().parse().ok()?,
        number => number.as_f64()?,
    };
    let is_whole = index >= 0.0 && index.fract() == 0.0;
    is_whole.then_some((job.trim(), index as usize))
}

/// A job is a list of addresses, or an object from index to address.
fn addresses(job: &str, tasks: &Value) -> Result<Vec<Address>> {
    let malformed = || {
        wrong(format!(
            "the job {} needs a host:port string for each index from 0",
            quoted(job)
        ))
    };
    let listed: Vec<Option<&Value>> = match tasks {
        Value::Array(list) => list.iter().map(Some).collect(),
        Value::Object(by_index) => (0..by_index.len())
            .map(|index| by_index.get(&index.to_string()))
            .collect(),
        _ => return Err(malformed()),
    };
    listed
        .into_iter()
        .map(|address| Address::parse(address.and_then(Value::as_str).ok_or_else(malformed)?))
        .collect()
}
