//! Calls across cut and slow connections.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Instant;

use coordination_service::Code::*;
use coordination_service::{Agent, Coordinator, CoordinatorBuilder};

use crate::support::proxy::Proxy;
use crate::support::raw::{Raw, hello, text};
use crate::support::*;

fn proxied(builder: CoordinatorBuilder, count: usize) -> (Served, Proxy, Vec<Agent>) {
    let coordinator = serve(builder.tasks(count));
    let proxy = Proxy::to(coordinator.address());
    let agents = join(count, |rank| Agent::builder(proxy.address, rank));
    (coordinator, proxy, agents)
}

#[test]
fn calls_carry_on_across_cuts_and_a_write_counts_once() {
    let (coordinator, proxy, agents) = proxied(Coordinator::builder(), 2);
    let store = agents[0].store();
    let (get, barrier) = (
        store.start_get("k", LONG).unwrap(),
        agents[0].start_wait_at_barrier("b", LONG).unwrap(),
    );
    await_parked(&coordinator, 2);
    proxy.cut_all();
    agents[1]
        .wait_at_barrier("b", LONG)
        .and_then(|()| store.insert("k", "v"))
        .unwrap();
    assert_eq!((get.wait(), barrier.wait()), (Ok(b"v".into()), Ok(())));

    let losing_the_reply = |call: &dyn Fn()| {
        let cuts = proxy.cuts();
        proxy.faults.lose_next_reply.store(true, SeqCst);
        call();
        eventually("the cut is counted", || proxy.cuts() == cuts + 1);
    };
    losing_the_reply(&|| assert_eq!(store.increment("n", 1), Ok(1)));
    losing_the_reply(&|| assert_eq!(store.insert("once", ""), Ok(())));
    losing_the_reply(&|| assert_eq!(store.compare_and_swap("swap", None, "x"), Ok(None)));
    losing_the_reply(&|| assert_eq!(store.contains_all(["swap"]), Ok(true)));
    losing_the_reply(&|| assert_eq!(store.push("q", "item"), Ok(())));
    losing_the_reply(&|| assert_eq!(store.pop("q", LONG), Ok(b"item".into())));
    losing_the_reply(&|| assert_eq!(store.try_get("n"), Ok(Some(b"1".into()))));
    assert_eq!(store.queue_len("q"), Ok(0));
    parallel(2, |rank| agents[rank].shutdown().unwrap());
    coordinator.wait().unwrap();
}

#[test]
fn a_deadline_is_not_restarted_by_cuts() {
    let (_coordinator, proxy, agents) = proxied(Coordinator::builder(), 1);
    let (began, get) = (
        Instant::now(),
        agents[0].store().start_get("never", ms(400)).unwrap(),
    );
    // Were the deadline restarted by each resend, this would go on for ever.
    eventually("it times out", || {
        proxy.cut_all();
        get.receiver().recv_timeout(ms(100)).is_ok()
    });
    fails(get.wait(), DeadlineExceeded, &["400ms"]);
    assert!(began.elapsed() >= ms(400));
}

#[test]
fn a_cancel_survives_a_cut() {
    let (coordinator, proxy, agents) = proxied(Coordinator::builder(), 1);
    let pop = agents[0].store().start_pop("q", LONG).unwrap();
    await_parked(&coordinator, 1);
    proxy.silence(true);
    pop.cancel();
    proxy.cut_all();
    proxy.silence(false);
    fails(pop.wait(), Cancelled, &[]);
}

#[test]
fn a_resend_to_a_forgotten_client_is_unknown() {
    let coordinator = serve(tasks(1).reconnect_grace(ms(0)));
    let control = Raw::welcomed(coordinator.address(), 7, None, None);
    let mut call = Raw::welcomed(coordinator.address(), 7, None, Some(0));
    assert_eq!(
        call.request(1, &[&[0x20, 0], &text("k")[..]].concat(), b"v"),
        [0x82]
    );
    drop(control);
    call.until_closed();
    assert_eq!(
        Raw::proving(coordinator.address(), &hello([2, 2], 7, None, Some(0))).1[..2],
        [0x05, Unknown as u8]
    );
}

#[test]
fn heartbeats_go_on_beside_a_slow_value_and_a_blocked_callback() {
    let coordinator = serve(tasks(1).heartbeat_timeout(ms(1000)));
    let (proxy, (release, released)) = (
        Proxy::to(coordinator.address()),
        crossbeam_channel::bounded::<()>(0),
    );
    let agent = Agent::builder(proxy.address, 0)
        .on_error(move |_| _ = released.recv())
        .connect()
        .unwrap();
    agent
        .report_error(DataLoss, "blocks the callback")
        .and_then(|()| agent.reset())
        .and_then(|()| agent.connect())
        .unwrap();
    proxy.faults.slowness.store(1200, SeqCst);
    let (began, value) = (Instant::now(), vec![7; 64 << 20]);
    agent.store().set("large", &value).unwrap();
    assert!(
        began.elapsed() > ms(1000),
        "the proxy was not slow enough to prove anything"
    );
    assert!(coordinator.store().get("large", LONG).unwrap() == value);
    agent.shutdown().and_then(|()| coordinator.wait()).unwrap();
    drop(release);
}

#[test]
fn a_long_wait_and_a_short_silence_harm_nobody() {
    let (coordinator, proxy, agents) = proxied(
        Coordinator::builder()
            .heartbeat_timeout(ms(2000))
            .reconnect_grace(ms(300)),
        1,
    );
    let get = agents[0].store().start_get("never", ms(2500)).unwrap();
    await_parked(&coordinator, 1);
    proxy.silence(true);
    std::thread::sleep(ms(1050));
    proxy.silence(false);
    fails(get.wait(), DeadlineExceeded, &["2.5s"]);
    agents[0].shutdown().unwrap();
}
