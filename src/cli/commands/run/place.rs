//! Where one task stands in its job, as the variables that tell it.

use std::net::SocketAddr;

use super::process::Variables;

/// What the tasks of one host share in one generation.
#[derive(Clone, Copy)]
pub struct Place {
    /// Names the directory of their logs.
    pub generation: u64,
    pub restarts: u64,
    pub host_rank: usize,
    pub hosts: usize,
    pub first_rank: usize,
    pub local_size: usize,
    pub world_size: usize,
    /// A free port on rank 0's host.
    pub master: SocketAddr,
}

impl Place {
    pub fn variables(&self, local_rank: usize) -> Variables {
        vec![
            (
                "COORDINATOR_RANK",
                (self.first_rank + local_rank).to_string(),
            ),
            ("COORDINATOR_LOCAL_RANK", local_rank.to_string()),
            ("COORDINATOR_RESTART_COUNT", self.restarts.to_string()),
        ]
    }
}
