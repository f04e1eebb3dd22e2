//! Many callers who read the same list of keys, as PyTorch's ranks do at each start.

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use coordination_service::{Code, Coordinator, Limits, Store};

use crate::relays::relay_to;
use crate::support::proxy::Proxy;
use crate::support::*;

const READERS: usize = 12;

/// They take 50 KB, and so do their values if each is its own key.
fn keys(list: usize) -> Vec<String> {
    Vec::from_iter((0..500).map(|key| format!("{list:049}/{key:050}")))
}

fn set_all(coordinator: &Coordinator, keys: &[String]) {
    let entries = keys.iter().map(|key| (key, key));
    coordinator.store().set_many(entries).unwrap();
}

fn assert_reads(store: &Store, keys: &[String]) {
    let values = store.get_many(keys, LONG).unwrap();
    assert!(values.iter().eq(keys.iter().map(String::as_bytes)));
}

#[test]
fn a_list_and_its_answer_cross_each_link_once_for_the_early_and_the_late() {
    let coordinator = serve(tasks(1));
    let above = Proxy::to(coordinator.address());
    let rack = relay_to(above.address);
    let below = Proxy::to(rack.address());
    let relay = relay_to(below.address);
    let (store, keys) = (Store::connect(relay.address()).unwrap(), keys(0));
    // Its reply follows, on each bulk lane, the word that lists are kept.
    coordinator.store().set("first", [0; 5000]).unwrap();
    store.get("first", LONG).unwrap();
    thread::scope(|scope| {
        for reader in 1..=READERS {
            scope.spawn(|| assert_reads(&store, &keys));
            await_parked(&coordinator, reader);
        }
        set_all(&coordinator, &keys);
    });
    (0..READERS).for_each(|_| assert_reads(&store, &keys));
    for link in [above, below] {
        let bytes = link.faults.bytes.load(SeqCst);
        assert!((100_000..150_000).contains(&bytes), "{bytes}");
    }
}

#[test]
fn no_read_is_stale_whatever_changes_a_key_and_however_many_lists_there_are() {
    let coordinator = serve(tasks(1));
    let relay = relay_to(coordinator.address());
    let (store, writer) = (
        Store::connect(relay.address()).unwrap(),
        coordinator.store(),
    );
    let lists = Vec::from_iter((0..20).map(keys));
    lists.iter().for_each(|keys| set_all(&coordinator, keys));
    for keys in lists.iter().chain(lists.iter().rev()) {
        assert_reads(&store, keys);
    }
    let (keys, key) = (&lists[0], &lists[0][7]);
    let read = || store.get_many(keys, ms(10)).map(|values| values[7].clone());
    writer.set(key, "1").unwrap();
    assert_eq!(read().unwrap(), b"1");
    writer.append(key, "0").unwrap();
    assert_eq!(read().unwrap(), b"10");
    writer.increment(key, 1).unwrap();
    assert_eq!(read().unwrap(), b"11");
    assert_eq!(store.contains_all(keys), Ok(true));
    writer.delete(key).unwrap();
    assert_eq!(store.contains_all(keys), Ok(false));
    assert_eq!(read().unwrap_err().code(), Code::DeadlineExceeded);
}

#[test]
fn equal_waits_are_held_once_and_each_keeps_its_own_timeout() {
    let limits = Limits::default().store_bytes(1 << 20);
    let coordinator = serve(tasks(1).limits(limits));
    let relay = relay_to(coordinator.address());
    let (store, keys) = (Store::connect(relay.address()).unwrap(), keys(0));
    thread::scope(|scope| {
        // Apart, they would take 7 MB.
        for reader in 1..=100 {
            scope.spawn(|| assert_reads(&store, &keys));
            await_parked(&coordinator, reader);
        }
        let timeout = store.get_many(&keys, ms(10)).unwrap_err();
        assert_eq!(timeout.code(), Code::DeadlineExceeded);
        set_all(&coordinator, &keys);
    });
}

#[test]
fn a_list_that_many_links_keep_is_charged_once() {
    let coordinator = serve(tasks(1).limits(Limits::default().store_bytes(256 << 10)));
    let relays = [(); 8].map(|()| relay_to(coordinator.address()));
    let keys = keys(0);
    for relay in &relays {
        let store = Store::connect(relay.address()).unwrap();
        assert_eq!(store.contains_all(&keys), Ok(false));
        store.set("value", [0; 10_000]).unwrap();
    }
}
