//! The tasks' Python, and what only its PyTorch can say about this host's devices.

use std::env;
use std::ffi::OsString;
use std::process::{Command, Stdio};

use super::flags::usage;
use crate::cli::exit::Outcome;
use crate::launcher::can_be_found;

const COUNT_DEVICES: &str = "import sys, torch; print(getattr(torch, sys.argv[1]).device_count())";

/// Which GPU is which depends on CUDA's own order, so PyTorch does the binding. Its keyword has had two names.
const LIST_CPUS: &str = "
import inspect, sys, torch.numa.binding as numa
find, options = numa._get_logical_cpus_to_bind_to, numa.NumaOptions(numa.AffinityMode(sys.argv[1]))
keyword = next(iter(inspect.signature(find).parameters))
print([sorted(find(**{keyword: rank}, numa_options=options)) for rank in range(int(sys.argv[2]))])
";

pub struct Python(pub OsString);

impl Python {
    /// As torchrun does, it takes the one that carries this command.
    pub fn find(own_command: &[OsString]) -> Python {
        let chosen = env::var_os("PYTHON_EXEC").filter(|it| !it.is_empty());
        let own = own_command
            .first()
            .filter(|_| own_command.len() > 1)
            .cloned();
        let usual = || {
            if can_be_found("python".as_ref()) {
                "python"
            } else {
                "python3"
            }
            .into()
        };
        Python(chosen.or(own).unwrap_or_else(usual))
    }

    pub fn count_devices(&self, kind: &str) -> Outcome<usize> {
        self.ask(&format!("--nproc-per-node {kind}"), &[COUNT_DEVICES, kind])
    }

    /// The processors of each local rank.
    pub fn bind_to_numa(&self, mode: &str, tasks: usize) -> Outcome<Vec<Vec<usize>>> {
        self.ask(
            &format!("--numa-binding {mode}"),
            &[LIST_CPUS, mode, &tasks.to_string()],
        )
    }

    /// Runs a program whose last line is JSON.
    fn ask<T: serde::de::DeserializeOwned>(&self, flag: &str, words: &[&str]) -> Outcome<T> {
        let output = Command::new(&self.0)
            .arg("-c")
            .args(words)
            .stdin(Stdio::null())
            .output();
        let output = output.or_else(|cause| {
            usage(format!(
                "cannot run {} for {flag}: {cause}",
                self.0.display()
            ))
        })?;
        let last_line = |bytes: &[u8]| {
            String::from_utf8_lossy(bytes)
                .lines()
                .last()
                .unwrap_or_default()
                .to_owned()
        };
        serde_json::from_str(&last_line(&output.stdout)).or_else(|_| {
            usage(format!(
                "PyTorch cannot do {flag} here: {}",
                last_line(&output.stderr)
            ))
        })
    }
}
