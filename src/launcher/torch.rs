//! `run --torch`: torchrun's variables, and noticing a script that has not moved to our store.

use std::env;
use std::sync::Arc;
use std::time::Duration;

use super::process::{Plan, Variables};
use super::torchrun::Torchrun;
use crate::hosts::{Placement, TaskOrder};
use crate::sys::sockets::has_listener;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const NOT_WATCHED: &str = "a frozen task would go unnoticed. The tasks' Python needs the package \
    coordination_service, TORCH_DEVICE_BACKEND_AUTOLOAD must not be 0, and init_process_group must use MASTER_PORT";

pub fn role(torchrun: Option<&Torchrun>) -> &str {
    torchrun.map_or("default", |it| &it.role)
}

/// What stands in for torchrun's agent on this host.
pub struct Torch {
    max_restarts: u64,
    run_id: String,
    torchrun: Option<Arc<Torchrun>>,
    next_look: Duration,
    has_warned: bool,
}

impl Torch {
    pub fn new(max_restarts: u64, run_id: String, torchrun: Option<Arc<Torchrun>>) -> Torch {
        Torch {
            // Scripts read it as an int, in C++ too.
            max_restarts: max_restarts.min(i32::MAX as u64),
            run_id,
            torchrun,
            next_look: Duration::ZERO,
            has_warned: false,
        }
    }

    /// Has a task start as it would under torchrun.
    pub fn adapt(
        &self,
        plan: &mut Plan,
        place: &Placement,
        task: &TaskOrder,
        local_rank: usize,
        local_size: usize,
    ) {
        plan.variables
            .extend(self.variables(place, task, local_rank, local_size));
        // A debugger needs both.
        plan.shares_stdin = true;
        plan.routes
            .iter_mut()
            .for_each(|route| route.shows_prompts = true);
        if let Some(torchrun) = &self.torchrun {
            torchrun.adapt(plan, task, local_rank);
        }
    }

    fn variables(
        &self,
        place: &Placement,
        task: &TaskOrder,
        local_rank: usize,
        local_size: usize,
    ) -> Variables {
        let rank = task.rank;
        let numbers = [
            ("RANK", rank),
            ("LOCAL_RANK", local_rank),
            (
                "ROLE_RANK",
                place.role.map_or(rank, |role| role.first_rank + local_rank),
            ),
            ("GROUP_RANK", place.host_rank),
            ("WORLD_SIZE", place.world_size),
            ("LOCAL_WORLD_SIZE", local_size),
            (
                "ROLE_WORLD_SIZE",
                place.role.map_or(place.world_size, |role| role.size),
            ),
            ("GROUP_WORLD_SIZE", place.hosts),
            ("MASTER_PORT", place.first_port.into()),
            ("TORCHELASTIC_RESTART_COUNT", task.restarts as usize),
            ("TORCHELASTIC_MAX_RESTARTS", self.max_restarts as usize),
        ];
        let master = place.first_ip.to_string();
        let master_port = format!("{}:{}", place.generation, place.first_port);
        let words = [
            ("COORDINATOR_TORCH", "1"),
            ("COORDINATOR_TORCH_MASTER", &master_port),
            ("ROLE_NAME", role(self.torchrun.as_deref())),
            ("MASTER_ADDR", &master),
            ("TORCHELASTIC_RUN_ID", &self.run_id),
            // Nothing listens on MASTER_PORT, so a Python without the package must start its own TCPStore.
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
            // This is torchrun's value when it keeps no logs.
            ("TORCHELASTIC_ERROR_FILE", ""),
        ];
        let mut defaults = vec![
            ("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
            (
                "TORCHELASTIC_SIGNALS_TO_HANDLE",
                "SIGTERM,SIGINT,SIGHUP,SIGQUIT",
            ),
            // torchrun starts `python -u`.
            ("PYTHONUNBUFFERED", "1"),
            // A crash in native code then leaves its Python stack.
            ("PYTHONFAULTHANDLER", "1"),
        ];
        if local_size > 1 {
            defaults.push(("OMP_NUM_THREADS", "1"));
        }
        defaults.retain(|(name, _)| env::var_os(name).is_none_or(|value| value.is_empty()));

        let mut variables = Variables::new();
        for (name, number) in numbers {
            variables.push((name, number.to_string()));
        }
        for (name, word) in words.into_iter().chain(defaults) {
            variables.push((name, word.to_owned()));
        }
        variables
    }

    /// Call it while the tasks have not joined. A script that our package has not reached works
    /// all the same, on a TCPStore, so nothing else would tell the user.
    pub fn look_for_tcp_store(&mut self, now: Duration, place: &Placement) {
        if self.has_warned || now < self.next_look {
            return;
        }
        self.next_look = now + LOOK_INTERVAL;
        if has_listener(place.first_port) {
            self.has_warned = true;
            log::warn!("the tasks seem to be using PyTorch's own store, so {NOT_WATCHED}");
        }
    }

    /// Call it if the job has succeeded without forming a cluster.
    pub fn warn_that_none_joined(&self) {
        if !self.has_warned {
            log::warn!("no task joined the coordinator, so {NOT_WATCHED}");
        }
    }
}
