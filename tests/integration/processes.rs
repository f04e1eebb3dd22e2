//! Faults that take real processes: kills, pauses, signals and the system's limits.

use std::net::TcpListener;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use coordination_service::Code::*;
use coordination_service::{Agent, Store};
use rustix::process::Signal;

use crate::support::process::*;
use crate::support::raw::{Raw, hello};
use crate::support::*;

fn joined<const N: usize>(address: std::net::SocketAddr, scripts: [&str; N]) -> [Running; N] {
    joined_with(address, scripts, &[])
}

fn joined_with<const N: usize>(
    address: std::net::SocketAddr,
    scripts: [&str; N],
    variables: &[(&str, &str)],
) -> [Running; N] {
    let mut actors: [_; N] =
        std::array::from_fn(|rank| start_actor_with(address, rank, scripts[rank], variables));
    actors
        .iter_mut()
        .for_each(|actor| drop(actor.expect("joined")));
    actors
}

fn cause_in(output: &str) -> &str {
    output.rsplit_once("with root cause: ").unwrap().1.trim()
}

#[test]
fn all_learn_the_same_cause_when_one_is_killed() {
    kill_one_of_four(false);
}

#[cfg(feature = "tls")]
#[test]
fn all_learn_the_same_cause_when_one_is_killed_with_tls() {
    kill_one_of_four(true);
}

fn kill_one_of_four(tls: bool) {
    let coordinator = serve(
        tasks(4)
            .token(TOKEN)
            .tls(tls)
            .heartbeat_timeout(LONG * 10)
            .reconnect_grace(ms(100)),
    );
    let [victim, others @ ..] = joined_with(
        coordinator.address(),
        ["work", "get never", "barrier b", "work"],
        &access(tls),
    );
    await_parked(&coordinator, 2);
    victim.signal(Signal::KILL);
    let cause = fails(
        coordinator.wait(),
        Unavailable,
        &["worker:0", &format!("pid {}", victim.child.id())],
    );
    for (actor, code) in others
        .into_iter()
        .zip(["Internal", "Internal", "Unavailable"])
    {
        has(
            &actor.finish(1),
            &[&format!("{code} with root cause: {cause}")],
        );
    }
}

#[test]
fn everyone_blames_the_task_that_reported_first() {
    let (server, address) = server("--tasks 6 --exit-when-done");
    let actors = joined(
        address,
        [
            "barrier b",
            "barrier b",
            "get k",
            "work",
            "work",
            "report disk full; work",
        ],
    );
    let last_line = server.finish(1).lines().last().unwrap().to_owned();
    has(
        &last_line,
        &["the job failed: DataLoss: worker:5", "disk full"],
    );
    actors
        .into_iter()
        .for_each(|actor| has(&last_line, &[cause_in(&actor.finish(1))]));
}

#[test]
fn a_panic_or_an_early_return_fails_the_others_at_once() {
    for (script, code, words) in [("panic", 101, "by a panic"), ("return", 1, "early return")] {
        let coordinator = serve(
            tasks(2)
                .heartbeat_timeout(LONG * 10)
                .reconnect_grace(LONG * 10),
        );
        let [waiting, failing] = joined(coordinator.address(), ["barrier b", script]);
        failing.finish(code);
        has(cause_in(&waiting.finish(1)), &["Aborted: worker:1", words]);
    }
}

/// Two tasks, of which the first hosts the coordinator.
fn hosted(scripts: [&str; 2]) -> [Running; 2] {
    // An address of its own keeps the port from being taken in between.
    let host = format!(
        "127.{}.{}.1",
        rand::random_range(1..255),
        rand::random::<u8>()
    );
    let address = TcpListener::bind((&*host, 0))
        .unwrap()
        .local_addr()
        .unwrap()
        .to_string();
    [0, 1].map(|rank| {
        let mut actor = actor_command(scripts[rank]);
        actor.envs([
            ("COORDINATOR_ADDRESS", &*address),
            ("COORDINATOR_EMBED", "1"),
            ("COORDINATOR_TASKS", "2"),
        ]);
        actor.env("COORDINATOR_TASK", rank.to_string());
        Running::start(actor)
    })
}

#[test]
fn a_host_that_finishes_early_waits_for_the_others() {
    let clusters =
        ["shutdown", "leave"].map(|ending| hosted([ending, "sleep 5000; set k; get k; shutdown"]));
    for output in clusters.into_iter().flatten().map(|actor| actor.finish(0)) {
        assert!(
            !output.contains("WARN") && !output.contains("ERROR"),
            "{output}"
        );
    }
}

#[test]
fn a_failing_host_lets_the_root_cause_out_before_it_exits() {
    let [host, other] = hosted(["barrier b; return", "barrier b; work"]);
    host.finish(1);
    has(
        cause_in(&other.finish(1)),
        &["Aborted: worker:0", "early return"],
    );
}

#[test]
fn a_hosted_coordinator_survives_its_agents_reset() {
    let alone = output(actor_command("report once; rejoin; barrier b; shutdown"), 0);
    has(
        &alone,
        &["joined as 0 of 1", "generation 2", "did shutdown"],
    );
}

#[test]
fn a_killed_coordinator_costs_each_agent_a_few_lines_and_one_cause() {
    let (server, address) = server("--tasks 17 --reconnect-grace 200ms");
    let own = thread::spawn(move || Agent::builder(address, 16).connect().unwrap());
    let (actors, own) = (joined(address, ["get never"; 16]), own.join().unwrap());
    server.signal(Signal::KILL);
    for output in actors.map(|actor| actor.finish(1)) {
        has(cause_in(&output), &["Unavailable", "refuses connections"]);
        assert_eq!(
            output.lines().filter(|line| line.starts_with('[')).count(),
            1,
            "{output}"
        );
    }
    let cause = root_cause(&own);
    let later = [
        own.store().set("k", "v"),
        own.wait_at_barrier("b", LONG),
        own.check(),
        own.shutdown(),
    ];
    later
        .iter()
        .for_each(|outcome| assert_eq!(outcome.as_ref().unwrap_err().root_cause(), Some(&cause)));
}

#[test]
fn a_pause_of_ones_own_is_not_anothers_silence() {
    let scenarios: [&[usize]; 3] = [&[0, 1, 2], &[1], &[0]];
    parallel(3, |scenario| {
        let (server, address) = server("--tasks 2 --heartbeat-timeout 1.5s");
        let [first, second] = joined(address, ["get go; barrier b; shutdown"; 2]);
        let status = |store: &Store| store.status().unwrap().to_json();
        eventually("both wait", || {
            status(&Store::connect(address).unwrap()).contains("\"parked_calls\":2")
        });
        let paused = Vec::from_iter(
            scenarios[scenario]
                .iter()
                .map(|which| [&server, &first, &second][*which]),
        );
        paused
            .iter()
            .for_each(|process| process.signal(Signal::STOP));
        thread::sleep(ms(3000));
        paused
            .iter()
            .for_each(|process| process.signal(Signal::CONT));
        if scenario == 0 {
            Store::connect(address).unwrap().set("go", "").unwrap();
        }
        for output in [first, second].map(|actor| actor.finish(i32::from(scenario > 0))) {
            has(
                &output,
                &[[
                    "did shutdown",
                    "root cause: Unavailable: worker:0",
                    "Unavailable with root cause: Unavailable: the coordinator",
                ][scenario]],
            );
        }
    });
}

#[test]
fn a_task_that_was_paused_while_it_waited_to_join_registers_again() {
    let coordinator = serve(tasks(2).heartbeat_timeout(ms(1000)));
    let paused = start_actor(coordinator.address(), 0, "shutdown");
    await_parked(&coordinator, 1);
    paused.signal(Signal::STOP);
    await_parked(&coordinator, 0);
    paused.signal(Signal::CONT);
    Agent::builder(coordinator.address(), 1)
        .connect_timeout(LONG)
        .connect()
        .unwrap()
        .shutdown()
        .unwrap();
    paused.finish(0);
}

#[test]
fn signals_neither_cut_a_wait_short_nor_prolong_it() {
    let coordinator = serve(tasks(1));
    let [mut actor] = joined(coordinator.address(), ["signals; get done; shutdown"]);
    let (target, is_over) = (
        number_after(&actor.expect("thread "), "thread "),
        AtomicBool::new(false),
    );
    let line = thread::scope(|scope| {
        // They go on until the wait ends, so a wait that each one restarted would never end.
        scope.spawn(|| {
            (0..6000)
                .take_while(|_| !is_over.load(SeqCst))
                .for_each(|_| (signal(target, Signal::USR1), thread::sleep(ms(10))).1)
        });
        let line = actor.expect(" after ");
        is_over.store(true, SeqCst);
        line
    });
    assert!(
        number_after(&line, "DeadlineExceeded after ") >= 2000,
        "{line}"
    );
    coordinator.store().set("done", "").unwrap();
    actor.finish(0);
}

#[test]
fn strangers_are_closed_and_the_barriers_go_on() {
    let (server, address) = server("--tasks 2 --handshake-timeout 500ms --exit-when-done");
    let (agents, is_over) = (
        join(2, |rank| Agent::builder(address, rank)),
        AtomicBool::new(false),
    );
    let wave = || {
        let openings: [&[u8]; 3] = [
            b"GET / HTTP/1.1\r\n\r\n",
            &[0xff; 8],
            &hello([2, 2], 1, None, None)[..20],
        ];
        let strangers = Vec::from_iter(
            openings
                .into_iter()
                .chain([&b""[..]; 200])
                .map(|bytes| Raw::send(address, bytes)),
        );
        strangers
            .into_iter()
            .for_each(|stranger| has(&stranger.until_closed(), &["handshake"]));
        eventually("their threads are gone", || server.usage("Threads:") < 12);
        server.usage("RssAnon:")
    };
    thread::scope(|scope| {
        let looping = scope.spawn(|| {
            parallel(2, |rank| {
                let is_last = || {
                    agents[rank].world().all_reduce(
                        "b",
                        &[i64::from(is_over.load(SeqCst))],
                        coordination_service::Reduction::Max,
                        LONG,
                    )
                };
                (1..)
                    .find(|_| (thread::sleep(ms(1)), is_last().unwrap() == [1]).1)
                    .unwrap()
            })
        });
        let (first, second) = (wave(), wave());
        is_over.store(true, SeqCst);
        assert!(looping.join().unwrap()[0] > 1);
        assert!(second < first + 2048, "{first} KiB grew to {second} KiB");
    });
    parallel(2, |rank| agents[rank].shutdown().unwrap());
    let log = server.finish(0);
    assert!((1..=10).contains(&log.matches("WARN").count()), "{log}");
}

#[test]
fn too_few_descriptors_are_an_error_at_the_start_unless_the_limit_can_be_raised() {
    has(
        &output(limited("-n 64", "serve --tasks 200 --bind 127.0.0.1:0"), 1),
        &["limit is 64", "need 408", "ulimit -n"],
    );
    listening(limited("-S -n 64", "serve --tasks 200 --bind 127.0.0.1:0"));
}

#[test]
fn running_out_of_descriptors_later_neither_kills_nor_spins() {
    use rustix::process::{Pid, Resource, Rlimit, prlimit};
    let (mut server, address) = server("--tasks 1");
    let agent = Agent::builder(address, 0).connect().unwrap();
    prlimit(
        Some(Pid::from_child(&server.child)),
        Resource::Nofile,
        Rlimit {
            current: Some(24),
            maximum: Some(24),
        },
    )
    .unwrap();
    let stores = Vec::from_iter(std::iter::from_fn(|| {
        Store::builder(address)
            .connect_timeout(ms(500))
            .connect()
            .ok()
    }));
    server.expect("cannot accept");
    let cpu_ticks = || {
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", server.child.id())).unwrap();
        stat.split(' ')
            .skip(13)
            .take(2)
            .map(|ticks| ticks.parse::<u64>().unwrap())
            .sum::<u64>()
    };
    let (_waiting, before) = (Raw::send(address, b""), cpu_ticks());
    fails(agent.store().get("never", ms(500)), DeadlineExceeded, &[]);
    assert!(cpu_ticks() - before < 10, "the accept loop spins");
    drop(stores);
    Store::connect(address)
        .unwrap()
        .set("k", "v")
        .and_then(|()| agent.shutdown())
        .unwrap();
}
