//! Keys, watches and queues.

use std::collections::BTreeSet;

use coordination_service::Code::*;
use coordination_service::{Agent, Coordinator, Store, WatchEvent};
use crossbeam_channel::bounded;

use crate::support::*;

fn standalone() -> (Served, Store) {
    let coordinator = serve(tasks(1));
    let store = Store::connect(coordinator.address()).unwrap();
    (coordinator, store)
}

fn keys(store: &Store, directory: &str) -> Vec<String> {
    store
        .list(directory)
        .unwrap()
        .into_iter()
        .map(|(key, _)| key)
        .collect()
}

fn set(key: &str, value: &str) -> WatchEvent {
    WatchEvent::Set {
        key: key.into(),
        value: value.into(),
    }
}

#[test]
fn handles_can_cross_threads() {
    fn shared<T: Send + Sync + 'static>() {}
    fn cloned<T: Clone + Send + Sync + 'static>() {}
    let _ = [
        shared::<Agent>,
        shared::<Coordinator>,
        shared::<coordination_service::Watch>,
    ];
    let _ = [
        cloned::<Store>,
        cloned::<coordination_service::Group>,
        cloned::<coordination_service::Error>,
    ];
    let (_coordinator, store) = standalone();
    assert_eq!(
        parallel(8, |_| store.clone().increment("n", 1).unwrap())
            .into_iter()
            .max(),
        Some(8)
    );
}

#[test]
fn writes_follow_their_modes() {
    let (_coordinator, store) = standalone();
    fails(store.update("a/b/c", "0"), NotFound, &["\"a/b/c\""]);
    assert_eq!(store.try_get("a/b/c").unwrap(), None);
    store.insert("///a//b/c//", "1").unwrap();
    fails(store.insert("a/b/c", "2"), AlreadyExists, &["\"a/b/c\""]);
    assert_eq!(store.get("/a/b/c", LONG).unwrap(), b"1");
    store
        .set("a/b/c", [0, 255])
        .and_then(|()| store.append("a/b/c", [7]))
        .unwrap();
    assert_eq!(store.try_get("a/b/c").unwrap().unwrap(), [0, 255, 7]);
    store.update("a/b/c", "").unwrap();
    assert_eq!(store.try_get("a/b/c").unwrap(), Some(vec![]));
    for empty in ["", "/", "///"] {
        fails(store.set(empty, "v"), InvalidArgument, &["empty"]);
        fails(store.get(empty, LONG), InvalidArgument, &["empty"]);
        fails(store.scoped("a").delete(empty), InvalidArgument, &["empty"]);
    }
}

#[test]
fn directories_hold_what_is_below_them() {
    let (_coordinator, store) = standalone();
    store
        .set_many(["dir/z", "dir", "dir/a/b", "dir2/x", "dir.x", "dir/a"].map(|key| (key, key)))
        .unwrap();
    assert_eq!(keys(&store, "dir"), ["dir/a", "dir/a/b", "dir/z"]);
    assert_eq!(
        store.start_list("dir/a/").unwrap().wait().unwrap(),
        [("dir/a/b".into(), b"dir/a/b".into())]
    );
    assert_eq!(keys(&store.scoped("/dir/"), "/"), ["a", "a/b", "z"]);
    assert_eq!(
        store.scoped("dir").scoped("a").get("b", LONG).unwrap(),
        b"dir/a/b"
    );
    assert_eq!(
        (store.delete("dir").unwrap(), store.delete("dir").unwrap()),
        (4, 0)
    );
    assert_eq!(keys(&store, "/"), ["dir.x", "dir2/x"]);
}

#[test]
fn a_get_waits_times_out_or_is_cancelled() {
    let (coordinator, store) = standalone();
    fails(
        store.get("a/b", ms(30)),
        DeadlineExceeded,
        &["\"a/b\"", "30ms"],
    );
    let [served, cancelled] =
        ["served", "cancelled"].map(|key| store.start_get(key, std::time::Duration::MAX).unwrap());
    let (sender, by_callback) = bounded(1);
    served.on_done(move |value| sender.send(value).unwrap());
    await_parked(&coordinator, 2);
    cancelled.clone().cancel();
    fails(cancelled.wait(), Cancelled, &[]);
    store.set("served", "v").unwrap();
    let outcomes = [
        served.wait(),
        served.receiver().recv().unwrap(),
        by_callback.recv().unwrap(),
    ];
    served.cancel();
    assert!(
        outcomes
            .iter()
            .all(|outcome| *outcome == served.wait() && *outcome == Ok(b"v".into()))
    );
    assert_eq!(status(&coordinator)["parked_calls"], 0);
}

#[test]
fn a_set_races_a_gets_deadline() {
    let (coordinator, [agent]) = cluster();
    let store = &agent.store();
    let timeouts = parallel(4, |thread| {
        let (sender, to_set) = bounded::<String>(0);
        std::thread::scope(|scope| {
            scope.spawn(move || to_set.iter().for_each(|key| store.set(&key, &key).unwrap()));
            let timed_out = move |round: &u64| {
                let key = format!("{thread}/{round}");
                sender.send(key.clone()).unwrap();
                match store.get(&key, std::time::Duration::from_micros(round % 200)) {
                    Ok(value) => assert_eq!(value, key.as_bytes()),
                    error => {
                        fails(error, DeadlineExceeded, &[&format!("{key:?}")]);
                        return true;
                    }
                }
                false
            };
            (0..2500).filter(timed_out).count()
        })
    });
    assert!(
        (1..10_000).contains(&timeouts.iter().sum::<usize>()),
        "one side always won: {timeouts:?}"
    );
    assert_eq!(status(&coordinator)["parked_calls"], 0);
}

#[test]
fn a_watch_gives_what_is_there_and_then_every_change() {
    let (coordinator, store) = standalone();
    store
        .set_many([("s/a", "0"), ("s/a/x", "1"), ("s/ab", "other")])
        .unwrap();
    let watch = store.scoped("s").watch("a").unwrap();
    store
        .set("s/ab", "other")
        .and_then(|()| store.set("s/a/y", "2"))
        .and_then(|()| store.delete("s/a/x"))
        .unwrap();
    (0..500).for_each(|_| drop(store.increment("s/a/n", 1)));
    let mut expected = vec![
        set("a", "0"),
        set("a/x", "1"),
        set("a/y", "2"),
        WatchEvent::Deleted { key: "a/x".into() },
    ];
    expected.extend((1..=500).map(|count| set("a/n", &count.to_string())));
    let events = watch.events().clone();
    assert_eq!(
        Vec::from_iter(events.iter().take(expected.len()).map(Result::unwrap)),
        expected
    );
    drop(watch);
    assert!(events.recv_timeout(LONG).unwrap_err().is_disconnected());
    eventually("the watcher is gone", || {
        status(&coordinator)["watchers"] == 0
    });
}

#[test]
fn counters_and_swaps_are_atomic() {
    let (_coordinator, store) = standalone();
    assert_eq!(
        (
            store.increment("n", 5).unwrap(),
            store.increment("n", -7).unwrap()
        ),
        (5, -2)
    );
    assert_eq!(store.get("n", LONG).unwrap(), b"-2");
    fails(store.increment("n", i64::MIN), OutOfRange, &["overflows"]);
    store
        .set_many([("typed", " 41\n"), ("word", "many")])
        .unwrap();
    assert_eq!(store.increment("typed", 1).unwrap(), 42);
    fails(
        store.increment("word", 1),
        FailedPrecondition,
        &["\"word\"", "number"],
    );
    assert_eq!(
        store.get_many(["word", "n"], LONG).unwrap(),
        [&b"many"[..], b"-2"]
    );

    let winners = parallel(8, |_| store.compare_and_set("leader", None, "").unwrap());
    assert_eq!(winners.iter().filter(|won| **won).count(), 1);
    assert!(
        !store
            .compare_and_set("leader", Some(b"old"), b"new")
            .unwrap()
    );
    assert!(store.compare_and_set("leader", Some(b""), b"new").unwrap());
    assert!(!store.compare_and_set("absent", Some(b""), b"new").unwrap());
    assert_eq!(store.get("leader", LONG).unwrap(), b"new");
}

#[test]
fn many_keys_go_in_one_round_trip() {
    let (coordinator, store) = standalone();
    fails(
        store.set_many([("fine", "1"), (&"k".repeat(5000), "2")]),
        ResourceExhausted,
        &["key_bytes"],
    );
    store.set("b", "B").unwrap();
    fails(
        store.get_many(["a", "b", "fine"], ms(20)),
        DeadlineExceeded,
        &["\"a\", \"fine\""],
    );
    assert_eq!(store.get_many([""; 0], LONG).unwrap().len(), 0);
    std::thread::scope(|scope| {
        let all = scope.spawn(|| store.get_many(["c", "b", "a"], LONG));
        await_parked(&coordinator, 1);
        store
            .set("c", "C")
            .and_then(|()| store.delete("c"))
            .and_then(|_| store.set("a", "A"))
            .unwrap();
        await_parked(&coordinator, 1);
        store.set("c", "again").unwrap();
        assert_eq!(all.join().unwrap().unwrap(), [&b"again"[..], b"B", b"A"]);
    });
}

#[test]
fn keys_are_listed_and_counted_within_their_scope() {
    let (_coordinator, store) = standalone();
    let names = ["a", "a/b", "a/c/d", "ab"];
    store.set_many(names.map(|key| (key, "value"))).unwrap();
    store.push("a/queue", "item").unwrap();
    assert_eq!(store.keys("/").unwrap(), names);
    assert_eq!(store.keys("/a/").unwrap(), ["a/b", "a/c/d"]);
    let counts = ["/", "a", "a/b", "none"].map(|directory| store.count(directory).unwrap());
    assert_eq!(counts, [4, 2, 0, 0]);
    let scoped = store.scoped("a");
    assert_eq!(scoped.keys("/").unwrap(), ["b", "c/d"]);
    assert_eq!(scoped.count("c"), Ok(1));
    assert_eq!(scoped.contains_all(["b", "c//d"]), Ok(true));
    assert_eq!(scoped.contains_all(["b", "c"]), Ok(false));
    assert_eq!(scoped.contains_all([""; 0]), Ok(true));
    fails(
        scoped.contains_all(["none", "/"]),
        InvalidArgument,
        &["empty"],
    );
}

#[test]
fn a_wait_for_keys_ends_when_all_are_present_or_names_the_absent() {
    let (coordinator, store) = standalone();
    store.set("b", "").unwrap();
    let absent = "the keys \"a\", \"c\" were not set";
    fails(
        store.wait_for(["a", "b", "c"], ms(20)),
        DeadlineExceeded,
        &[absent],
    );
    assert_eq!(store.wait_for(["b"], ms(0)), Ok(()));
    std::thread::scope(|scope| {
        let all = scope.spawn(|| store.wait_for(["a", "b", "c"], LONG));
        await_parked(&coordinator, 1);
        store.set("a", "").unwrap();
        await_parked(&coordinator, 1);
        store.set("c", "").unwrap();
        assert_eq!(all.join().unwrap(), Ok(()));
    });
}

#[test]
fn calls_that_want_no_value_fetch_none() {
    let (_coordinator, store) = standalone();
    store.set("big", vec![0; 1 << 20]).unwrap();
    // The values would be past the limit on a frame.
    let keys = vec!["big"; 4096];
    fails(store.get_many(&keys, LONG), ResourceExhausted, &["frame"]);
    assert_eq!(store.contains_all(&keys), Ok(true));
    assert_eq!(store.wait_for(&keys, LONG), Ok(()));
}

#[test]
fn a_swap_returns_what_was_there() {
    let (_coordinator, store) = standalone();
    let swap = |expected: Option<&str>, new: &str| {
        let before = store.compare_and_swap("k", expected.map(str::as_bytes), new);
        before
            .unwrap()
            .map(|value| String::from_utf8(value).unwrap())
    };
    assert_eq!(swap(Some(""), "lost"), None);
    assert_eq!(swap(None, ""), None);
    assert_eq!(swap(None, "lost").unwrap(), "");
    assert_eq!(swap(Some(""), "one").unwrap(), "");
    assert_eq!(swap(Some("two"), "lost").unwrap(), "one");
    assert_eq!(swap(Some("one"), "two").unwrap(), "one");
    assert_eq!(store.get("k", LONG).unwrap(), b"two");

    let seen = parallel(8, |rank| {
        store
            .compare_and_swap("leader", None, [rank as u8])
            .unwrap()
    });
    let leader = store.get("leader", LONG).unwrap();
    for (rank, before) in seen.into_iter().enumerate() {
        assert_eq!(before, (leader != [rank as u8]).then(|| leader.clone()));
    }
}

#[test]
fn a_queue_loses_nothing_to_timeouts_or_cancels() {
    let (_coordinator, store) = standalone();
    ["1", "2", "3"]
        .iter()
        .for_each(|item| store.push("q", item).unwrap());
    assert_eq!(
        (store.queue_len("q").unwrap(), store.try_get("q").unwrap()),
        (3, None)
    );
    assert_eq!(
        (store.pop("q", LONG).unwrap(), store.try_pop("q").unwrap()),
        (b"1".into(), Some(b"2".into()))
    );
    assert_eq!(
        (store.delete("q").unwrap(), store.try_pop("q").unwrap()),
        (1, None)
    );
    fails(store.pop("q", ms(10)), DeadlineExceeded, &["\"q\""]);

    let taken = parallel(4, |thread| {
        let attempt = |item: u64| {
            let pending = store
                .start_pop("q", std::time::Duration::from_micros(item % 300))
                .unwrap();
            store.push("q", format!("{thread}/{item}")).unwrap();
            pending.cancel();
            pending.wait().ok()
        };
        Vec::from_iter((0..200).filter_map(attempt))
    });
    let all: Vec<_> = taken
        .concat()
        .into_iter()
        .chain(std::iter::from_fn(|| store.try_pop("q").unwrap()))
        .collect();
    assert_eq!((all.len(), BTreeSet::from_iter(&all).len()), (800, 800));
}
