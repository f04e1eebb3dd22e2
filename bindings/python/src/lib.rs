//! The compiled module of the Python package, on the public Rust API alone.
//!
//! The comments on its classes and methods are their docstrings. `_native.pyi` has their types.

mod agent;
#[path = "../../../bin/allocator.rs"]
mod allocator;
mod arguments;
mod coordinator;
mod daemon;
mod ending;
mod errors;
#[path = "../../fork.rs"]
mod fork;
mod group;
mod interpreter;
mod item;
mod loader;
mod lock;
mod logger;
mod pending;
mod records;
mod section;
mod shared;
mod stderr;
mod store;
mod tcpstore;
mod tracker;
mod watch;

use std::ffi::OsString;

use pyo3::prelude::*;

/// The password of the status pages for a coordinator with this token.
#[pyfunction]
fn viewer_key(py: Python<'_>, token: &str) -> PyResult<String> {
    errors::checked(py, coordination_service::viewer_key(token))
}

/// Runs the `coordinator` command, and returns its exit status.
#[pyfunction]
fn _command(py: Python<'_>, own_command: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    allocator::keep_to_one_arena();
    py.detach(|| coordination_service::cli::main(&own_command, arguments))
}

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use super::{
        _command,
        agent::Agent,
        coordinator::Coordinator,
        ending::{_end_agents, _is_clean_status, _prepare_exit, _report_uncaught},
        group::Group,
        item::ItemGuard,
        loader::_heed_sigterm_only_from,
        lock::LockGuard,
        pending::Pending,
        section::Section,
        shared::_share_agent,
        store::Store,
        tcpstore::_serve_tcpstore,
        tracker::{_TorchHook, Tracker},
        viewer_key,
        watch::Watch,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        super::fork::close_sockets_in_children();
        super::interpreter::initialize(module.py())?;
        super::ending::end_agents_at_exit();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
