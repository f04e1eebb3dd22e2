//! Jobs whose tasks come through relays.

use std::net::SocketAddr;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use coordination_service::{Agent, Code, Coordinator, Limits, Relay, Store, TaskState};

use crate::support::proxy::Proxy;
use crate::support::raw::{Raw, frame, hello, text};
use crate::support::*;

fn relay_at(bind: impl ToString, upstream: SocketAddr, host: &str) -> Relay {
    let builder = Relay::builder(Store::builder(upstream)).host_name(host);
    builder.bind(bind).unwrap()
}

pub fn relay_to(upstream: SocketAddr) -> Relay {
    relay_at("127.0.0.1:0", upstream, "node")
}

/// Two hosts in a rack, and one on its own. The rack's relay is last.
fn racked(coordinator: &Coordinator) -> [Relay; 4] {
    let rack = relay_at("127.0.0.1:0", coordinator.address(), "rack");
    let below = |host| relay_at("127.0.0.1:0", rack.address(), host);
    [
        below("a"),
        below("b"),
        relay_to(coordinator.address()),
        rack,
    ]
}

/// Each relay gets two tasks.
fn join_through(relays: &[Relay]) -> Vec<Agent> {
    join(2 * relays.len(), |rank| {
        Agent::builder(relays[rank / 2].address(), rank).host_name(format!("host{}", rank / 2))
    })
}

fn meet(agents: &[Agent]) {
    parallel(agents.len(), |rank| {
        agents[rank].world().barrier("meet", LONG).unwrap()
    });
}

#[test]
fn a_job_runs_through_stacked_relays_and_its_tasks_are_known_as_ever() {
    let coordinator = serve(tasks(8));
    let relays = racked(&coordinator);
    let agents = join_through(&relays);
    let large = vec![7; 3 << 20];
    parallel(8, |rank| {
        let (agent, world) = (&agents[rank], agents[rank].world());
        assert_eq!(agent.local_rank(), rank % 2);
        if rank == 5 {
            agent.store().set("large", &large).unwrap();
        }
        assert!(agent.store().get("large", LONG).unwrap() == large);
        let gathered = world
            .all_gather("all", vec![rank as u8; 1000], LONG)
            .unwrap();
        assert!((0..8).all(|rank| gathered[rank] == [rank as u8; 1000]));
        let _lock = agent.store().lock("one at a time", LONG).unwrap();
    });
    let status = coordinator.status();
    // Two links, with two lanes each.
    assert_eq!(status.connections, 4);
    let states = agents[0].task_states().unwrap();
    assert_eq!(states[3].host.as_deref(), Some("host1"));
    assert_eq!(states[3].pid, Some(std::process::id()));
    parallel(8, |rank| agents[rank].shutdown().unwrap());
    assert_eq!(coordinator.wait(), Ok(()));
}

fn with_connections(task_count: usize, connections: usize) -> Served {
    let limits = Limits::default().connections(connections);
    serve(tasks(task_count).limits(limits))
}

#[test]
fn relays_take_the_connections_that_were_set_aside_for_their_tasks() {
    let coordinator = with_connections(8, 24);
    let relays = [(); 4].map(|()| relay_to(coordinator.address()));
    meet(&join_through(&relays));
}

#[test]
fn a_direct_task_that_does_not_fit_is_told_why_at_once() {
    let coordinator = with_connections(300, 12);
    let _others =
        [(); 8].map(|()| Raw::welcomed(coordinator.address(), rand::random(), None, None));
    let refusal = Agent::builder(coordinator.address(), 0)
        .connect()
        .unwrap_err();
    has(
        &refusal.to_string(),
        &["300 tasks need 608", "--max-connections", "relays"],
    );
}

#[test]
fn a_stop_does_not_cut_short_a_reply_on_the_other_lane() {
    let coordinator = serve(tasks(1));
    let proxy = Proxy::to(coordinator.address());
    let rack = relay_to(proxy.address);
    let relay = relay_to(rack.address());
    let store = Store::connect(relay.address()).unwrap();
    proxy.faults.slowness.store(20_000, SeqCst);
    thread::scope(|scope| {
        let getter = scope.spawn(|| store.get("last", LONG).map(|value| value.len()));
        await_parked(&coordinator, 1);
        coordinator.store().set("last", vec![1; 512 << 10]).unwrap();
        coordinator.stop();
        assert_eq!(getter.join().unwrap(), Ok(512 << 10));
    });
}

#[test]
fn a_rack_that_loses_its_link_does_not_keep_a_slow_host_waiting() {
    let builder = tasks(1)
        .heartbeat_timeout(4 * LONG)
        .reconnect_grace(ms(250));
    let coordinator = serve(builder.http("127.0.0.1:0"));
    let above = Proxy::to(coordinator.address());
    let rack = relay_to(above.address);
    let below = Proxy::to(rack.address());
    let relay = relay_to(below.address);
    let store = Store::connect(relay.address()).unwrap();
    coordinator.store().set("large", vec![1; 32 << 20]).unwrap();
    below.faults.slowness.store(200_000, SeqCst);
    thread::scope(|scope| {
        let getter = scope.spawn(|| store.get("large", LONG).map(|value| value.len()));
        eventually("the value is on its way", || {
            below.faults.bytes.load(SeqCst) > 64 << 10
        });
        above.cut_all();
        eventually("the client is back", || {
            let metrics = http(coordinator.http_address().unwrap(), "GET /metrics", "");
            metrics.contains("resumes_total 1\n")
        });
        below.faults.slowness.store(0, SeqCst);
        assert_eq!(getter.join().unwrap(), Ok(32 << 20));
    });
}

#[test]
fn a_relay_that_dials_itself_says_so() {
    let proxy = Proxy::to(serve(tasks(1)).address());
    let relay = relay_to(proxy.address);
    proxy.retarget(relay.address());
    eventually("it has a refusal", || relay.refusal().is_some());
    has(relay.refusal().unwrap().message(), &["itself"]);
}

#[test]
fn an_arrival_is_not_held_for_a_neighbour_that_never_comes() {
    let coordinator = serve(tasks(2));
    let relays = [relay_to(coordinator.address())];
    let agents = join_through(&relays);
    let late = agents[0].world().barrier("alone", ms(50));
    fails(late, Code::DeadlineExceeded, &["worker:1"]);
}

#[test]
fn a_large_value_crosses_the_link_once_and_is_never_stale() {
    let coordinator = serve(tasks(1).heartbeat_timeout(LONG));
    let proxy = Proxy::to(coordinator.address());
    let relay = relay_to(proxy.address);
    let stores = [(); 8].map(|()| Store::connect(relay.address()).unwrap());
    let own = coordinator.store();
    own.set("model", vec![1; 1 << 20]).unwrap();
    for store in &stores {
        assert_eq!(store.get("model", LONG).unwrap().len(), 1 << 20);
    }
    assert!(proxy.faults.bytes.load(SeqCst) < 2 << 20);

    own.append("model", [2]).unwrap();
    assert_eq!(stores[0].get("model", LONG).unwrap().last(), Some(&2));
    // More values than the relay keeps, each of which may take the address of the one before.
    for byte in 3..12 {
        own.set("model", vec![byte; 1 << 16]).unwrap();
        assert!(stores[1].get("model", LONG).unwrap() == vec![byte; 1 << 16]);
    }
}

#[test]
fn a_value_that_takes_longer_than_the_heartbeat_timeout_fails_nobody() {
    let coordinator = serve(tasks(2).heartbeat_timeout(ms(2000)).http("127.0.0.1:0"));
    let proxy = Proxy::to(coordinator.address());
    let relays = [relay_to(proxy.address)];
    let agents = join_through(&relays);
    // Each connection passes 64 KiB in 20 ms, so the value takes 2.5 s each way.
    proxy.faults.slowness.store(20_000, SeqCst);
    let value = vec![1; 8 << 20];
    agents[0].store().set("large", &value).unwrap();
    assert!(agents[1].store().get("large", LONG).unwrap() == value);
    meet(&agents);
    let metrics = http(coordinator.http_address().unwrap(), "GET /metrics", "");
    has(&metrics, &["resumes_total 0\n"]);
}

#[test]
fn calls_count_once_across_cuts_of_the_link() {
    let coordinator = serve(tasks(4));
    let proxy = Proxy::to(coordinator.address());
    let rack = relay_to(proxy.address);
    let relays = [relay_to(rack.address()), rack];
    let agents = join_through(&relays);
    proxy.faults.cut_one_in.store(100, SeqCst);
    parallel(4, |rank| {
        for _ in 0..200 {
            agents[rank].store().increment("n", 1).unwrap();
            agents[rank].world().barrier("step", LONG).unwrap();
        }
    });
    assert!(proxy.cuts() > 5);
    assert_eq!(coordinator.store().get("n", LONG).unwrap(), b"800");
}

#[test]
fn a_relay_may_be_away_for_longer_than_the_reconnect_grace() {
    let coordinator = serve(tasks(8).reconnect_grace(ms(50)));
    let [a, b, own, rack] = racked(&coordinator);
    let relays = [a, b, own, rack];
    let agents = join_through(&relays);
    thread::scope(|scope| {
        let waiter = scope.spawn(|| agents[0].store().get("later", LONG));
        await_parked(&coordinator, 1);
        relays[2].stop();
        relays[3].stop();
        thread::sleep(ms(1200));
        let _again = [2, 3].map(|it| relay_at(relays[it].address(), coordinator.address(), "new"));
        agents[4].store().set("later", "now").unwrap();
        assert_eq!(waiter.join().unwrap().unwrap(), b"now");
        meet(&agents);
    });
}

#[test]
fn a_lost_host_is_one_failure_that_names_it() {
    for is_silent in [false, true] {
        let coordinator = serve(tasks(4).heartbeat_timeout(ms(1500)).recoverable("worker"));
        let rack = relay_to(coordinator.address());
        let proxy = Proxy::to(rack.address());
        let relays = [rack, relay_at("127.0.0.1:0", proxy.address, "n7")];
        let agents = join_through(&relays);
        match is_silent {
            true => proxy.silence(true),
            false => relays[1].stop(),
        }
        let states = || agents[0].task_states().unwrap();
        eventually("a task has failed", || {
            states()[2].state == TaskState::Error
        });
        let states = states();
        let words = "host n7 (worker:2-3) was lost: nothing has come from its relay for 1.5s";
        for state in &states[2..] {
            assert_eq!(state.error.as_ref().map(|it| it.message()), Some(words));
        }
        assert_eq!(states[1].state, TaskState::Connected);
    }
}

#[test]
fn a_lost_rack_is_named_in_the_status_and_to_its_tasks() {
    let coordinator = serve(tasks(2).heartbeat_timeout(ms(1500)));
    let rack = relay_at("127.0.0.1:0", coordinator.address(), "rack3");
    let rack_address = rack.address();
    let relays = [relay_to(rack_address)];
    let agents = join_through(&relays);
    rack.stop();
    eventually("the status names the relay", || {
        let status = coordinator.status().to_string();
        status.contains("cut off with the relay on rack3")
    });
    has(
        root_cause(&agents[0]).message(),
        &[&rack_address.to_string()],
    );
}

#[test]
fn a_silent_coordinator_is_named_and_not_the_relay() {
    let coordinator = serve(tasks(4).heartbeat_timeout(ms(1500)));
    let proxy = Proxy::to(coordinator.address());
    let rack = relay_to(proxy.address);
    let relays = [relay_to(rack.address()), rack];
    let agents = join_through(&relays);
    proxy.silence(true);
    for agent in &agents {
        let words = format!("the coordinator at {} was silent for 1.5s", proxy.address);
        fails(
            Err::<(), _>(root_cause(agent)),
            Code::Unavailable,
            &[&words],
        );
    }
}

#[test]
fn a_stop_reaches_the_tasks_with_its_root_cause() {
    let coordinator = serve(tasks(8));
    let relays = racked(&coordinator);
    let agents = join_through(&relays);
    coordinator.abort("enough");
    coordinator.stop();
    for agent in &agents {
        has(root_cause(agent).message(), &["aborted: enough"]);
    }
}

#[test]
fn a_relay_waits_for_its_coordinator_and_serves_the_next() {
    // It refuses connections, and no other test can take its port.
    let deaf = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    let loopback = std::net::SocketAddr::from(([127, 0, 0, 1], 0));
    deaf.bind(&loopback.into()).unwrap();
    let proxy = Proxy::to(deaf.local_addr().unwrap().as_socket().unwrap());
    let relay = relay_to(proxy.address);
    let early = Store::builder(relay.address())
        .connect_timeout(ms(1500))
        .connect();
    let words = format!(
        "its relay cannot reach the coordinator at {}",
        proxy.address
    );
    fails(early, Code::DeadlineExceeded, &[&words]);
    assert_eq!(relay.refusal(), None);
    for _ in 0..2 {
        let coordinator = serve(tasks(1));
        proxy.retarget(coordinator.address());
        let agent = Agent::builder(relay.address(), 0).connect().unwrap();
        assert_eq!(agent.shutdown(), Ok(()));
    }
}

#[test]
fn refusals_come_through_with_their_causes() {
    let coordinator = serve(tasks(1).token(TOKEN).run_id("ours"));
    let upstream = |token| Store::builder(coordinator.address()).token(token);
    let relay = Relay::builder(upstream(TOKEN)).bind("127.0.0.1:0").unwrap();
    let task = |index| Agent::builder(relay.address(), index).run_id("ours");
    fails(
        task(0).no_auth(true).connect(),
        Code::Unauthenticated,
        &["needs a token"],
    );
    fails(
        task(0).token("x").connect(),
        Code::Unauthenticated,
        &["token"],
    );
    fails(
        task(1).token(TOKEN).connect(),
        Code::InvalidArgument,
        &["worker:1"],
    );
    let stranger = task(0).token(TOKEN).run_id("theirs").connect();
    fails(stranger, Code::InvalidArgument, &["run id"]);

    let wrong = Relay::builder(upstream("wrong"))
        .bind("127.0.0.1:0")
        .unwrap();
    let refused = Store::builder(wrong.address()).token("wrong").connect();
    fails(refused, Code::Unauthenticated, &["its relay", "token"]);
    assert_eq!(wrong.refusal().unwrap().code(), Code::Unauthenticated);
    let open = Relay::builder(upstream("short")).bind("0.0.0.0:0");
    fails(open, Code::InvalidArgument, &["at least 32"]);
}

/// Its welcomes carry no proof.
fn open_relay_to(upstream: SocketAddr) -> Relay {
    let builder = Relay::builder(Store::builder(upstream)).no_auth(true);
    builder.bind("127.0.0.1:0").unwrap()
}

#[test]
fn a_task_and_any_other_client_are_told_to_outlast_a_restart() {
    let coordinator = serve(tasks(1).no_auth(true));
    let relay = open_relay_to(coordinator.address());
    // The range is the one that release 0.2.0 offers.
    let mut control = Raw::send(relay.address(), &hello([1, 2], 7, Some(0), None));
    let welcome = control.receive();
    // The tag, no proof and the version; and at the end, the recovery timeout and the mark of a relay.
    assert_eq!(welcome[..4], [0x04, 0, 0, 2]);
    assert_eq!(
        welcome[56..],
        [&15_000_000u64.to_be_bytes()[..], &[1]].concat()
    );
    let mut calls = Raw::welcomed(relay.address(), 7, Some(0), Some(0));
    assert_eq!(calls.request(1, &raw::join(), &[])[0], 0x87);
    let status_as_text = calls.request(2, &[0x40, 0], &[]);
    assert!(status_as_text.starts_with(b"\x82generation 1"));

    // A client that is no task gets a longer reconnect grace, and no recovery timeout.
    let welcome = Raw::send(relay.address(), &hello([2, 2], 8, None, None)).receive();
    assert_eq!(welcome[28..36], 10_000_000u64.to_be_bytes());
    assert_eq!(welcome[56..], [0, 0, 0, 0, 0, 0, 0, 0, 1]);
}

#[test]
fn a_client_that_ignores_a_verdict_does_not_hold_up_a_stop() {
    let coordinator = serve(tasks(1).heartbeat_timeout(ms(1000)).no_auth(true));
    let proxy = Proxy::to(coordinator.address());
    let rack = open_relay_to(proxy.address);
    let relay = open_relay_to(rack.address());
    let first = hello([2, 2], 7, Some(0), None);
    let (mut control, mut welcome) = (None, Vec::new());
    let mut dial = |hello: &[u8]| {
        eventually("it is welcomed", || {
            welcome = control.insert(Raw::send(relay.address(), hello)).receive();
            welcome[0] == 0x04
        });
        welcome.clone()
    };
    let session = dial(&first)[4..20].to_vec();
    proxy.silence(true);
    // In place of the attempt number and of the absent session.
    let fields = &first[8..first.len() - 9];
    let resume = [fields, &2u64.to_be_bytes(), &[1], &session].concat();
    assert_eq!(dial(&frame(&resume, &[])).len(), 65);
    relay.stop();
    assert_eq!(control.unwrap().until_closed(), "");
}

fn raw_link(coordinator: &Coordinator, id: u64) -> Raw {
    Raw::welcomed(coordinator.address(), id, None, Some(u32::MAX))
}

#[test]
fn a_relay_that_reports_the_end_of_a_forgotten_client_is_told_to_forget_it() {
    let (coordinator, [agent]) = cluster();
    let client = 7u64.to_be_bytes();
    let control = [client, 1u64.to_be_bytes()].concat();
    let ended = [&[0x65], &control[..], &[1]].concat();
    let lost = [&[0x66], &text("n1")[..], &[0; 8], &[0, 0, 0, 1], &control].concat();
    for (id, message) in (1..).zip([ended, lost]) {
        let mut link = raw_link(&coordinator, id);
        std::io::Write::write_all(&mut link.0, &frame(&message, &[])).unwrap();
        assert_eq!(link.receive(), [&[0x76], &client[..]].concat());
    }
    assert_eq!(agent.shutdown(), Ok(()));
}

#[test]
fn a_link_that_talks_nonsense_harms_only_itself() {
    let (coordinator, [agent]) = cluster();
    let caller = [&agent.incarnation().to_be_bytes()[..], &[0; 4], &[9; 8]].concat();
    let requests = |count: u32| {
        let callers = caller.repeat(count as usize);
        frame(
            &[&[0x64], &count.to_be_bytes()[..], &callers, &[0]].concat(),
            &[],
        )
    };
    let write = frame(&[&[0; 8][..], &[0x20, 0], &text("k")].concat(), b"v");
    // It speaks for a client that does not come through it.
    let mut stranger = raw_link(&coordinator, 1);
    std::io::Write::write_all(&mut stranger.0, &[requests(1), write.clone()].concat()).unwrap();
    assert_eq!(stranger.receive()[0], 0x76);
    for (id, nonsense) in (2..).zip([[requests(2), write].concat(), frame(&[0x6f], &[])]) {
        let mut link = raw_link(&coordinator, id);
        std::io::Write::write_all(&mut link.0, &nonsense).unwrap();
        link.until_closed();
    }
    assert_eq!(agent.store().try_get("k"), Ok(None));
    assert_eq!(agent.shutdown(), Ok(()));
}

#[cfg(feature = "cli")]
mod processes {
    use rustix::process::Signal;

    use super::*;
    use crate::support::process::*;

    fn relay_process(options: &str, tls: bool) -> (Running, SocketAddr) {
        let mut command = coordinator(&format!("relay {options}"));
        command.envs(access(tls));
        listening(command)
    }

    fn serve_process(options: &str, tls: bool) -> (Running, SocketAddr) {
        let mut command = coordinator(&format!("serve {options}"));
        command.envs(access(tls));
        listening(command)
    }

    #[test]
    fn a_killed_relay_fails_nobody_and_a_killed_task_is_named() {
        let tls = cfg!(feature = "tls");
        let (_server, upstream) = serve_process("--bind 127.0.0.1:0 -n 2", tls);
        let options = |bind: &str| format!("--address {upstream} --bind {bind}");
        let (relay, address) = relay_process(&options("127.0.0.1:0"), tls);
        let mut victim = start_actor_with(address, 1, "barrier a; work", &access(tls));
        let agent = Agent::builder(address, 0).token(TOKEN).tls(tls);
        let agent = agent.connect().unwrap();
        drop(relay);
        thread::sleep(ms(1500));
        let (relay, _) = relay_process(&options(&address.to_string()), tls);
        agent.world().barrier("a", LONG).unwrap();
        victim.expect("did barrier a");

        victim.signal(Signal::KILL);
        let pid = format!("pid {}", victim.child.id());
        has(
            root_cause(&agent).message(),
            &["worker:1", &pid, "closed its connection"],
        );
        relay.signal(Signal::TERM);
        relay.finish(0);
    }

    #[test]
    fn a_killed_coordinator_is_noticed_by_its_refusals() {
        let (server, upstream) = server("-n 4");
        let rack = relay_to(upstream);
        let relays = [relay_to(rack.address()), rack];
        let agents = join_through(&relays);
        drop(server);
        for agent in &agents {
            let words = format!("the coordinator at {upstream} refuses connections");
            has(root_cause(agent).message(), &[&words]);
        }
    }

    #[cfg(feature = "state-dir")]
    #[test]
    fn a_standby_takes_over_behind_a_relay() {
        let scratch = Scratch::new();
        let options = format!("-n 2 --state-dir {} --no-fsync", scratch.path("state"));
        let (first, address) = server(&options);
        let spare = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        // Another address of loopback, so that no other test can take the port meanwhile.
        let next = format!("127.0.0.2:{}", spare.local_addr().unwrap().port());
        let _standby = Running::start(coordinator(&format!(
            "serve {options} --standby --bind {next}"
        )));
        let upstream = Store::builder(format!("{address},{next}"));
        let relays = [Relay::builder(upstream).bind("127.0.0.1:0").unwrap()];
        let agents = join_through(&relays);
        assert_eq!(agents[0].store().increment("n", 1), Ok(1));
        thread::scope(|scope| {
            let waiter = scope.spawn(|| agents[1].world().barrier("across", LONG));
            drop(first);
            assert_eq!(agents[0].store().increment("n", 1), Ok(2));
            assert_eq!(agents[0].world().barrier("across", LONG), Ok(()));
            assert_eq!(waiter.join().unwrap(), Ok(()));
        });
    }

    #[test]
    fn a_host_comes_back_after_a_long_absence_of_its_racks_relay() {
        let host = |name: &str, options: &str| {
            let mut run = coordinator(&format!("run -n 1 {options} -- sh -c"));
            run.arg("echo at work; exec sleep 60");
            run.env("COORDINATOR_HOST", name);
            run
        };
        let job = "--nodes 2 --bind 127.0.0.1:0 --heartbeat-timeout 2s --max-restarts 1";
        let (mut first, upstream) = listening(host("a", job));
        // No other test binds this address, so the port stays free.
        let rack = relay_at("127.78.16.1:0", upstream, "rack3");
        let address = rack.address();
        let mut second = Running::start(host("b", &format!("--join {address}")));
        second.expect("at work");
        drop(rack);
        first.expect("host b was lost: it came through the relay on rack3");
        let words = second.expect("tries to join again");
        has(&words, &[&format!("the relay at {address}")]);
        let _rack = relay_at(address, upstream, "rack3");
        second.expect("at work");
    }

    #[test]
    fn the_command_ends_at_a_refusal_that_will_not_pass() {
        let (_server, upstream) = serve_process("--bind 127.0.0.1:0 -n 1", false);
        let relay = coordinator(&format!("relay --address {upstream} --bind 127.0.0.1:0"));
        has(&output(relay, 1), &["not the coordinator's"]);
    }

    #[test]
    fn a_coordinator_takes_relays_for_more_tasks_than_have_threads() {
        let (_server, upstream) = serve_process("--bind 127.0.0.1:0 -n 1000000", false);
        let relay = Relay::builder(Store::builder(upstream).token(TOKEN));
        let relay = relay.bind("127.0.0.1:0").unwrap();
        let store = Store::builder(relay.address()).token(TOKEN);
        assert_eq!(store.connect().unwrap().increment("key", 1), Ok(1));
    }
}
