//! Past a limit, the caller gets an error that names it, and can carry on.

use std::io::Write;

use coordination_service::Code::*;
use coordination_service::{Agent, Limits, Store};

use crate::support::raw::{Raw, frame, text};
use crate::support::*;

fn limited(limits: Limits) -> (Served, Agent, Store) {
    let (coordinator, [agent]) = cluster_with(|builder| builder.limits(limits));
    let store = agent.store();
    (coordinator, agent, store)
}

#[test]
fn values_keys_and_names_have_limits() {
    let (coordinator, agent, store) = limited(Limits::default().value_bytes(1000).key_bytes(10));
    fails(
        store.set("k", [0; 1001]),
        ResourceExhausted,
        &["1001 bytes", "value_bytes"],
    );
    store.set("k", [0; 1000]).unwrap();
    fails(store.append("k", [0]), ResourceExhausted, &["value_bytes"]);
    fails(
        store.set("eleven.long", ""),
        ResourceExhausted,
        &["key_bytes"],
    );
    fails(
        agent.wait_at_barrier("eleven.long", LONG),
        ResourceExhausted,
        &["key_bytes"],
    );
    fails(
        agent.world().barrier("eleven.long", LONG),
        ResourceExhausted,
        &["key_bytes"],
    );
    fails(
        store.set("k".repeat(5 << 20), ""),
        ResourceExhausted,
        &["limit"],
    );
    fails(
        tasks(1)
            .limits(Limits::default().calls_in_flight(0))
            .bind("127.0.0.1:0"),
        InvalidArgument,
        &["calls_in_flight"],
    );

    // The coordinator does not rely on the client's own checks.
    let _control = Raw::welcomed(coordinator.address(), 7, None, None);
    let mut call = Raw::welcomed(coordinator.address(), 7, None, Some(0));
    let set = [&[0x20, 0], &text("k")[..]].concat();
    assert_eq!(
        call.request(1, &set, &[1; 200_000])[..2],
        [0x81, ResourceExhausted as u8]
    );
    assert_eq!(
        call.request(2, &[0x7f], &[])[..2],
        [0x81, Unimplemented as u8]
    );
    assert_eq!(
        call.request(3, &set[..4], &[])[..2],
        [0x81, InvalidArgument as u8]
    );
    assert_eq!(call.request(4, &set, b"fine"), [0x82]);
    call.0.write_all(&[0xff; 8]).unwrap();
    has(&call.until_closed(), &["malformed frame"]);
    assert_eq!(store.get("k", LONG).unwrap(), b"fine");
}

#[test]
fn a_full_store_refuses_writes_and_stops_nothing_else() {
    let (coordinator, agent, store) = limited(Limits::default().store_bytes(1 << 20));
    fails(
        store.set("large", vec![0; 2 << 20]),
        ResourceExhausted,
        &["1 MiB", "store_bytes"],
    );
    store.increment("n", 1).unwrap();
    for size in [100_000, 1000, 0] {
        let refusal = (0..).find_map(|index| {
            store
                .set(format!("fill/{size}/{index}"), vec![0; size])
                .err()
        });
        fails::<()>(Err(refusal.unwrap()), ResourceExhausted, &["store is full"]);
    }
    fails(store.push("q", [0; 1000]), ResourceExhausted, &[]);
    fails(
        agent.world().all_gather("x", [0; 1000], LONG),
        ResourceExhausted,
        &[],
    );
    agent
        .wait_at_barrier("b", LONG)
        .and_then(|()| agent.world().barrier("x", LONG))
        .unwrap();
    assert_eq!(store.increment("n", 1), Ok(2));
    assert_eq!(
        store.list("fill").unwrap().len() as u64,
        store.delete("fill").unwrap()
    );
    store
        .set("large", vec![0; 900_000])
        .and_then(|()| store.delete("large"))
        .unwrap();
    assert!(status(&coordinator)["store"]["bytes"].as_u64() < Some(1000));
}

#[test]
fn a_claimed_length_reserves_nothing() {
    let coordinator = serve_directly(tasks(1).limits(Limits::default().store_bytes(4 << 20)));
    let store = coordinator.store();
    let _control = Raw::welcomed(coordinator.address(), 7, None, None);
    let mut call = Raw::welcomed(coordinator.address(), 7, None, Some(0));
    let whole = frame(
        &[&[0, 0, 0, 0, 0, 0, 0, 1, 0x20, 0], &text("k")[..]].concat(),
        &vec![0; 4_000_000],
    );
    call.0.write_all(&whole[..70_000]).unwrap();
    eventually("its first bytes are charged", || {
        status(&coordinator)["store"]["bytes"] != 0
    });
    store.set("other", vec![0; 3 << 20]).unwrap();
}

#[test]
fn a_kept_reply_is_released_once_it_has_been_received() {
    let (coordinator, [agent]) = cluster_with(|builder| builder.heartbeat_timeout(ms(2000)));
    agent
        .store()
        .push("q", vec![0; 1 << 20])
        .and_then(|()| agent.store().pop("q", LONG))
        .unwrap();
    eventually("nothing is held", || {
        status(&coordinator)["store"]["bytes"] == 0
    });
}

#[test]
fn calls_in_flight_are_limited_but_shutdown_still_goes_through() {
    let (coordinator, agent, store) = limited(Limits::default().calls_in_flight(2));
    let gets = [0, 1].map(|_| store.start_get("never", LONG).unwrap());
    fails(
        store.set("k", "v"),
        ResourceExhausted,
        &["2 calls", "calls_in_flight"],
    );
    await_parked(&coordinator, 2);
    agent.shutdown().unwrap();
    gets.iter()
        .for_each(|get| drop(fails(get.wait(), Cancelled, &[])));
}

#[test]
fn a_watcher_that_falls_behind_is_told() {
    let (_coordinator, _agent, store) = limited(Limits::default().watch_bytes(2000));
    let watch = store.watch("n").unwrap();
    (0..500).for_each(|_| drop(store.increment("n", 1)));
    let mut events = Vec::from_iter(watch.events());
    fails(events.pop().unwrap(), ResourceExhausted, &["watch_bytes"]);
    for (count, event) in (1..).zip(events) {
        assert_eq!(
            event,
            Ok(coordination_service::WatchEvent::Set {
                key: "n".into(),
                value: format!("{count}").into()
            })
        );
    }
}

#[test]
fn strangers_cannot_take_the_tasks_connections() {
    fails(
        tasks(4)
            .limits(Limits::default().connections(9))
            .bind("127.0.0.1:0"),
        ResourceExhausted,
        &["need 16", "--max-connections"],
    );
    let coordinator = serve_directly(
        tasks(2)
            .limits(Limits::default().connections(16))
            .handshake_timeout(LONG * 10)
            .reconnect_grace(LONG),
    );
    let stores = Vec::from_iter(std::iter::from_fn(|| {
        Store::connect(coordinator.address()).ok()
    }));
    fails(
        Store::connect(coordinator.address()),
        ResourceExhausted,
        &["--max-connections"],
    );
    fails(
        stores[0].set("k", "v"),
        ResourceExhausted,
        &["--max-connections"],
    );
    let mut silent = Vec::from_iter((0..30).map(|_| Raw::send(coordinator.address(), b"")));
    let proxy = proxy::Proxy::to(coordinator.address());
    let agents = join(2, |rank| Agent::builder(proxy.address, rank));
    has(&silent.remove(0).until_closed(), &["too many connections"]);
    proxy.cut_all();
    parallel(2, |rank| {
        agents[rank]
            .run(|agent| agent.world().barrier("b", LONG))
            .unwrap()
    });
}
