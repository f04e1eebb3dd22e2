"""`coordination_service.torch.Store` beside a real TCPStore."""

import gc
import os
import random
import subprocess
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import coordination_service as service
import pytest
import torch
import torch.distributed as dist
from coordination_service.torch import Store

PATIENT = timedelta(seconds=60)
BRIEF = timedelta(milliseconds=20)
# Paths that are one to us, escapes, directories of each other, and lengths about each limit. TCPStore's is 8 KiB.
KEYS = [
    *["", "/", "//", "a", "a/", "/a", "a/b", "a//b", "a/b/c", "a%2Fb", "a%b", "a%25b", "%", ".", "..", " a", "A"],
    *["keep/a", "has-queues", "k", "h", "\0", "a\nb", "é", "default_pg/0//cpu//0/0"],
    *["x" * 512, "x" * 513, "/" * 512, "🙂" * 512, "🙂" * 1500, "y" * 8000, "y" * 7999 + "z"],
]
QUEUES = ["q", "q/", "q/r", "q" * 5000]
VALUES = [b"", "", b"x", "x", "é", b"\0\xff", b"7", "-3", b"v" * 5000]


@pytest.fixture
def ours(hub: service.Coordinator) -> Store:
    return Store(service.Store.connect(hub.address), timeout=PATIENT)


@pytest.fixture
def theirs() -> dist.TCPStore:
    return dist.TCPStore("127.0.0.1", 0, is_master=True, timeout=PATIENT)


@pytest.fixture(params=["ours", "theirs"])
def either(request: pytest.FixtureRequest) -> dist.Store:
    """A test that takes this holds TCPStore to the same expectations."""
    return request.getfixturevalue(request.param)


def directly(store: dist.Store) -> dist.Store:
    return store


def prefixed(store: dist.Store) -> dist.Store:
    return dist.PrefixStore("inner/", dist.PrefixStore("outer", store))


both_ways = pytest.mark.parametrize("reach", [directly, prefixed])
Reach = Callable[[dist.Store], dist.Store]


def outcome(store: dist.Store, call: str, arguments: tuple[Any, ...]) -> Any:
    try:
        result = getattr(store, call)(*arguments)
    except dist.DistError as error:
        return type(error)
    return sorted(result) if call == "list_keys" else result


def random_call(rng: random.Random, reference: dist.Store) -> tuple[str, tuple[Any, ...]]:
    key, value, queue = rng.choice(KEYS), rng.choice(VALUES), rng.choice(QUEUES)
    keys = rng.choices(KEYS, k=rng.randrange(4))
    current = reference.get(key) if reference.check([key]) else None
    calls = [
        ("set", (key, value)),
        ("get", (key,)),
        ("append", (key, value)),
        ("compare_set", (key, rng.choice(["", current or b"", *VALUES[:4]]), value)),
        ("multi_set", (keys, rng.choices(VALUES, k=len(keys)))),
        ("multi_get", (keys,)),
        ("check", (keys,)),
        ("wait", (keys,)),
        ("num_keys", ()),
        *[("delete_key", (key,))] * 3,
    ]
    # On other text, TCPStore drops the connection.
    if current is None or (current.removeprefix(b"-").isdigit() and len(current) < 15):
        calls += [("add", (key, rng.randint(-1000, 1000)))] * 2
    calls += [
        ("list_keys", ()),
        ("queue_push", (queue, value)),
        ("queue_pop", (queue, rng.random() < 0.5)),
        ("queue_len", (queue,)),
        (rng.choice(["check", "wait"]), ([queue, *keys[:1]],)),
        ("delete_key", (queue,)),
    ]
    return rng.choice(calls)


def would_block(reference: dist.Store, call: str, arguments: tuple[Any, ...]) -> bool:
    if call in ("wait", "multi_get"):
        return not reference.check(arguments[0])
    return (call == "get" or (call == "queue_pop" and arguments[1])) and not reference.check([arguments[0]])


@both_ways
@pytest.mark.parametrize("seed", range(3))
def test_random_calls_get_the_answers_of_tcpstore(ours: Store, theirs: dist.Store, reach: Reach, seed: int) -> None:
    rng = random.Random(seed)
    subject, reference = reach(ours), reach(theirs)
    for step in range(1200):
        call, arguments = random_call(rng, reference)
        # Only a call that cannot succeed gets a short timeout, so a slow machine changes no answer. TCPStore is only
        # asked whether it would block, since a timeout of its own can take seconds longer than it was given.
        if would_block(reference, call, arguments):
            subject.set_timeout(timedelta(milliseconds=1))
            expected = dist.DistStoreError
        else:
            subject.set_timeout(PATIENT)
            expected = outcome(reference, call, arguments)
        actual = outcome(subject, call, arguments)
        assert (type(actual), actual) == (type(expected), expected), f"step {step}: {call}{arguments!r:.300}"
    ours.set_timeout(PATIENT)
    assert sorted(ours.list_keys()) == sorted(theirs.list_keys())
    assert ours.multi_get(theirs.list_keys()) == theirs.multi_get(theirs.list_keys())


@both_ways
def test_a_timeout_names_its_length_and_the_key(either: dist.Store, reach: Reach) -> None:
    store = reach(either)
    with pytest.raises(dist.DistStoreError, match="wait timeout after 120ms, keys: .*absent"):
        store.wait(["absent"], timedelta(milliseconds=120))
    store.set_timeout(BRIEF)
    assert store.timeout == either.timeout == BRIEF
    for call in (lambda: store.get("absent"), lambda: store.wait(["absent"]), lambda: store.multi_get(["absent"])):
        with pytest.raises(dist.DistStoreError, match="wait timeout after 20ms, keys: .*absent"):
            call()


# With a negative timeout, TCPStore hangs.
@pytest.mark.parametrize(("whose", "seconds"), [("theirs", 0), ("ours", 0), ("ours", -1)])
def test_no_time_means_no_wait(hub: service.Coordinator, theirs: dist.Store, whose: str, seconds: int) -> None:
    theirs.set_timeout(timedelta(0))
    store = theirs if whose == "theirs" else Store(hub.store(), timedelta(seconds=seconds))
    for call, argument in [("get", "k"), ("multi_get", ["k"]), ("wait", ["k"]), ("queue_pop", "k")]:
        with pytest.raises(dist.DistStoreError, match="wait timeout"):
            getattr(store, call)(argument)


def test_a_wait_lasts_its_whole_timeout(ours: Store) -> None:
    start = time.monotonic()
    with pytest.raises(dist.DistStoreError):
        ours.wait(["absent"], timedelta(milliseconds=400))
    assert time.monotonic() - start >= 0.4


@both_ways
@pytest.mark.parametrize(
    ("call", "argument", "answer"), [("get", "late", b"v"), ("multi_get", ["late"], [b"v"]), ("wait", ["late"], None)]
)
def test_a_write_ends_a_wait(either: dist.Store, reach: Reach, call: str, argument: Any, answer: Any) -> None:
    waiter = reach(either.clone())
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(getattr(waiter, call), argument)
        time.sleep(0.1)
        was_waiting = not waiting.done()
        reach(either).set("late", "v")
        assert waiting.result() == answer
    assert was_waiting


def test_a_push_ends_a_wait_and_a_pop(either: dist.Store) -> None:
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(either.clone().wait, ["first"])
        popping = pool.submit(either.clone().queue_pop, "second")
        time.sleep(0.1)
        assert not waiting.done() and not popping.done()
        either.queue_push("first", "1")
        either.queue_push("second", "2")
        assert waiting.result() is None
        assert popping.result() == b"2"
    assert either.queue_pop("first", block=False) == b"1"
    with pytest.raises(dist.QueueEmptyError, match="empty"):
        either.queue_pop("first", block=False)


@both_ways
def test_a_clone_shares_the_keys_and_not_the_timeout(either: dist.Store, reach: Reach) -> None:
    store = reach(either)
    clone = store.clone()
    gc.collect()
    assert clone.timeout == PATIENT
    assert clone.has_extended_api()
    clone.set("key", "value")
    assert clone.get("key") == store.get("key") == b"value"
    clone.set_timeout(BRIEF)
    assert store.timeout == PATIENT


def test_a_store_that_only_torch_holds_stays_alive(hub: service.Coordinator) -> None:
    store = dist.PrefixStore("p", Store(hub.store()))
    gc.collect()
    assert store.add("count", 2) == 2


def test_keys_may_be_bytes(either: dist.Store) -> None:
    either.set("é/".encode(), "text")
    either.set(b"\xff", "not text")
    assert either.multi_get(["é/", b"\xff"]) == [b"text", b"not text"]


def test_a_key_may_be_longer_than_tcpstore_allows(ours: Store) -> None:
    key = "/" * 100_000
    assert ours.add(key, 1) == 1
    assert ours.clone().list_keys() == [key]


def test_one_of_many_racers_wins_a_compare_set(ours: Store) -> None:
    with ThreadPoolExecutor(4) as pool:
        for race in range(20):
            if race % 2:
                ours.set(f"{race}", "")
            answers = pool.map(ours.compare_set, [f"{race}"] * 4, [""] * 4, "abcd")
            assert set(answers) == {ours.get(f"{race}")}


def test_wrong_arguments_are_refused(either: dist.Store) -> None:
    for call, *arguments in [("set", 1, "v"), ("set", "k", 1), ("compare_set", "k", "", 1), ("wait", "k")]:
        with pytest.raises(TypeError):
            getattr(either, call)(*arguments)
    with pytest.raises(dist.DistStoreError):
        either.multi_set(["a", "b"], ["1"])
    assert either.num_keys() == 0


@both_ways
@pytest.mark.parametrize("value", [b"12abc", str(2**63 - 1).encode()])
def test_a_refused_add_says_why_and_leaves_the_value(
    ours: Store, reach: Reach, value: bytes, capfd: pytest.CaptureFixture[str]
) -> None:
    store, other = reach(ours), reach(ours.clone())
    store.set("key", value)
    with pytest.raises(dist.DistNetworkError):
        store.add("key", 1)
    assert "a call to the store has failed" in capfd.readouterr().err
    assert other.get("key") == value


def test_scopes_keep_stores_apart(hub: service.Coordinator) -> None:
    first, second = Store(hub.store().scoped("first")), Store(hub.store().scoped("second"))
    first.set("key", "value")
    assert (first.num_keys(), second.num_keys()) == (1, 0)


@both_ways
def test_a_lost_coordinator_is_a_network_error(hub: service.Coordinator, ours: Store, reach: Reach) -> None:
    store = reach(ours)
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(store.wait, ["absent"])
        hub.stop()
        assert isinstance(waiting.exception(), dist.DistNetworkError)
    with pytest.raises(dist.DistNetworkError):
        store.get("key")


def test_a_cluster_that_failed_by_a_timeout_is_no_timeout_of_the_store(capfd: pytest.CaptureFixture[str]) -> None:
    with service.Coordinator(tasks=1, heartbeat_timeout=2) as hub:
        agent = service.Agent(hub.address, 0).connect()
        with agent.section("stuck", 0.01), pytest.raises(dist.DistNetworkError):
            Store(agent.store()).wait(["absent"], PATIENT)
    assert "stuck" in capfd.readouterr().err


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")
def test_another_user_is_not_served(ours: Store) -> None:
    ping = "exec 3<>/dev/tcp/127.0.0.1/$0; printf '\\rping' >&3; head -c4 <&3"
    command = ["bash", "-c", ping, str(ours.port)]
    for user, answer in [(0, b"ping"), (65534, b"")]:
        assert subprocess.run(command, user=user, capture_output=True, timeout=60).stdout == answer


@both_ways
@pytest.mark.skipif(not hasattr(dist.Store, "barrier"), reason="this torch has no Store.barrier")
def test_a_barrier_waits_for_everyone(either: dist.Store, reach: Reach) -> None:
    with pytest.raises(dist.DistStoreError):
        reach(either).barrier("alone", 2, BRIEF)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(reach(either.clone()).barrier, "both", 2)
        time.sleep(0.1)
        assert not first.done()
        reach(either).barrier("both", 2)
        first.result()


def test_gloo_forms_a_group(ours: Store, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    clients = [ours, ours.clone()]

    def total(rank: int) -> float:
        # A client makes one call at a time, so each rank needs its own.
        group = dist.ProcessGroupGloo(prefixed(clients[rank]), rank, 2, PATIENT)
        tensor = torch.tensor([rank + 1.0])
        group.allreduce([tensor]).wait()
        return tensor.item()

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(total, range(2))) == [3, 3]
