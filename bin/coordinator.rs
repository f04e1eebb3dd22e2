//! The `coordinator` command.

mod allocator;

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    allocator::keep_to_one_arena();
    let mut arguments = env::args_os();
    let name = arguments.next().unwrap_or_default();
    let program = env::current_exe().map_or(name, Into::into);
    coordination_service::cli::main(&[program], arguments).into()
}
