//! Locks, through the library.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use coordination_service::{Code, Limits, Store, interruptible};

use crate::support::proxy::Proxy;
use crate::support::*;

fn client(coordinator: &Served) -> Store {
    Store::builder(coordinator.address()).connect().unwrap()
}

#[test]
fn waiters_get_a_lock_in_order_and_the_status_names_its_holder() {
    let (coordinator, [a, b, c]) = cluster();
    let first = a.store().scoped("jobs").lock("log", LONG).unwrap();
    a.store().set("jobs/log", "a key").unwrap();
    assert_eq!(b.store().delete("jobs").unwrap(), 1);
    let held = "for the lock \"jobs/log\" (held by worker:0 on host";
    fails(
        b.store().lock("/jobs/log", ms(10)),
        Code::DeadlineExceeded,
        &[held],
    );
    thread::scope(|scope| {
        let second = scope.spawn(|| c.store().lock("jobs/log", LONG).unwrap());
        await_parked(&coordinator, 1);
        let third = scope.spawn(|| b.store().lock("jobs/log", LONG).unwrap());
        await_parked(&coordinator, 2);
        has(&coordinator.store().status().unwrap().to_string(), &[held]);
        let fence = first.fence();
        assert!(fence < 1 << 53);
        first.check().unwrap();
        drop(first);
        let second = second.join().unwrap();
        assert_eq!(status(&coordinator)["parked_calls"], 1);
        assert_eq!(second.fence(), fence + 1);
        drop(second);
        assert_eq!(third.join().unwrap().fence(), fence + 2);
    });
    // A drop has been confirmed by the time that it returns.
    for agent in [&a, &b].repeat(50) {
        drop(agent.store().lock("jobs/log", Duration::ZERO).unwrap());
    }
}

#[test]
fn cuts_timeouts_and_interrupts_neither_share_a_lock_nor_leak_it() {
    let coordinator = serve(tasks(1));
    let proxy = Proxy::to(coordinator.address());
    let (is_held, last_fence) = (AtomicBool::new(false), AtomicU64::new(0));
    let stores = parallel(4, |rank| {
        let store = Store::builder(proxy.address).connect().unwrap();
        for turn in 0..20 {
            let is_impatient = rank == 0;
            let timeout = if rank == 1 { ms(turn) } else { LONG };
            let outcome = interruptible(move || is_impatient, || store.lock("l", timeout));
            if rank == 2 {
                proxy.reset_all();
            }
            match outcome {
                Ok(guard) => {
                    assert!(!is_held.swap(true, SeqCst));
                    assert!(last_fence.swap(guard.fence(), SeqCst) < guard.fence());
                    thread::sleep(ms(8));
                    is_held.store(false, SeqCst);
                }
                Err(error) if rank == 0 => assert_eq!(error.code(), Code::Cancelled),
                Err(error) => assert_eq!((rank, error.code()), (1, Code::DeadlineExceeded)),
            }
        }
        store
    });
    drop(client(&coordinator).lock("l", LONG).unwrap());
    drop(stores);
}

#[test]
fn a_holder_that_is_cut_off_stops_trusting_before_the_next_gets_the_lock() {
    let builder = tasks(1)
        .heartbeat_timeout(ms(2000))
        .reconnect_grace(ms(100));
    let coordinator = serve(builder);
    let proxy = Proxy::to(coordinator.address());
    let store = Store::builder(proxy.address).connect().unwrap();
    let guard = store.lock("leader", LONG).unwrap();
    assert!(guard.check().unwrap() <= ms(1500));
    // The coordinator sees a close, and gives the holder up after the grace.
    proxy.silence(true);
    proxy.cut_all();
    let next = client(&coordinator).lock("leader", LONG).unwrap();
    fails(
        guard.check(),
        Code::Aborted,
        &["the lock \"leader\" was lost"],
    );
    assert!(next.fence() > guard.fence());
    proxy.silence(false);
    drop(guard);
    next.check().unwrap();
}

#[test]
fn a_lock_that_is_dropped_in_an_outage_is_released_after_it() {
    let coordinator = serve(
        tasks(1)
            .heartbeat_timeout(ms(4000))
            .reconnect_grace(ms(250)),
    );
    let proxy = Proxy::to(coordinator.address());
    let store = Store::builder(proxy.address).connect().unwrap();
    let [dropped, kept] = ["dropped", "kept"].map(|name| store.lock(name, LONG).unwrap());
    proxy.silence(true);
    drop(dropped);
    let other = client(&coordinator);
    fails(
        other.lock("dropped", ms(0)),
        Code::DeadlineExceeded,
        &["a client on host"],
    );
    proxy.silence(false);
    proxy.reset_all();
    drop(other.lock("dropped", LONG).unwrap());
    kept.check().unwrap();
}

#[test]
fn heartbeats_keep_a_lock_for_longer_than_one_lease() {
    let coordinator = serve(tasks(1).heartbeat_timeout(ms(1200)));
    // The guard alone keeps the store's session open.
    let guard = client(&coordinator).lock("l", LONG).unwrap();
    let began = Instant::now();
    while began.elapsed() < ms(1500) {
        guard.check().unwrap();
        thread::sleep(ms(10));
    }
    fails(
        client(&coordinator).lock("l", ms(0)),
        Code::DeadlineExceeded,
        &[],
    );
}

#[test]
fn a_shutdown_gives_locks_up_and_a_failure_ends_their_trust() {
    let (coordinator, [a, b]) = cluster();
    let guard = a.store().lock("l", LONG).unwrap();
    thread::scope(|scope| {
        let shutdown = scope.spawn(|| a.shutdown());
        let next = b.store().lock("l", LONG).unwrap();
        fails(guard.check(), Code::Aborted, &["shut down"]);
        coordinator.store().abort("enough").unwrap();
        let cause = root_cause(&b);
        assert_eq!(next.check().unwrap_err().root_cause(), Some(&cause));
        fails(
            b.store().lock("other", LONG),
            Code::FailedPrecondition,
            &["enough"],
        );
        shutdown.join().unwrap().unwrap_err();
        drop(next);
    });
    drop(client(&coordinator).lock("l", LONG).unwrap());
}

#[test]
fn fences_rise_from_one_coordinator_to_the_next() {
    let [earlier, later] = [(); 2].map(|()| {
        let coordinator = serve(tasks(1));
        coordinator.store().lock("l", LONG).unwrap().fence()
    });
    assert!(earlier < later);
}

#[test]
fn locks_are_bounded_for_each_client_and_by_the_store() {
    let coordinator = serve(tasks(1).limits(Limits::default().store_bytes(1 << 20)));
    let store = client(&coordinator);
    fails(store.lock("/", LONG), Code::InvalidArgument, &["empty"]);
    let lock = |number: usize, width| store.lock(format!("{number:width$}"), LONG);
    let guards = Vec::from_iter((0..1024).map(|number| lock(number, 1).unwrap()));
    fails(lock(1024, 1), Code::ResourceExhausted, &["1024 locks"]);
    drop(guards);
    let guards = Vec::from_iter((0..1024).map_while(|number| lock(number, 4000).ok()));
    fails(
        lock(1024, 4000),
        Code::ResourceExhausted,
        &["the store is full"],
    );
    drop(guards);
    assert_eq!(status(&coordinator)["store"]["bytes"], 0);
}
