//! A relay changes no outcome. `THROUGH_RELAY=1` also runs the library's other tests through one.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::{env, thread};

use coordination_service::{Agent, Code, Relay, Store};
use rustix::process::Signal;
use socket2::SockRef;

use crate::support::process::*;
use crate::support::*;

fn relay_at(bind: impl ToString, upstream: impl ToString) -> Relay {
    Relay::builder(Store::builder(upstream)).bind(bind).unwrap()
}

/// `serve` with two tasks, of which the first is in `shutdown` behind a relay.
fn shut_down_without_the_relay(
    options: &str,
    host: &str,
    then: impl FnOnce(Running, [SocketAddr; 2], Running),
) {
    let (server, upstream) = server(&format!(
        "-n 2 --exit-when-done --heartbeat-timeout 10m {options}"
    ));
    // No other test binds this address, so the port stays free.
    let relay = relay_at(format!("{host}:0"), upstream);
    let first = start_actor(relay.address(), 0, "shutdown");
    let last = Agent::builder(upstream, 1).connect().unwrap();
    let store = Store::connect(upstream).unwrap();
    eventually("the first task is in its shutdown", || {
        store.status().unwrap().parked_calls == 1
    });
    drop(store);
    relay.stop();
    last.shutdown().unwrap();
    then(server, [relay.address(), upstream], first);
}

#[test]
fn a_relay_that_restarts_during_the_last_shutdown_fails_nobody() {
    let scratch = Scratch::new();
    let mut options = vec![String::new()];
    options.extend(
        cfg!(feature = "state-dir").then(|| format!("--state-dir {}", scratch.path("state"))),
    );
    parallel(options.len(), |case| {
        shut_down_without_the_relay(
            &options[case],
            "127.78.17.1",
            |server, [address, upstream], task| {
                // Longer than a coordinator waits for a task that is connected.
                thread::sleep(ms(2500));
                let _relay = relay_at(address, upstream);
                has(&task.finish(0), &["did shutdown"]);
                server.finish(0);
            },
        )
    });
}

#[test]
fn a_signal_ends_the_wait_for_a_relay() {
    shut_down_without_the_relay("", "127.78.17.2", |server, _, _task| {
        server.signal(Signal::TERM);
        server.finish(0);
    });
}

#[cfg(feature = "state-dir")]
#[test]
fn a_section_does_not_count_a_short_outage_behind_stacked_relays() {
    let scratch = Scratch::new();
    let builder = || tasks(1).state_dir(scratch.path("state")).fsync(false);
    let first = builder().bind("127.78.17.3:0").unwrap();
    let rack = relay_at("127.0.0.1:0", first.address());
    let relay = relay_at("127.0.0.1:0", rack.address());
    let agent = Agent::builder(relay.address(), 0).connect().unwrap();
    let section = agent.section("step", ms(600));
    first.stop();
    // Shorter than a relay holds the hello of a new client.
    thread::sleep(ms(700));
    let _second = builder().bind(first.address()).unwrap();
    agent.store().set("key", "value").unwrap();
    drop(section);
    assert_eq!(agent.world().barrier("after", LONG), Ok(()));
    assert_eq!(agent.shutdown(), Ok(()));
}

#[test]
fn a_task_on_the_coordinators_host_learns_the_address_of_a_relay_there() {
    let inside = |script: &str| {
        let script = format!("ip link set lo up && ip addr add 10.99.0.1/32 dev lo && {script}");
        let mut inside = command(
            "unshare",
            &["--map-root-user", "--net", "sh", "-c", &script],
        );
        inside
            .arg(env::current_exe().unwrap())
            .env("OWN_IP", "10.99.0.1");
        inside
    };
    if !inside("true").output().is_ok_and(|it| it.status.success()) {
        return skip("no network namespace can be made");
    }
    let script = r#"exec "$0" --ignored --exact behind_relays::local_ips"#;
    has(&output(inside(script), 0), &["1 passed"]);
}

#[test]
#[ignore = "the test above runs it in a network namespace"]
fn local_ips() {
    let Ok(own_ip) = env::var("OWN_IP") else {
        return;
    };
    let relay_at = |bind: &str, upstream: &str| {
        let upstream = Store::builder(upstream).no_auth(true).tls(false);
        Relay::builder(upstream).bind(bind).unwrap()
    };
    for has_own_relay in [false, true] {
        let coordinator = serve_directly(tasks(3).no_auth(true).tls(false));
        let inner = relay_at("127.0.0.1:0", &coordinator.address().to_string());
        let outer = relay_at("0.0.0.0:0", &inner.address().to_string());
        let door = |ip: &str| format!("{ip}:{}", outer.address().port());
        let remote = has_own_relay.then(|| relay_at("127.0.0.1:0", &door(&own_ip)));
        let addresses = [
            coordinator.address().to_string(),
            door("127.0.0.1"),
            remote
                .as_ref()
                .map_or(door(&own_ip), |it| it.address().to_string()),
        ];
        for agent in join(3, |rank| {
            Agent::builder(&addresses[rank], rank)
                .no_auth(true)
                .tls(false)
        }) {
            assert_eq!(
                agent.local_ip().to_string(),
                own_ip,
                "rank {}",
                agent.rank()
            );
        }
    }
}

#[test]
fn a_value_past_a_relays_memory_is_refused_and_cuts_nothing() {
    let coordinator = serve_directly(tasks(1).heartbeat_timeout(LONG).http("127.0.0.1:0"));
    let options = format!(
        "relay --address {} --bind 127.0.0.1:0",
        coordinator.address()
    );
    let (_relay, address) = listening(limited("-d 65536", &options));
    let (own, store) = (coordinator.store(), Store::connect(address).unwrap());
    own.set("huge", vec![0; 70 << 20]).unwrap();
    let length = store.get("huge", LONG).map(|value| value.len());
    let words = ["70 MiB", "the relay's memory", "`ulimit -d` is 64 MiB"];
    fails(length, Code::ResourceExhausted, &words);
    let written = store.set("huge", vec![1; 70 << 20]);
    fails(written, Code::ResourceExhausted, &words[1..]);
    // Each fits, though not beside those that the relay would keep.
    for byte in 0..6 {
        own.set("large", vec![byte; 16 << 20]).unwrap();
        assert!(store.get("large", LONG).unwrap() == vec![byte; 16 << 20]);
    }
    let metrics = http(coordinator.http_address().unwrap(), "GET /metrics", "");
    has(&metrics, &["resumes_total 0\n"]);
}

/// With its backlog full, a listener drops calls as a host that is down does.
fn dead_address() -> (SocketAddr, impl Sized) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    SockRef::from(&listener).listen(0).unwrap();
    (address, (TcpStream::connect(address).unwrap(), listener))
}

#[test]
fn dead_addresses_do_not_keep_a_relay_from_its_coordinator() {
    let coordinator = serve_directly(tasks(1));
    // One by one, they would take half a minute.
    let dead = [(); 12].map(|()| dead_address());
    let list = String::from_iter(dead.iter().map(|(address, _)| format!("{address},")));
    let relay = relay_at("127.0.0.1:0", format!("{list}{}", coordinator.address()));
    let agent = Agent::builder(relay.address(), 0).connect_timeout(ms(10_000));
    assert_eq!(agent.connect().unwrap().shutdown(), Ok(()));
}
