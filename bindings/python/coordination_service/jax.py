"""Starts `jax.distributed` under any launcher that we know, and ends the process when a peer dies."""

import atexit
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from types import CodeType
from typing import Any

import jax

from . import Agent, Error
from ._blame import closing, hold_back_uncaught
from ._job import process_agent
from ._native import _end_agents, _is_clean_status

__all__ = ["initialize"]

# The ids of `sys.monitoring` that Python has set aside for no kind of tool.
_SPARE_TOOL_IDS = (3, 4)
# Seconds in which the other tasks end by themselves after a failure.
_TIME_TO_END = 0.8


def initialize(*, local_device_ids: int | Sequence[int] | None = None, **options: Any) -> Agent:
    """Use it in place of `jax.distributed.initialize`, before any other JAX call. Returns this task's agent.

    A task that is alone on its host gets all the host's GPUs, and otherwise the one of its local rank, unless
    `local_device_ids` says which. `options` go to `jax.distributed.initialize`.
    """
    if jax.distributed.is_initialized():
        raise RuntimeError("jax.distributed is already initialized")
    agent = process_agent()
    _watch_for_the_end(agent)

    own_address = _free_address(agent.local_ip) if agent.rank == 0 else None
    timeout = options.get("initialization_timeout", 300)
    address = agent.world().broadcast("jax/address", 0, own_address, timeout).decode()
    if "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
        # JAX's service admits anyone, and by default on every interface.
        options.setdefault("coordinator_bind_address", address)
    jax.distributed.initialize(
        coordinator_address=address,
        num_processes=agent.world_size,
        process_id=agent.rank,
        local_device_ids=_default_devices(agent) if local_device_ids is None else local_device_ids,
        cluster_detection_method="deactivate",
        **options,
    )
    return agent


def _free_address(ip: str) -> str:
    is_ipv6 = ":" in ip
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        probe.bind((ip, 0))
        port = probe.getsockname()[1]
    return f"[{ip}]:{port}" if is_ipv6 else f"{ip}:{port}"


def _default_devices(agent: Agent) -> list[int] | None:
    """None leaves the choice to JAX, which takes `JAX_LOCAL_DEVICE_IDS`, or else all that it can see."""
    sharers = agent.host_group().size
    if sharers == 1 or os.environ.get("JAX_LOCAL_DEVICE_IDS"):
        return None
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"):
        # Too few to go round means that the launcher has already given each task its own.
        if name in os.environ and len(os.environ[name].split(",")) < sharers:
            return None
    return [agent.local_rank]


def _watch_for_the_end(agent: Agent) -> None:
    """JAX's exit handler waits minutes for the other tasks, so a failure must be reported before it, and skip it."""
    pid = os.getpid()
    status = 1

    def report_exit(request: SystemExit) -> None:
        nonlocal status
        if request.code is None or (isinstance(request.code, int) and _is_clean_status(request.code)):
            return
        how = f"it exited with: {request.code}"
        if isinstance(request.code, int):
            status = request.code
            how = f"it exited with code {status}"
        closing(agent, "failing", request)
        with suppress(Error):
            agent.report_error(how)

    def exit_if_failed() -> None:
        if os.getpid() != pid or agent.state != "error":
            return
        with suppress(OSError, ValueError):
            # Again, so that it follows this task's own traceback.
            cause = agent.wait_for_failure(0)
            print(f"coordination_service: {agent.task} ends, because the job has failed: {cause}", file=sys.stderr)
            sys.stdout.flush()
            sys.stderr.flush()
        if agent.rank == 0 and agent.world_size > 1:
            # Once JAX's service has gone, JAX aborts the others, and gives no cause.
            time.sleep(_TIME_TO_END)
        # A task that hosts the coordinator must still let the others hear why.
        os._exit(_end_agents(status))

    hold_back_uncaught(lambda error: closing(agent, "failing", error))
    _on_system_exit(report_exit)
    # Handlers run last to first, and importing JAX has registered its own.
    atexit.register(exit_if_failed)


def _on_system_exit(callback: Callable[[SystemExit], None]) -> None:
    """Calls back when a `SystemExit` leaves the main program. No exit handler is told the status."""
    if sys.version_info < (3, 12):
        return
    monitoring = sys.monitoring
    tool = next((tool for tool in _SPARE_TOOL_IDS if monitoring.get_tool(tool) is None), None)
    if tool is None:
        return

    def on_unwind(_code: CodeType, _offset: int, error: BaseException) -> None:
        if not isinstance(error, SystemExit) or threading.current_thread() is not threading.main_thread():
            return
        if sys._getframe(1).f_back is None:
            callback(error)

    monitoring.use_tool_id(tool, "coordination_service")
    monitoring.register_callback(tool, monitoring.events.PY_UNWIND, on_unwind)
    monitoring.set_events(tool, monitoring.events.PY_UNWIND)
