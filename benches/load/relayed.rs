//! Tasks that come through relays: real ones, and the generator's.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use crate::generator::{Generator, TASKS_PER_HOST};
use crate::harness::{IS_ACROSS_HOSTS, Process, Server, go, median, moments, now, prepare, report};
use crate::speed::get_on;

/// Sixteen hosts.
pub const TASKS_PER_RACK: usize = 16 * TASKS_PER_HOST;
const BARRIERS: usize = 20;
const IDLE: Duration = Duration::from_secs(20);

/// Up to 1,024 tasks have a link for each host, and more have one for each rack.
fn tasks_per_link(tasks: usize) -> usize {
    match tasks {
        ..=1024 => TASKS_PER_HOST,
        _ => TASKS_PER_RACK,
    }
}

pub fn start(tasks: usize) -> Server {
    Server::start_with("true", &format!("--tasks {tasks}"))
}

/// The generator proves no token, which would cost each link one round trip.
pub fn start_for_generator(tasks: usize) -> Server {
    Server::start_with("true", &format!("--tasks {tasks} --no-auth"))
}

/// The relays, and the processes of the tasks, which wait for [`go`].
pub fn prepare_behind_relays(
    server: &Server,
    role: &str,
    tasks: usize,
    share: usize,
) -> (Vec<Server>, Vec<Process>) {
    assert!(tasks.is_multiple_of(share), "each relay takes {share}");
    let relays = Vec::from_iter((0..tasks / share).map(|_| server.relay()));
    let relays_per_process = relays.len().div_ceil(tasks.div_ceil(2000).max(2));
    let mut processes = Vec::new();
    for (index, own) in relays.chunks(relays_per_process).enumerate() {
        let first = index * relays_per_process * share;
        let addresses = Vec::from_iter(own.iter().map(|relay| relay.address.as_str()));
        let ranks = first..first + own.len() * share;
        processes.push(prepare(&addresses.join(" "), role, ranks));
    }
    (relays, processes)
}

pub fn get(_: usize) {
    let server = start(1);
    report("relayed-get", 1, get_on(&server.relay(), 1), "us");
}

/// As across hosts: all have a token, and the links have TLS because they do not go to 127.0.0.1.
pub fn join(tasks: usize) {
    IS_ACROSS_HOSTS.store(true, Relaxed);
    let server = start(tasks);
    let (_relays, mut processes) = prepare_behind_relays(&server, "join", tasks, TASKS_PER_HOST);
    go(&mut processes);
    let moments = moments(&mut processes);
    report(
        "relayed-join",
        tasks,
        moments[1].last - moments[0].first,
        "ms",
    );
}

pub fn server_time(tasks: usize) {
    let server = start(tasks);
    let (_relays, mut processes) =
        prepare_behind_relays(&server, &server.timing_role(), tasks, tasks_per_link(tasks));
    go(&mut processes);
    let time = moments(&mut processes)[0].last;
    report("relayed-server-time", tasks, time, "ms");
}

/// Prints the coordinator's share of a core while `idle` runs, and then its memory for each task.
fn report_idle(name: &str, server: &Server, tasks: usize, idle: impl FnOnce()) {
    let empty = Server::start(1).process.usage("RssAnon:");
    let (began, cpu) = (now(), server.process.cpu());
    idle();
    let share = 100.0 * (server.process.cpu() - cpu) / (now() - began);
    report(&format!("{name}: idle"), tasks, share, "% of a core");
    let memory = (server.process.usage("RssAnon:") - empty) / tasks as f64;
    report(&format!("{name}: memory"), tasks, memory, "KiB");
}

pub fn real(tasks: usize) {
    let server = start(tasks);
    let (_relays, mut processes) =
        prepare_behind_relays(&server, &server.timing_role(), tasks, tasks_per_link(tasks));
    go(&mut processes);
    let moments = moments(&mut processes);
    let join = moments[2].last - moments[1].first;
    report("relayed: join", tasks, join, "ms");
    let periods = moments[3..].windows(2).map(|it| it[1].last - it[0].last);
    report("relayed: barrier", tasks, median(periods), "ms");
    report("relayed: server time", tasks, moments[0].last, "ms");
    report_idle("relayed", &server, tasks, || thread::sleep(IDLE));
}

pub fn generated(tasks: usize) {
    let server = start_for_generator(tasks);
    let mut generator = Generator::new(&server.address, tasks, tasks_per_link(tasks));
    let began = now();
    generator.join();
    report("generated: join", tasks, now() - began, "ms");

    let cpu = server.process.cpu();
    let count = BARRIERS.max(200_000 / tasks);
    let periods = (0..count).map(|_| {
        let began = now();
        generator.barrier();
        now() - began
    });
    report("generated: barrier", tasks, median(periods), "ms");
    let time = (server.process.cpu() - cpu) / count as f64;
    report("generated: server time", tasks, time, "ms");

    report_idle("generated", &server, tasks, || generator.idle(IDLE));
    let death = generator.kill_last().as_secs_f64() * 1e3;
    report("generated: death", tasks, death, "ms");
}
