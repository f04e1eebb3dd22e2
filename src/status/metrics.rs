//! The status in Prometheus's text format.

use std::collections::BTreeMap;

use super::counters::Histogram;
use super::{Condition, FailureKind, HostState, Status};
use crate::text::{Printable, clip};

const LABEL_BYTES: usize = 200;

#[derive(Default)]
struct Metrics {
    text: String,
}

impl Metrics {
    /// Begins a metric, whose samples must follow.
    fn family(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        self.family_of_kind(name, kind, help);
    }

    fn family_of_kind(&mut self, name: &str, kind: &str, help: &str) {
        self.text += &format!("# HELP coordinator_{name} {help}\n");
        self.text += &format!("# TYPE coordinator_{name} {kind}\n");
    }

    fn sample(&mut self, name: &str, labels: &str, value: f64) {
        self.text += &format!("coordinator_{name}{labels} {value}\n");
    }

    /// A metric with one sample and no labels.
    fn plain(&mut self, name: &str, help: &str, value: u64) {
        self.family(name, help);
        self.sample(name, "", value as f64);
    }
}

fn label(name: &str, value: &str) -> String {
    let value = clip(Printable(value).to_string(), LABEL_BYTES);
    let value = value.replace('\\', "\\\\").replace('"', "\\\"");
    format!("{{{name}=\"{value}\"}}")
}

impl Status {
    pub(crate) fn to_metrics(&self) -> String {
        let mut metrics = Metrics::default();
        self.add_gauges(&mut metrics);
        self.add_counters(&mut metrics);
        self.add_tasks(&mut metrics);
        self.add_hosts(&mut metrics);
        self.add_waits(&mut metrics);
        self.add_failures(&mut metrics);
        self.add_round_times(&mut metrics);
        self.add_lateness(&mut metrics);
        self.add_account(&mut metrics);
        metrics.text
    }

    fn add_gauges(&self, metrics: &mut Metrics) {
        metrics.plain(
            "generation",
            "How many times the cluster has formed.",
            self.generation,
        );
        metrics.plain(
            "failed",
            "1 if the generation has failed.",
            self.failure.is_some().into(),
        );
        metrics.plain("store_keys", "Keys in the store.", self.keys as u64);
        metrics.plain(
            "store_bytes",
            "Memory counted against the store's limit.",
            self.store_bytes,
        );
        metrics.plain("store_limit_bytes", "The store's limit.", self.store_limit);
        metrics.plain(
            "connections",
            "Connections past their handshake.",
            self.connections as u64,
        );
        metrics.plain(
            "parked_calls",
            "Calls that are waiting.",
            self.parked_calls as u64,
        );
        metrics.plain("watchers", "Open watches.", self.watchers as u64);
    }

    fn add_counters(&self, metrics: &mut Metrics) {
        let counters = self.counters;
        metrics.plain(
            "calls_total",
            "Requests taken, not counting resends of writes.",
            counters.calls,
        );
        metrics.plain(
            "rounds_passed_total",
            "Barriers and collectives that completed.",
            counters.rounds_passed,
        );
        metrics.plain(
            "rounds_failed_total",
            "Barriers and collectives that failed.",
            counters.rounds_failed,
        );
        metrics.plain(
            "resumes_total",
            "Control connections that were replaced after a cut.",
            counters.resumes,
        );
        metrics.plain(
            "task_failures_total",
            "Tasks that failed.",
            counters.task_failures,
        );
    }

    fn add_failures(&self, metrics: &mut Metrics) {
        metrics.family(
            "failures_total",
            "Failed generations and lost tasks, by cause.",
        );
        for (name, count) in FailureKind::NAMES.iter().zip(self.counters.failures) {
            metrics.sample("failures_total", &label("cause", name), count as f64);
        }
        metrics.plain(
            "restarts_total",
            "Generations after the first, and tasks that were replaced.",
            self.counters.restarts,
        );
    }

    fn add_round_times(&self, metrics: &mut Metrics) {
        let times = self.counters.round_times;
        let help = "The time from the first arrival at a round until it passed.";
        metrics.family_of_kind("round_seconds", "histogram", help);
        for (bound, count) in Histogram::BOUNDS.iter().zip(times.at_most) {
            metrics.sample(
                "round_seconds_bucket",
                &label("le", &bound.to_string()),
                count as f64,
            );
        }
        metrics.sample(
            "round_seconds_bucket",
            &label("le", "+Inf"),
            times.count as f64,
        );
        metrics.sample("round_seconds_sum", "", times.sum.as_secs_f64());
        metrics.sample("round_seconds_count", "", times.count as f64);
    }

    fn add_lateness(&self, metrics: &mut Metrics) {
        let listed = self.stragglers.iter().chain(&self.straggling_hosts);
        let worst = listed
            .map(|straggler| straggler.lately.share)
            .fold(0.0, f64::max);
        let help = "The part of the last minute or two for which the worst straggler kept the others waiting.";
        metrics.family("worst_lateness_ratio", help);
        metrics.sample("worst_lateness_ratio", "", worst);
    }

    fn add_account(&self, metrics: &mut Metrics) {
        metrics.family(
            "lost_seconds_total",
            "Time in which the job did not train, by what it was spent on.",
        );
        for (part, _, length) in self.account.lost.parts() {
            metrics.sample(
                "lost_seconds_total",
                &label("part", part),
                length.as_secs_f64(),
            );
        }
        metrics.family(
            "training_ratio",
            "The share of the job's time that was neither start-up nor lost.",
        );
        metrics.sample("training_ratio", "", self.account.training_share());
    }

    fn add_tasks(&self, metrics: &mut Metrics) {
        metrics.family("tasks", "Tasks by what they are doing.");
        for condition in Condition::ALL {
            let conditions = self.tasks.iter().map(|task| task.activity.condition);
            let count = conditions.filter(|own| *own == condition).count();
            metrics.sample("tasks", &label("condition", condition.name()), count as f64);
        }
    }

    fn add_hosts(&self, metrics: &mut Metrics) {
        if self.hosts_summary.is_none() {
            return;
        }
        metrics.family("hosts", "Hosts by what they are to the job.");
        for state in HostState::ALL {
            let count = self.hosts.iter().filter(|host| host.state == state).count();
            metrics.sample("hosts", &label("state", &state.to_string()), count as f64);
        }
    }

    fn add_waits(&self, metrics: &mut Metrics) {
        // Two groups may use one name, but a label may appear only once. The oldest wins.
        let mut waits = BTreeMap::new();
        for wait in &self.waits {
            waits.entry(label("name", &wait.name)).or_insert(wait);
        }
        metrics.family("wait_age_seconds", "How long each open wait has lasted.");
        for (labels, wait) in &waits {
            metrics.sample("wait_age_seconds", labels, wait.age.as_secs_f64());
        }
        metrics.family("wait_missing_tasks", "Tasks that each open wait lacks.");
        for (labels, wait) in &waits {
            metrics.sample("wait_missing_tasks", labels, wait.missing.len() as f64);
        }
        let oldest = self.store_waits.first().map(|wait| wait.age);
        let help =
            "How long the oldest wait for a key, a queue, a lock or a store's barrier has lasted.";
        metrics.family("store_wait_age_seconds", help);
        metrics.sample(
            "store_wait_age_seconds",
            "",
            oldest.unwrap_or_default().as_secs_f64(),
        );
    }
}
