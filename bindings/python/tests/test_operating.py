"""A store with no cluster, its barriers, evicting a task, draining a host, the history and stragglers."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import coordination_service as service
import pytest
from conftest import Programs
from coordination_service import Agent, Coordinator

LONG = 60


@pytest.mark.parametrize("relayed", [None, True])
def test_a_coordinator_starts_for_more_tasks_than_have_threads(relayed: bool | None) -> None:
    with Coordinator(tasks=1_000_000, relayed=relayed) as hub:
        assert hub.store().increment("served") == 1


def test_clients_meet_at_a_store_with_no_cluster() -> None:
    with Coordinator(store_only=True) as hub, ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: hub.store().barrier("ready", 2, LONG), range(2)))
        with pytest.raises(service.DeadlineExceededError, match=f"1 of 2 waiting: .*pid {os.getpid()}"):
            hub.store().barrier("ready", 2, 0.01)
        with pytest.raises(service.DeadlineExceededError, match="1 of 2 waiting: loader"):
            hub.store().barrier("ready", 2, 0.01, who="loader")
        with pytest.raises(service.InvalidArgumentError, match="only a store"):
            Agent(hub.address, 0).connect()
    with pytest.raises(TypeError, match="store_only"):
        Coordinator()


def test_an_evicted_task_learns_why() -> None:
    with Coordinator(3, recoverable=["worker"]) as hub, ThreadPoolExecutor(3) as pool:
        agents = list(pool.map(lambda rank: Agent(hub.address, rank).connect(), range(3)))
        hub.evict(1, "it hangs")
        hub.store().evict("worker:2")
        assert "was evicted: it hangs" in str(agents[1].wait_for_failure(LONG))
        assert agents[0].live_group(LONG).size == 1
        with pytest.raises(service.FailedPreconditionError, match="already failed"):
            hub.evict(2)
        agents[0].shutdown()


STEPS = """
from coordination_service import Agent
import itertools, time
with Agent.connect_from_env() as agent:
    for step in itertools.count():
        if agent.reached_sync_point(step):
            break
        agent.world().barrier("step")
        time.sleep(0.01)
"""


def test_a_drained_host_gives_its_ranks_to_the_spare(
    programs: Programs, eventually: Callable[[Callable[[], object]], None], tmp_path: Path
) -> None:
    def hosts() -> dict[str, tuple[str, range]]:
        listed: list[service.HostStatus] = store.status()["hosts"]
        assert all(host.keys() == service.HostStatus.__required_keys__ for host in listed)
        return {host["host"]: (host["state"], range(host["ranks"]["start"], host["ranks"]["end"])) for host in listed}

    def start_host(name: str) -> subprocess.Popen[str]:
        command = ["run", "--join", address, "-n", "2", "--", sys.executable, "-c", STEPS]
        return programs.command("-m", "coordination_service", *command, COORDINATOR_HOST=name)

    file = tmp_path / "address"
    serve = ["serve", "--nodes", "1", "--bind", "127.0.0.1:0", "--address-file", str(file)]
    programs.command("-m", "coordination_service", *serve)
    eventually(file.exists)
    address = file.read_text().strip()
    store = service.Store.connect(address)
    first = start_host("a")
    eventually(lambda: store.status()["phase"] == "running")
    start_host("b")
    eventually(lambda: hosts() == {"a": ("active", range(2)), "b": ("spare", range(0))})
    with pytest.raises(service.NotFoundError, match='no host "c"'):
        store.drain("c")
    store.drain("a")
    assert first.wait(LONG) == 0
    eventually(lambda: hosts() == {"a": ("left", range(0)), "b": ("active", range(2))})
    assert store.status()["hosts_summary"] == "the job takes 1"


def test_the_status_has_the_slow_task_and_the_same_history_as_a_watch() -> None:
    def train(rank: int) -> Agent:
        agent = Agent(hub.address, rank).connect()
        deadline = time.monotonic() + LONG
        is_over = False
        while not is_over:
            time.sleep(0.04 if rank == 2 else 0)
            has_seen_enough = rank == 2 and (len(hub.status()["history"]) > 1 or time.monotonic() > deadline)
            is_over = agent.world().all_reduce("over", [int(has_seen_enough)], "max", LONG) == [1]
        return agent

    with Coordinator(4) as hub, ThreadPoolExecutor(4) as pool, hub.store().watch_history() as history:
        agents = list(pool.map(train, range(4)))
        hub.evict(1, "it hangs")
        assert agents[0].wait_for_failure(LONG)
        formed, blamed, failed = (history.poll(LONG) for _ in range(3))
        assert (blamed["kind"], blamed["task"]) == ("straggler", "worker:2")
        assert (formed["kind"], failed["kind"], failed["task"]) == ("formed", "failed", "worker:1")
        assert failed.keys() == service.HistoryEntry.__required_keys__
        for status in [hub.status(), hub.store().status()]:
            assert status["history"] == [formed, blamed, failed]
            assert status["stragglers"][0]["task"] == "worker:2"
            assert "slowest task: worker:2" in str(status)
