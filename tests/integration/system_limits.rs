//! A coordinator under the system's limits on memory and threads: it refuses or succeeds, and stays alive.

use std::net::SocketAddr;
use std::os::unix::process::CommandExt;
use std::process::Command;

use coordination_service::{Agent, Code, Result, Store};

use crate::support::process::{BINARY, Running, Scratch, command, limited, listening, output};
use crate::support::{LONG, fails, has, ms, parallel};

const MIB: usize = 1 << 20;
const UNPRIVILEGED: u32 = 65_534;

/// With `arenas` above 1, the allocator behaves as it does in a program that hosts the coordinator.
fn server(ulimit: &str, arenas: Option<&str>, options: &str) -> (Running, SocketAddr) {
    let mut serve = limited(ulimit, &format!("serve -n 1 --bind 127.0.0.1:0 {options}"));
    serve.envs(arenas.map(|count| ("MALLOC_ARENA_MAX", count)));
    listening(serve)
}

/// Whether a call succeeded. If not, it must have been refused.
#[track_caller]
fn fits<T>(result: Result<T>) -> bool {
    if let Err(error) = &result {
        assert_eq!(error.code(), Code::ResourceExhausted, "{error}");
    }
    result.is_ok()
}

#[track_caller]
fn still_serves(address: SocketAddr) {
    let agent = Agent::builder(address, 0)
        .connect_timeout(ms(5000))
        .connect()
        .unwrap();
    agent.store().set("small", "value").unwrap();
    agent.world().barrier("alive", LONG).unwrap();
    agent.shutdown().unwrap();
}

/// Four clients in turn write 60 MB, and delete 99 values in 100. Returns the first refusal.
fn fragment(address: SocketAddr) -> Result<()> {
    let stores = [(); 4].map(|()| Store::connect(address).unwrap());
    let mut outcome = Ok(());
    for (writer, store) in stores.iter().enumerate() {
        for index in 0..1200 {
            let directory = if index % 100 == 0 { "kept" } else { "dropped" };
            let written = store.set(format!("{directory}/{writer}/{index}"), [7; 50_000]);
            if !fits(written.clone()) {
                outcome = outcome.and(written);
                break;
            }
        }
        store.delete("dropped").unwrap();
    }
    outcome
}

#[test]
fn serve_uses_the_gaps_that_deleted_values_leave() {
    let (_server, address) = server("-d 131072", None, "--max-store 80MiB");
    fragment(address).unwrap();
    still_serves(address);
}

#[test]
fn gaps_that_cannot_be_used_lead_to_a_refusal_that_names_the_limit() {
    let (_server, address) = server("-d 131072", Some("16"), "--max-store 80MiB");
    let words = ["memory has run out", "`ulimit -d` is 128 MiB"];
    fails(fragment(address), Code::ResourceExhausted, &words);
    still_serves(address);
}

#[test]
fn arenas_do_not_take_the_stores_addresses() {
    let (_server, address) = server("-v 524288", None, "");
    let stores = parallel(12, |index| {
        let store = Store::connect(address).unwrap();
        store
            .set(format!("key{index}"), "")
            .map(|()| store)
            .unwrap()
    });
    stores[0].set("large", vec![1; 150 * MIB]).unwrap();
}

#[test]
fn a_launchers_threads_share_one_arena_and_its_tasks_are_left_alone() {
    let script = "echo setting: ${MALLOC_ARENA_MAX-none}; exec sleep 600";
    let mut run = Running::start(command(
        BINARY,
        &["run", "-n", "4", "--", "sh", "-c", script],
    ));
    (0..4).for_each(|_| _ = run.expect("setting: none"));
    // Each further arena takes 64 MiB of addresses, and even one core allows eight.
    assert!(
        run.usage("VmSize:") < 256 << 10,
        "{} KiB",
        run.usage("VmSize:")
    );
}

#[test]
fn a_store_that_is_set_past_the_memory_limit_blames_the_memory() {
    for (ulimit, name) in [("-d 65536", "`ulimit -d`"), ("-v 131072", "`ulimit -v`")] {
        let (_server, address) = server(ulimit, None, "--max-store 1GiB");
        let store = Store::connect(address).unwrap();
        let words = ["memory has run out", name];
        fails(
            store.set("large", vec![1; 140 * MIB]),
            Code::ResourceExhausted,
            &words,
        );
        for _ in 0..2 {
            let written =
                (0..).take_while(|index| fits(store.set(format!("d/{index}"), [1; 50_000])));
            assert!(written.count() > 500);
            store
                .set(format!("pin/{}", rand::random::<u64>()), [1; 2000])
                .unwrap();
            store.delete("d").unwrap();
        }
        still_serves(address);
    }
}

#[test]
fn the_stores_default_limit_follows_the_memory_limit() {
    let (_server, address) = server("-d 65536", None, "");
    let store = Store::connect(address).unwrap();
    let words = ["limit of 40 MiB", "--max-store"];
    fails(
        store.set("large", vec![1; 41 * MIB]),
        Code::ResourceExhausted,
        &words,
    );
    store.set("large", vec![1; 39 * MIB]).unwrap();
}

#[test]
fn a_list_of_short_keys_is_charged_before_it_is_decoded() {
    let (_server, address) = server("-d 65536", None, "--max-store 40MiB");
    let store = Store::connect(address).unwrap();
    store.set("large", vec![1; 36 * MIB]).unwrap();
    store.set("k", "").unwrap();
    assert!(!fits(store.get_many(vec!["k"; 800_000], LONG)));
    assert!(!fits(store.contains_all(vec!["k"; 800_000])));
    assert_eq!(store.get_many(vec!["k"; 5000], LONG).unwrap().len(), 5000);
    still_serves(address);
}

#[test]
fn a_byte_is_appended_to_a_value_of_half_the_memory() {
    let (_server, address) = server("-d 65536", None, "--max-store 40MiB");
    let store = Store::connect(address).unwrap();
    store.set("large", vec![1; 32 * MIB]).unwrap();
    store.append("large", "x").unwrap();
    still_serves(address);
}

#[test]
fn idle_watchers_of_a_busy_key_do_not_fill_the_memory() {
    let (_server, address) = server("-d 131072", None, "--max-store 80MiB");
    let store = Store::connect(address).unwrap();
    let _watches = Vec::from_iter((0..50).map(|_| store.watch("k").unwrap()));
    for _ in 0..16 {
        store.set_many(vec![("k", "v"); 5000]).unwrap();
    }
    still_serves(address);
}

/// The binary under `ulimit -u`, as a user who is bound by it. Root is not.
fn with_threads(limit: &str, scratch: &Scratch, tasks: usize) -> Command {
    let script = format!("ulimit -u {limit} && exec \"$0\" serve --bind 127.0.0.1:0 -n {tasks}");
    if !rustix::process::getuid().is_root() {
        return command("bash", &["-c", &script, BINARY]);
    }
    // Another process writes the copy, since a descriptor that a forked test inherits would keep it busy.
    let copy = scratch.path("coordinator");
    output(command("install", &["-m", "755", BINARY, &copy]), 0);
    let mut serve = command("bash", &["-c", &script, &copy]);
    serve.uid(UNPRIVILEGED).gid(UNPRIVILEGED);
    serve.env("COORDINATOR_TOKEN", crate::support::default_token());
    serve
}

#[test]
fn too_few_threads_stop_the_coordinator_at_its_start() {
    let said = output(with_threads("8", &Scratch::new(), 12), 1);
    has(&said, &["12 tasks need 27 threads", "`ulimit -u` is 8"]);
    if rustix::process::getuid().is_root() {
        let script = "ulimit -u 8 && exec \"$0\" serve --bind 127.0.0.1:0 -n 12";
        listening(command("bash", &["-c", script, BINARY]));
    }
}

#[test]
fn a_thread_that_cannot_start_is_blamed_on_its_limit() {
    let scratch = Scratch::new();
    let (server, address) = listening(with_threads("hard", &scratch, 1));
    let mut lower = command(
        "prlimit",
        &["--nproc=1", "--pid", &server.child.id().to_string()],
    );
    if rustix::process::getuid().is_root() {
        lower.uid(UNPRIVILEGED).gid(UNPRIVILEGED);
    }
    output(lower, 0);
    let mut admitted = Vec::new();
    let refusal = loop {
        assert!(admitted.len() < 3, "threads still start");
        match Store::builder(address).connect_timeout(ms(1500)).connect() {
            Ok(store) => admitted.push(store),
            Err(refusal) => break refusal.to_string(),
        }
    };
    has(&refusal, &["no thread", "`ulimit -u` is 1"]);
    assert!(!refusal.contains("--max-connections"), "{refusal}");
}
