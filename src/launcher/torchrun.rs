//! What torchrun's own flags ask for one task: where its output goes, which GPU it sees and which processors it uses.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use super::process::Plan;
use crate::hosts::TaskOrder;
use crate::output::console::Stream;
use crate::sys::host_name;

/// Which streams of each local rank a flag is for: 1 for standard output, 2 for standard error, or their sum.
pub enum Streams {
    Everywhere(u8),
    ByLocalRank(BTreeMap<usize, u8>),
}

impl Streams {
    pub fn is_empty(&self) -> bool {
        matches!(self, Streams::Everywhere(0))
    }

    fn has(&self, local_rank: usize, stream: Stream) -> bool {
        let bits = match self {
            Streams::Everywhere(bits) => *bits,
            Streams::ByLocalRank(ranks) => ranks.get(&local_rank).copied().unwrap_or(0),
        };
        bits & if stream == Stream::Stdout { 1 } else { 2 } != 0
    }
}

pub struct Torchrun {
    pub role: String,
    /// This run's own, unless nothing is to be kept.
    pub directory: Option<PathBuf>,
    pub redirects: Streams,
    pub tee: Streams,
    pub prefix_template: String,
    /// The local ranks whose output is shown, unless all are.
    pub shown_ranks: Option<BTreeSet<usize>>,
    /// The words of the lines that are also kept apart, from standard output and from standard error.
    pub filters: [Vec<String>; 2],
    /// The one GPU that each local rank sees, or none if they see all.
    pub own_gpus: Vec<String>,
    /// The processors of each local rank, or none if they are not bound.
    pub cpus: Vec<Vec<usize>>,
    pub signals: String,
}

impl Torchrun {
    pub(super) fn adapt(&self, plan: &mut Plan, task: &TaskOrder, local_rank: usize) {
        for word in &mut plan.program {
            if let Some(text) = word.to_str() {
                *word = text
                    .replace("${local_rank}", &local_rank.to_string())
                    .into();
            }
        }
        plan.cpus = self.cpus.get(local_rank).cloned().unwrap_or_default();
        plan.variables
            .push(("TORCHELASTIC_SIGNALS_TO_HANDLE", self.signals.clone()));
        if let Some(gpu) = self.own_gpus.get(local_rank) {
            plan.variables.extend([
                ("LOCAL_RANK", "0".to_owned()),
                ("CUDA_VISIBLE_DEVICES", gpu.clone()),
            ]);
        }

        let attempt = self
            .directory
            .as_ref()
            .map(|it| it.join(format!("attempt_{}", task.restarts)));
        let own = attempt.as_ref().map(|it| it.join(local_rank.to_string()));
        if let Some(own) = own
            .as_ref()
            .filter(|own| std::fs::create_dir_all(own).is_ok())
        {
            let path = own.join("error.json").display().to_string();
            plan.variables.push(("TORCHELASTIC_ERROR_FILE", path));
        }
        let is_shown = self
            .shown_ranks
            .as_ref()
            .is_none_or(|it| it.contains(&local_rank));
        for ((route, name), words) in plan
            .routes
            .iter_mut()
            .zip(["stdout", "stderr"])
            .zip(&self.filters)
        {
            let is_teed = self.tee.has(local_rank, route.stream);
            let is_kept = is_teed || self.redirects.has(local_rank, route.stream);
            route.may_be_terminal = !is_kept;
            route.prefix = match (is_teed, is_kept) {
                _ if !is_shown => None,
                (true, _) => Some(self.prefix(task.rank, local_rank)),
                (false, true) => None,
                (false, false) => Some(String::new()),
            };
            if is_kept {
                route
                    .files
                    .extend(own.as_ref().map(|it| it.join(format!("{name}.log"))));
            }
            if is_teed && is_shown && !words.is_empty() {
                let file = attempt
                    .as_ref()
                    .map(|it| it.join(format!("filtered_{name}.log")));
                route.excerpts = file.map(|file| (file, words.clone()));
            }
        }
    }

    fn prefix(&self, rank: usize, local_rank: usize) -> String {
        let values = [
            ("role_name", self.role.clone()),
            ("local_rank", local_rank.to_string()),
            ("rank", rank.to_string()),
            ("hostname", host_name()),
        ];
        let fill = |prefix: String, (name, value): (_, String)| {
            prefix
                .replace(&format!("${{{name}}}"), &value)
                .replace(&format!("${name}"), &value)
        };
        values.into_iter().fold(self.prefix_template.clone(), fill)
    }
}
