//! The examples of 0.2.0 in one program, which acts as the one that its file is named after.
//! They are frozen copies, but that each `main` is public.

// A later clippy must not make anyone edit them.
#![allow(clippy::all)]

mod bootstrap;
mod rejoin;
mod train;
mod word_count;
mod work_queue;

use std::env;
use std::process::{ExitCode, Termination};

fn main() -> ExitCode {
    let program = env::current_exe().unwrap();
    match program.file_name().and_then(|name| name.to_str()) {
        Some("bootstrap") => bootstrap::main().report(),
        Some("rejoin") => rejoin::main().report(),
        Some("train") => train::main().report(),
        Some("word_count") => word_count::main(),
        Some("work_queue") => work_queue::main().report(),
        name => panic!("there is no example {name:?}"),
    }
}
