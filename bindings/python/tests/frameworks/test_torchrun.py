"""`torchrun --rdzv-backend coordinator`, with real torchrun processes on loopback."""

import json
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import coordination_service as service
import pytest
from torch.distributed.elastic.rendezvous import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousParameters,
)
from torch.distributed.elastic.rendezvous.registry import get_rendezvous_handler

# An ordinary torchrun script, whose rank 1 dies once after gloo has published its addresses.
TRAINING = """
import json, os, pathlib, sys
import torch, torch.distributed as dist

dist.init_process_group("gloo")
total = torch.tensor([dist.get_rank() + 1])
dist.all_reduce(total)
died = pathlib.Path("died")
if dist.get_rank() == 1 and not died.exists():
    died.touch()
    os._exit(1)
dist.barrier()

store = dist.distributed_c10d._get_default_store()
while isinstance(store, dist.PrefixStore):
    store = store.underlying_store
report = {"total": total.item(), "store": type(store).__module__, "scope": os.environ["COORDINATOR_TORCH_SCOPE"]}
pathlib.Path(f"report-{dist.get_rank()}").write_text(json.dumps(report))
dist.destroy_process_group()
"""

# It spares the import of torch. It fails twice, and each time says what the earlier rounds have left.
LITTERING = """
import os, sys
import coordination_service as service

store = service.Store.connect_from_env()
store.scoped(os.environ["COORDINATOR_TORCH_SCOPE"]).insert("litter", "")
rounds = {key.split("/")[0] for key in store.scoped("torchrun/a%20job/rounds").keys()}
print("rounds:", *sorted(rounds))
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] != "2")
"""

Torchrun = Callable[..., subprocess.Popen[str]]


@pytest.fixture(autouse=True)
def clean_environment() -> Iterator[None]:
    # Handlers write variables, and those that share this process must not leave them to later tests.
    variables = {name: value for name, value in os.environ.items() if not name.startswith("COORDINATOR_")}
    with mock.patch.dict(os.environ, variables, clear=True):
        yield


@pytest.fixture
def torchrun(tmp_path: Path) -> Iterator[Torchrun]:
    started: list[subprocess.Popen[str]] = []

    def start(script: str, *flags: str, **variables: str) -> subprocess.Popen[str]:
        path = tmp_path / f"script{len(started)}.py"
        path.write_text(script)
        command = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=coordinator"]
        started.append(
            subprocess.Popen(
                [*command, "--local-addr=127.0.0.1", *flags, path],
                cwd=tmp_path,
                env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        return started[-1]

    yield start
    for process in started:
        # On SIGTERM, torchrun ends its workers.
        process.terminate()
        process.wait(60)


def finish(process: subprocess.Popen[str]) -> str:
    output, _ = process.communicate(timeout=240)
    assert process.returncode == 0, output
    return output


def free_endpoint() -> str:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


def node(endpoint: str, nodes: int = 1, job: str = "job", **conf: Any) -> RendezvousHandler:
    """The handler that torchrun would make, in this process."""
    return get_rendezvous_handler(RendezvousParameters("coordinator", endpoint, job, nodes, nodes, "127.0.0.1", **conf))


def test_two_nodes_host_a_coordinator_and_recover_from_a_death(torchrun: Torchrun, tmp_path: Path) -> None:
    flags = ["--nnodes=2", "--max-restarts=1", f"--rdzv-endpoint={free_endpoint()}", "--rdzv-id=job"]
    nodes = [torchrun(TRAINING, *flags) for _ in range(2)]
    for process in nodes:
        output = finish(process)
        assert "failed to shutdown" not in output and "exit barrier" not in output, output
    for rank in range(2):
        report = json.loads((tmp_path / f"report-{rank}").read_text())
        assert report["total"] == 3
        assert report["store"].startswith("coordination_service.")
        assert report["scope"] == "torchrun/job/rounds/1/workers"


def test_restarts_leave_no_keys_on_a_coordinator_that_was_there(torchrun: Torchrun, tmp_path: Path) -> None:
    (tmp_path / "token").write_text("secret\n")
    with service.Coordinator(tasks=1, token="secret", run_id="run") as hub:
        flags = ["--max-restarts=2", f"--rdzv-endpoint={hub.address}", "--rdzv-id=a job"]
        output = finish(torchrun(LITTERING, *flags, COORDINATOR_TOKEN_FILE="token", COORDINATOR_RUN_ID="run"))
        assert [line for line in output.splitlines() if line.startswith("rounds:")] == [f"rounds: {n}" for n in "012"]
        assert hub.store().keys() == ["torchrun/a%20job/ended", "torchrun/a%20job/state"]


def test_one_node_needs_no_endpoint_and_leaves_the_environment_as_it_was() -> None:
    before = dict(os.environ)
    handler = node("")
    assert handler.next_rendezvous().world_size == 1
    assert not handler.use_agent_store
    store = service.Store.connect(os.environ["COORDINATOR_ADDRESS"])
    assert store.contains_all(["torchrun/job/state"])
    assert handler.shutdown()
    assert os.environ == before
    with pytest.raises(service.Error):
        store.set("key", "the coordinator has stopped")


def test_the_hosting_node_stays_for_a_slower_one() -> None:
    endpoint = free_endpoint()
    host, guest = node(endpoint, nodes=2), node(endpoint, nodes=2)
    with ThreadPoolExecutor() as pool:
        infos = [pool.submit(handler.next_rendezvous) for handler in (host, guest)]
        assert sorted(info.result().rank for info in infos) == [0, 1]
        ending = pool.submit(host.shutdown)
        with pytest.raises(TimeoutError):
            ending.result(timeout=1)
        assert guest.shutdown()
        assert ending.result()


def test_jobs_share_a_coordinator_and_an_id_serves_once() -> None:
    with service.Coordinator(tasks=1) as hub:
        os.environ["COORDINATOR_ADDRESS"] = hub.address
        for job in ("first", "second"):
            handler = node("", job=job)
            handler.next_rendezvous()
            assert handler.shutdown()
        with pytest.raises(RendezvousClosedError, match="'first' has ended .* needs a new --rdzv-id"):
            node("", job="first").next_rendezvous()


def test_a_missing_token_is_named() -> None:
    with service.Coordinator(tasks=1, token="secret") as hub:
        with pytest.raises(RendezvousConnectionError, match=f"{hub.address}.*token"):
            node(hub.address)


def test_hosting_beyond_loopback_needs_a_long_token(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("COORDINATOR_TOKEN", "short")
    # With `is_host`, the name is neither resolved nor dialled.
    with pytest.raises(RendezvousConnectionError, match="cannot host .* at least 32 characters"):
        node("first-node.invalid:7470", nodes=2, is_host="1")


def test_a_node_that_must_host_does_not_join_another_coordinator() -> None:
    with service.Coordinator(tasks=1) as hub:
        with pytest.raises(RendezvousConnectionError, match="cannot host .* in use"):
            node(hub.address, is_host="1")


def test_a_node_that_must_not_host_gives_up_at_its_read_timeout() -> None:
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(RendezvousConnectionError, match="could not reach the coordinator .* within 1s"):
            node(f"127.0.0.1:{silent.getsockname()[1]}", is_host="0", read_timeout="1")


@pytest.mark.parametrize("endpoint", ["", "127.0.0.1:0"])
def test_several_nodes_need_an_endpoint(endpoint: str) -> None:
    with pytest.raises(ValueError, match="--rdzv-endpoint"):
        node(endpoint, nodes=2)
