"""The `torch.backends` entry point. Every `import torch` runs it, so it only registers handlers that load later."""

import functools
import logging
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any
from urllib.parse import urlparse

from . import _native

_Handler = Callable[..., Iterator[object]]


def install() -> None:
    """Adds `coordinator://`, and takes over `env://` and `MASTER_PORT` if the environment asks for that."""
    # It is absent from a build of PyTorch that has no `torch.distributed`.
    rendezvous = sys.modules.get("torch.distributed.rendezvous")
    if rendezvous is None:
        return
    # A standby of `run --warm` gets the task's variables only later.
    deferred = getattr(sys.modules.get("coordinator_standby"), "at_release", None)
    if deferred is not None:
        deferred.append(install)
        return
    mode = os.environ.get("COORDINATOR_TORCH", "").strip().lower()
    # Only `coordinator run` sets it, and a task's children keep it.
    generation, _, port = os.environ.get("COORDINATOR_TORCH_MASTER", "").partition(":")
    is_under_inner_torchrun = bool(port) and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"

    def coordinator_handler(url: str, **options: Any) -> Iterator[object]:
        from .torch._rendezvous import from_coordinator_url

        yield from_coordinator_url(url, mode, **options)

    try:
        rendezvous.register_rendezvous_handler("coordinator", coordinator_handler)
        if mode in ("0", "false", "no", "off") or is_under_inner_torchrun:
            return
        # The public function refuses a scheme that is taken.
        handlers = rendezvous._rendezvous_handlers
        if mode:
            handlers["env"] = _for_the_job(handlers["env"], mode, lambda _: True)
        if mode and port:
            handlers["tcp"] = _for_the_job(handlers["tcp"], mode, lambda url: str(urlparse(url).port) == port)
        if port:
            _redirect_master_port(rendezvous.TCPStore, generation, int(port))
            _shield_loader_workers(int(os.environ["COORDINATOR_PROCESS"].partition("/")[0]))
    except Exception as error:
        # Raising would break `import torch`.
        logging.getLogger("coordination_service").warning("PyTorch stays on its own store: %r", error)


def _for_the_job(torchs_handler: _Handler, mode: str, may_be_ours: Callable[[str], bool]) -> _Handler:
    tasks = os.environ.get("COORDINATOR_TASKS", "").removeprefix("worker=")
    job_size = tasks if tasks.isdecimal() and mode != "store" else os.environ.get("WORLD_SIZE")

    def handler(url: str, **options: Any) -> Iterator[object]:
        from .torch._rendezvous import from_env_url, is_for_the_job

        if may_be_ours(url) and is_for_the_job(url, job_size):
            yield from_env_url(url, mode, **options)
        else:
            yield from torchs_handler(url, **options)

    return handler


def _redirect_master_port(store_class: Any, generation: str, master_port: int) -> None:
    """torchrun has a TCPStore on that port, which checkpoints and debuggers dial."""
    initialize = store_class.__init__

    @functools.wraps(initialize)
    def redirecting(self: Any, *arguments: Any, **options: Any) -> None:
        given = (
            dict(zip(("host_name", "port", "world_size", "is_master", "timeout"), arguments, strict=False)) | options
        )
        if given.get("port") != master_port:
            initialize(self, *arguments, **options)
            return
        from .torch._master_port import redirect

        redirect(self, initialize, generation, given.get("timeout", timedelta(minutes=5)))

    store_class.__init__ = redirecting


def _shield_loader_workers(launcher: int) -> None:
    """Slurm may send SIGTERM to every process, and a task whose workers die of it raises before it can save."""
    handling: Any = sys.modules["torch.utils.data._utils.signal_handling"]
    set_handlers = handling._set_worker_signal_handlers

    def set_shielding_handlers() -> None:
        set_handlers()
        # With a fork server, the task is not the worker's parent.
        task = multiprocessing.parent_process()
        if task is not None and task.pid is not None:
            _native._heed_sigterm_only_from(task.pid, launcher)

    handling._set_worker_signal_handlers = set_shielding_handlers
