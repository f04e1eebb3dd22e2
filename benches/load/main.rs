//! Measures the coordinator through the public API, with it in a process of its own and on default settings.
//!
//!     cargo bench --bench load -- WORKLOAD [NUMBER] [--tls]
//!
//! Each figure is printed as a line of JSON. The workloads that `peers.py` also has are defined there.

mod costs;
mod faults;
mod fork;
mod generator;
mod harness;
mod memory;
#[allow(dead_code, reason = "the soak needs only its delays")]
#[path = "../../tests/integration/support/proxy.rs"]
mod proxy;
mod relayed;
mod saved;
mod soak;
mod speed;
mod startup;
mod tasks;

use std::process::ExitCode;

/// The name, the default number, what it measures, and how.
type Workload = (&'static str, usize, &'static str, fn(usize));

const WORKLOADS: [Workload; 34] = [
    (
        "append",
        1,
        "appending a byte to a value of NUMBER KiB",
        costs::append,
    ),
    (
        "live-group",
        1,
        "asking for the live group after NUMBER one-shot barriers",
        costs::live_group,
    ),
    (
        "join-timeouts",
        1000,
        "the coordinator's processor time for each of NUMBER joins that time out",
        costs::join_timeouts,
    ),
    (
        "watchers",
        512,
        "the slowest call while NUMBER tasks watch a write of 200,000 keys",
        costs::watchers,
    ),
    (
        "get",
        1,
        "a round trip for 64 bytes, among NUMBER keys",
        speed::get,
    ),
    ("set", 1, "a round trip that writes 64 bytes", speed::set),
    ("bulk", 1, "a set and a get of 3 MiB", speed::bulk),
    (
        "join",
        64,
        "from the first of NUMBER tasks connecting until all are in",
        speed::join,
    ),
    (
        "barrier",
        64,
        "the period of back-to-back barriers",
        speed::barrier,
    ),
    (
        "subset",
        64,
        "the same, with the odd and the even tasks each listing themselves",
        speed::subset,
    ),
    (
        "allgather",
        64,
        "the period of all-gathers of 256 bytes a task",
        speed::allgather,
    ),
    (
        "timeout",
        64,
        "from a barrier's deadline until every waiter has its error",
        speed::timeout,
    ),
    (
        "idle",
        1024,
        "the coordinator's share of a core",
        speed::idle,
    ),
    ("rss", 1024, "the coordinator's memory a task", speed::rss),
    (
        "server-time",
        1024,
        "the coordinator's processor time for a barrier",
        speed::server_time,
    ),
    (
        "relayed-server-time",
        1024,
        "the same through relays",
        relayed::server_time,
    ),
    (
        "relayed-join",
        1024,
        "`join` through relays whose links have TLS; run it under loopback-only",
        relayed::join,
    ),
    (
        "nccl-start",
        1024,
        "the coordinator's processor time as NUMBER ranks read NCCL's ids",
        startup::nccl,
    ),
    (
        "gloo-start",
        1024,
        "the same as they read gloo's addresses",
        startup::gloo,
    ),
    (
        "generated-start",
        100_000,
        "NCCL's start-up, with a generator that speaks as the relays",
        startup::generated,
    ),
    ("relayed-get", 1, "`get` through a relay", relayed::get),
    (
        "relayed",
        6144,
        "NUMBER real agents join, meet and idle, through real relays",
        relayed::real,
    ),
    (
        "generated",
        100_000,
        "the same, and a death, with a generator that speaks as their relays",
        relayed::generated,
    ),
    (
        "crash",
        8,
        "from SIGKILL of one task until the NUMBER others know",
        faults::crash,
    ),
    (
        "crash-under-run",
        3,
        "the same under `coordinator run`",
        faults::crash_under_run,
    ),
    (
        "scale",
        6000,
        "NUMBER tasks join, pass 20 barriers and shut down",
        faults::scale,
    ),
    (
        "status",
        1024,
        "`coordinator status` on a job that is stuck",
        faults::status,
    ),
    (
        "memory-cap",
        4000,
        "refusals under memory limits, with a flood of NUMBER connections",
        faults::memory_cap,
    ),
    (
        "soak",
        600,
        "the coordinator's resources over NUMBER seconds of kills, forks, slow links and a stalled log",
        soak::soak,
    ),
    (
        "saved-set",
        1,
        "`set` without a state directory, with one, and with --no-fsync",
        saved::set,
    ),
    (
        "saved-barrier",
        1024,
        "the same for `barrier`",
        saved::barrier,
    ),
    (
        "restart",
        1_000_000,
        "from starting again after SIGKILL, with NUMBER keys, until 1,024 tasks have met",
        saved::restart,
    ),
    (
        "takeover",
        1024,
        "from SIGKILL until NUMBER tasks have met on the standby",
        saved::takeover,
    ),
    ("help", 0, "this list", |_| help()),
];

/// The workloads that take `--tls`.
const WITH_TLS: [&str; 10] = [
    "get",
    "set",
    "bulk",
    "join",
    "barrier",
    "subset",
    "allgather",
    "timeout",
    "idle",
    "rss",
];

fn help() {
    for (name, number, what, _) in WORKLOADS {
        println!("{name:<20}{number:>8}  {what}");
    }
    println!("These also take --tls: {}", WITH_TLS.join(", "));
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(
        std::env::args()
            .skip(1)
            .filter(|argument| argument != "--bench" && argument != "--tls"),
    );
    let has_tls =
        *harness::TLS.get_or_init(|| std::env::args().any(|argument| argument == "--tls"));
    let name = arguments.first().map_or("help", String::as_str);
    harness::raise_descriptor_limit();
    if name == "--tasks" {
        tasks::run(&arguments[1..]);
        return ExitCode::SUCCESS;
    }
    let Some((run, number)) =
        choose(name, arguments.get(1)).filter(|_| !has_tls || WITH_TLS.contains(&name))
    else {
        help();
        return ExitCode::from(2);
    };
    run(number);
    ExitCode::SUCCESS
}

fn choose(wanted: &str, number: Option<&String>) -> Option<(fn(usize), usize)> {
    let (_, default, _, run) = WORKLOADS.into_iter().find(|(name, ..)| *name == wanted)?;
    match number {
        Some(text) => Some((run, text.parse().ok()?)),
        None => Some((run, default)),
    }
}
