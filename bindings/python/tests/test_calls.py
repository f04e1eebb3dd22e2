"""Every call of the API, with Python's habits."""

import logging
import pickle
import queue
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from importlib import metadata

import coordination_service as service
import pytest
from coordination_service import Agent, Coordinator, TaskId, testing

LONG = 60


def test_keys(hub: Coordinator) -> None:
    store = service.Store.connect(hub.address)
    store.set("text", "é")
    store.insert("/d//a/", bytearray(b"1"))
    store.update("d/a", memoryview(b"0123")[::2])
    store.append("d/a", b"\0\xff")
    store.set_many({"d/b": b"", "e": "5"})
    store.set_many([("f", b"6")])
    assert store.get("text", timedelta(seconds=LONG)) == "é".encode()
    assert store.get_many(iter(["f", "e"]), float("inf")) == [b"6", b"5"]
    assert store.list("d") == store.start_list("d").wait() == {"d/a": b"02\0\xff", "d/b": b""}
    assert (store.scoped("d").keys(), store.count()) == (["a", "b"], 5)
    assert store.contains_all(["e", "f"]) and not store.contains_all(["e", "g"])
    store.wait_for(["e", "f"], 0)
    assert [store.increment("e"), store.increment("e", -8)] == [6, -2]
    assert store.compare_and_set("g", None, "1") and not store.compare_and_set("g", "2", "3")
    assert [store.compare_and_swap("g", "1", "4"), store.compare_and_swap("h", "1", "2")] == [b"1", None]
    assert (store.delete("d"), store.try_get("d/a"), store.try_get("g")) == (2, None, b"4")
    with pytest.raises(service.AlreadyExistsError):
        store.insert("e", b"")
    with pytest.raises(service.NotFoundError):
        store.update("absent", b"")
    with pytest.raises(TimeoutError, match="absent"):
        store.get("absent", 0.01)


def test_queues_and_calls_in_the_background(hub: Coordinator) -> None:
    store, done = hub.store(), queue.Queue()
    cancelled = store.start_pop("q")
    cancelled.cancel()
    with pytest.raises(service.CancelledError):
        cancelled.wait()
    for item in "abc":
        store.push("q", item)
    assert [store.pop("q"), store.start_pop("q").wait(), store.queue_len("q")] == [b"a", b"b", 1]
    assert [store.try_pop("q"), store.try_pop("q")] == [b"c", None]

    pending = store.start_get("later")
    pending.on_done(done.put)
    assert not pending.is_done()
    store.set("later", "now")
    assert done.get(timeout=LONG).wait() == b"now"


def test_a_watch_is_an_iterator_that_another_thread_can_close(hub: Coordinator) -> None:
    store = hub.store()
    store.set("d/a", "1")
    with store.watch("d") as watch:
        store.delete("d")
        assert [next(watch), watch.poll(LONG), watch.poll(0)] == [("d/a", b"1"), ("d/a", None), None]
        threading.Timer(0.05, watch.close).start()
        assert list(watch) == []
    assert service.Watch[service.WatchEvent].__origin__ is service.Watch


def test_groups_and_devices() -> None:
    def task(agent: Agent) -> list[bytes] | None:
        world, rank = agent.world(), agent.rank
        assert (agent.task, agent.world_size, agent.generation) == (TaskId("worker", rank), 3, 1)
        assert (agent.state, agent.local_rank, agent.local_ip) == ("running", rank, "127.0.0.1")
        world.barrier("a", LONG)
        world.start_barrier("a").wait()
        assert world.broadcast("b", 1, "from 1" if rank == 1 else None) == b"from 1"
        assert world.scatter("c", 0, "x y z".split() if rank == 0 else None) == b"xyz"[rank : rank + 1]
        assert world.all_gather("d", bytes([rank])) == [b"\0", b"\1", b"\2"]
        assert world.all_reduce("e", [rank, 2**60]) == [3, 3 * 2**60]
        assert world.all_reduce("f", (rank / 2, 1), " Max") == [1.0, 1.0]
        assert agent.job("worker").tasks == agent.host_group().tasks == world.tasks
        if rank < 2:
            assert agent.group([0, "worker:1"]).size == 2
            agent.wait_at_barrier("two", tasks=[TaskId("worker", 0), 1])
        live = agent.live_group(LONG)
        assert live.incarnations[rank] == agent.incarnation and not live.has_newcomers("g")
        device = service.Device(7, kind="gpu", attributes={"rank": str(rank)})
        devices = agent.enumerate_devices([device])
        assert devices == agent.topology and devices[rank] == service.GlobalDevice(rank, agent.task, device)
        assert [status.state for status in agent.task_states([rank])] == ["connected"]
        assert next(agent.watch_tasks()).task == TaskId("worker", 0)
        agent.start_wait_at_barrier("once", LONG).wait()
        return world.gather("h", 2, str(rank))

    assert testing.run(3, task) == [None, None, [b"0", b"1", b"2"]]


def test_a_timeout_names_the_missing_and_pickles() -> None:
    def task(agent: Agent) -> Exception | None:
        if agent.rank == 1:
            agent.store().get("timed out")
            return None
        with pytest.raises(service.DeadlineExceededError) as raised:
            agent.wait_at_barrier("save\x1b", 0.05)
        agent.store().set("timed out", "")
        return raised.value

    error = pickle.loads(pickle.dumps(testing.run(2, task)[0]))
    assert (error.code, error.missing, error.root_cause) == ("DeadlineExceeded", [TaskId("worker", 1)], None)
    assert "worker:1" in str(error) and "\x1b" not in str(error)


def test_an_exception_is_the_root_cause_for_the_others() -> None:
    seen = []

    def task(agent: Agent) -> None:
        if agent.rank == 1:
            raise KeyError("bad batch")
        try:
            agent.world().barrier("step")
        except service.Error as error:
            seen.extend([error, agent.wait_for_failure(), next(agent.errors())])
            raise

    with pytest.raises(KeyError):
        testing.run(2, task)
    assert len(seen) == 3
    for error in pickle.loads(pickle.dumps(seen)):
        assert (error.origin, error.is_reported) == (TaskId("worker", 1), True)
        assert error.root_cause.root_cause is error.root_cause
        assert type(error.root_cause) is service.UnknownError
        assert ") reported: KeyError: 'bad batch" in error.root_cause.message


def test_a_section_that_overruns_fails_the_job_which_can_form_again(hub: Coordinator) -> None:
    causes = queue.Queue()
    agent = Agent(hub.address, 0, on_error=causes.put).connect()
    with agent.section("quick", LONG):
        agent.claim("leader", "me")
    assert agent.wait_for_failure(0) is None and not hub.wait(0.01)
    with agent.section("stuck", 0.01):
        assert "stuck" in str(causes.get(timeout=LONG))
    for call in agent.check, hub.wait:
        with pytest.raises(service.DeadlineExceededError):
            call()
    agent.reset()
    with agent:
        assert agent.generation == 2
    assert hub.wait() and agent.state == "shut down"


def test_preemption() -> None:
    def task(agent: Agent) -> int:
        for step in range(10**6):
            if step == 3 and agent.rank == 0:
                agent.notify_preemption()
            if agent.reached_sync_point(step):
                return step
            agent.world().barrier("step", LONG)
        raise AssertionError

    first, second = testing.run(2, task)
    assert first == second >= 3


def test_tls() -> None:
    token = "0123456789abcdef" * 2
    with Coordinator(1, token=token, tls=True) as hub:
        with pytest.raises(service.UnauthenticatedError, match="COORDINATOR_TLS"):
            service.Store.connect(hub.address, token=token)
        with pytest.raises(service.InvalidArgumentError, match="/no/authority"):
            service.Store.connect(hub.address, tls_ca="/no/authority", tls_name="n01")
        store = service.Store.connect(hub.address, token=token, tls=True)
        store.set("k", "v")
        assert store.get("k") == b"v"
    with pytest.raises(service.InvalidArgumentError, match="/no/certificate"):
        Coordinator(1, tls_cert="/no/certificate", tls_key="/no/key")


def test_settings_status_and_logs(caplog: pytest.LogCaptureFixture, eventually: Callable[..., None]) -> None:
    caplog.set_level(logging.INFO, "coordination_service")
    settings = {"token": "secret", "keys": {"k": "v"}, "limits": {"value_bytes": 1024}, "http": "127.0.0.1:0"}
    with Coordinator({"ps": 1, "worker": 2}, recoverable=["worker"], **settings) as hub:
        with pytest.raises(service.UnauthenticatedError):
            service.Store.connect(hub.address, token="wrong")
        store = service.Store.connect(hub.address, token="secret")
        assert store.get("k") == b"v"
        with pytest.raises(service.ResourceExhaustedError):
            store.set("k", bytes(1025))
        status = pickle.loads(pickle.dumps(store.status()))
        assert [task["task"] for task in status["tasks"]] == ["ps:0", "worker:0", "worker:1"]
        assert "0 of 3" in str(status) and hub.status()["phase"] == "forming"
        headers = {"Authorization": f"Bearer {service.viewer_key('secret')}"}
        request = urllib.request.Request(f"http://{hub.http_address}/metrics", headers=headers)
        assert urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).status == 200
        assert hub.report_exit("ps:0", 0, "was killed").message == "ps:0 was killed"
        history = store.watch_history()
        assert next(entry for entry in history if entry["kind"] == "failed")["task"] == "ps:0"
    eventually(lambda: any(record.name == "coordination_service" for record in caplog.records))


@pytest.mark.parametrize(
    ("call", "kind", "text"),
    [
        (lambda store: store.set("k", 1), TypeError, "expected bytes or str, not int"),
        (lambda store: store.get("k", -1), ValueError, "None for no limit"),
        (lambda store: store.get("k", float("nan")), ValueError, "NaN"),
        (lambda store: store.get("k", "5s"), TypeError, "seconds or a timedelta"),
        (lambda store: store.get_many("ab"), TypeError, "expected a list"),
        (lambda store: store.set("/", b""), ValueError, "key"),
        (lambda _: Coordinator(1, heartbeat=1), TypeError, "no setting 'heartbeat'.*heartbeat_timeout"),
        (lambda _: Coordinator(1, limits={"value": 1}), TypeError, "value_bytes"),
        (lambda _: Agent("127.0.0.1:1", -1), ValueError, "-1"),
        (lambda _: Agent("127.0.0.1:1", 0, on_exit="stay"), ValueError, "stay"),
        (lambda _: Agent("127.0.0.1:1", 0, hosted_coordinator={"htp": ""}), TypeError, "htp"),
    ],
)
def test_a_bad_argument_is_named(hub: Coordinator, call: Callable[..., object], kind: type, text: str) -> None:
    with pytest.raises(kind, match=text):
        call(hub.store())


def test_the_package_stands_alone() -> None:
    assert metadata.version("coordination-service") == service.__version__
    assert metadata.requires("coordination-service") == ["py-spy>=0.4.1"]
    code = "import sys, coordination_service; assert not {'torch', 'jax'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
    for name in set(service.__all__) - {"__version__"}:
        assert getattr(service, name).__doc__, name


def test_blocks_that_overlap_each_end_their_own_entry_of_a_section(hub: Coordinator) -> None:
    def block() -> Iterator[None]:
        with section:
            yield

    with Agent(hub.address, 0) as agent:
        section = agent.section("load", 1.5)
        older = block()
        next(older)
        for _ in range(25):
            newer = block()
            next(newer)
            next(older, None)
            older = newer
            assert agent.wait_for_failure(0.1) is None
        next(older, None)


@pytest.mark.parametrize("bad", [([2**63], "sum", LONG), (["1"], "sum", LONG), ([1], "mean", LONG), ([1], "sum", "1")])
def test_a_bad_argument_fails_its_round_for_all(pair: Coordinator, bad: tuple[list[int], str, int]) -> None:
    def work(rank: int) -> list[int]:
        with Agent(pair.address, rank).connect() as agent:
            with pytest.raises((OverflowError, TypeError, ValueError)):
                agent.world().all_reduce("total", *(bad if rank else ([1], "sum", LONG)))
            return agent.world().all_reduce("total", [20], "sum", LONG)

    with ThreadPoolExecutor() as pool:
        assert list(pool.map(work, range(2))) == [[40], [40]]


def test_a_wait_for_a_pending_call_can_time_out(hub: Coordinator) -> None:
    store = hub.store()
    pending = store.start_get("k")
    with pytest.raises(TimeoutError, match="goes on"):
        pending.wait(0.01)
    store.set("k", "v")
    assert pending.wait(LONG) == b"v"
