"""What `init_process_group` gets from `coordinator://`, and from `env://` once that has moved to us."""

import atexit
import os
import sys
from datetime import timedelta
from urllib.parse import parse_qsl, urlparse

import torch.distributed as dist

import coordination_service as service

from .. import _native
from .._blame import closing, hold_back_uncaught
from .._exit import end_agents_before_bare_exit
from .._job import process_agent
from ._gloo import read_in_bulk
from ._progress import follow_groups, stop_following
from ._store import Store

Rendezvous = tuple[Store, int, int]

_AGENT_MODES = ("1", "true", "yes", "on")

# The process that has taken part in a rendezvous, and in how many.
_pid: int | None = None
_count = 0
# The agent whose end is watched for.
_watched: service.Agent | None = None


def is_for_the_job(url: str, job_size: str | None) -> bool:
    """Whether an `env://` is for the job's own tasks, and not for a group that a task starts by itself."""
    if _pid not in (None, os.getpid()):
        return False
    size = _number(url, "world_size", "WORLD_SIZE")
    return size is None or job_size is None or str(size) == job_size.strip()


def from_env_url(url: str, mode: str, timeout: timedelta = dist.default_pg_timeout, **_: object) -> Rendezvous:
    """`mode` is what `COORDINATOR_TORCH` was when PyTorch was imported."""
    if mode == "store":
        return _as_client(url, timeout)
    if mode not in _AGENT_MODES:
        raise ValueError(f"COORDINATOR_TORCH is {mode!r}, but must be 0, 1 or store")
    agent = process_agent(_connect_timeout(timeout))
    return _as_task(agent, _number(url, "rank", "RANK"), _number(url, "world_size"), timeout)


def from_coordinator_url(url: str, mode: str, timeout: timedelta = dist.default_pg_timeout, **_: object) -> Rendezvous:
    """With an address, the coordinator is already running there, and `rank` says which task this is."""
    address = urlparse(url).netloc
    if mode == "store" and not address:
        return _as_client(url, timeout)
    rank, size = _number(url, "rank"), _number(url, "world_size")
    overrides = {}
    if address:
        overrides = {"COORDINATOR_ADDRESS": address, "COORDINATOR_EMBED": "0"}
        if rank is not None:
            overrides["COORDINATOR_TASK"] = str(rank)
        if size is not None:
            overrides["COORDINATOR_TASKS"] = str(size)
    return _as_task(process_agent(_connect_timeout(timeout), overrides), rank, size, timeout)


def _as_client(url: str, timeout: timedelta) -> Rendezvous:
    """Under torchrun's `coordinator` backend, the workers use the store and are no tasks."""
    rank, size = _number(url, "rank", "RANK"), _number(url, "world_size", "WORLD_SIZE")
    scope = os.environ.get("COORDINATOR_TORCH_SCOPE", "").strip()
    if rank is None or size is None or not scope:
        raise ValueError("COORDINATOR_TORCH is store, which needs RANK, WORLD_SIZE and COORDINATOR_TORCH_SCOPE")
    store = service.Store.connect_from_env(connect_timeout=_connect_timeout(timeout))
    return Store(store.scoped(scope).scoped(_next_scope()), timeout=timeout), rank, size


def _as_task(agent: service.Agent, rank: int | None, size: int | None, timeout: timedelta) -> Rendezvous:
    global _watched
    if size not in (None, agent.world_size):
        raise ValueError(
            f"world_size is {size}, but the job's size is {agent.world_size}; "
            "start the tasks with a launcher, or name a running coordinator as coordinator://HOST:PORT"
        )
    if rank is None:
        rank = agent.rank
    if rank >= agent.world_size:
        raise ValueError(f"rank is {rank}, but the job's size is {agent.world_size}")
    scope = f"torch/{_next_scope()}"
    if _watched is not None and _watched.state == "running":
        closing(_watched, "reopened")
    else:
        _watched = agent
        _watch_for_the_end(agent)
    follow_groups(agent, scope, rank)
    read_in_bulk()
    return Store(agent.store().scoped(f"{scope}/store"), timeout=timeout), rank, agent.world_size


def _next_scope() -> str:
    """PyTorch uses the same keys after each `init_process_group`, and would read the last group's addresses."""
    global _pid, _count
    _pid = os.getpid()
    _count += 1
    # A child that calls `env://`, as the checkpoint process does, is no task. It needs PyTorch's own store.
    os.environ.pop("COORDINATOR_TORCH", None)
    return f"init-{_count}"


def _watch_for_the_end(agent: service.Agent) -> None:
    """Covers the three ways in which a task stops communicating: destroying the group, raising, and exiting."""
    # The number of the rendezvous whose group was destroyed in good order.
    destroyed = None

    def before_report(error: BaseException) -> None:
        # No peer waits for this rank any more, and the wrapper may have a fallback. Its exit status counts.
        if destroyed == _count and _is_behind_wrapper():
            _native._end_agents(0)
        closing(agent, "failing", error)

    hold_back_uncaught(before_report)
    atexit.register(closing, agent, "exiting")
    end_agents_before_bare_exit()

    # `destroy_process_group` calls this first, and may itself have been imported by name already.
    torchs_shutdown = getattr(dist.ProcessGroup, "shutdown", None)
    if torchs_shutdown is None:
        return

    def shutdown(self: dist.ProcessGroup) -> None:
        nonlocal destroyed
        if self is dist.group.WORLD:
            error = sys.exception()
            destroyed = _count if error is None else None
            closing(agent, "failing" if isinstance(error, Exception) else "sockets", error)
        stop_following(self)
        torchs_shutdown(self)

    dist.ProcessGroup.shutdown = shutdown  # type: ignore[method-assign]


def _is_behind_wrapper() -> bool:
    """Whether `coordinator run` started another program, which then started this one."""
    leader = os.environ.get("COORDINATOR_PROCESS", "").rpartition("/")[2]
    return leader not in ("", str(os.getpid()))


def _connect_timeout(timeout: timedelta) -> timedelta | None:
    """Ranks may reach `init_process_group` as far apart as its timeout allows, unless our variable says otherwise."""
    if os.environ.get("COORDINATOR_CONNECT_TIMEOUT", "").strip():
        return None
    return timeout or None


def _number(url: str, name: str, variable: str = "") -> int | None:
    """From the URL, where PyTorch puts the caller's arguments, or else from a variable. It writes -1 for none."""
    text = dict(parse_qsl(urlparse(url).query)).get(name, "-1")
    if text == "-1":
        name, text = variable, os.environ.get(variable, "").strip()
    if not text:
        return None
    if not text.isdecimal():
        raise ValueError(f"{name} is {text!r}, which is not a whole number")
    return int(text)
