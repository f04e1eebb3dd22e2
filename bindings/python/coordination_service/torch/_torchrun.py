"""`torchrun --rdzv-backend coordinator`: torch's elastic rendezvous, with its state and the workers' keys on our store.

The nodes are clients and no tasks, since their number may change. Under `torchrun/RDZV_ID`, a job keeps:

    state                the rendezvous, as torch pickles it
    rounds/N/agents      what the torchrun processes tell each other in one round
    rounds/N/workers     the workers' store. A new one for each round keeps gloo from dialling the last round's ports
    rounds/N/left        how many nodes have ended
    ended                present once they all have
"""

import ipaddress
import logging
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from torch.distributed.elastic.rendezvous.api import (
    RendezvousClosedError,
    RendezvousConnectionError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
)
from torch.distributed.elastic.rendezvous.dynamic_rendezvous import (
    DynamicRendezvousHandler,
    RendezvousBackend,
    create_handler,
)
from torch.distributed.elastic.rendezvous.utils import _matches_machine_hostname, parse_rendezvous_endpoint

from .. import _native
from .._errors import Error
from ._store import Store

_log = logging.getLogger("coordination_service.torchrun")

_DEFAULT_PORT = 7470
_PROBE_SECONDS = 2
# How long the hosting node stays for the others, which need the coordinator for their last few calls.
_LINGER_SECONDS = 5


def handler_factory() -> Callable[[RendezvousParameters], RendezvousHandler]:
    """The entry point in the group `torchrun.handlers`."""
    return _create


def _create(parameters: RendezvousParameters) -> RendezvousHandler:
    host, port = _endpoint(parameters)
    read_timeout = parameters.get_as_int("read_timeout")
    if read_timeout is not None and read_timeout <= 0:
        raise ValueError(f"read_timeout is {read_timeout}; it must be a positive number of seconds")

    hosted = _host_if_chosen(host, port, parameters)
    address = _address(host, port) if hosted is None else hosted.address.replace("[::]", "127.0.0.1")
    with _connection_errors(f"cannot join the rendezvous at {address}"):
        store = _native.Store.connect(address, connect_timeout=read_timeout, with_env=True)
    directory = f"torchrun/{quote(parameters.run_id, safe='')}"
    return _Handler.create(_Job(address, directory, store.scoped(directory), hosted), parameters)


def _endpoint(parameters: RendezvousParameters) -> tuple[str, int]:
    endpoint = parameters.endpoint.strip() or os.environ.get("COORDINATOR_ADDRESS", "").strip()
    host, port = parse_rendezvous_endpoint(endpoint.removeprefix("tcp://") or "127.0.0.1:0", _DEFAULT_PORT)
    if port == 0 and parameters.max_nodes > 1:
        raise ValueError("several nodes need an address to meet at: give each the same --rdzv-endpoint HOST:PORT")
    return host, port


def _host_if_chosen(host: str, port: int, parameters: RendezvousParameters) -> _native.Coordinator | None:
    """Starts a coordinator if `is_host` says so, or else if the endpoint is on this host and nothing is there."""
    is_host = parameters.get_as_bool("is_host")
    if is_host is False:
        return None
    if is_host is None and (not _matches_machine_hostname(host) or _is_listening(host, port)):
        return None

    if _is_loopback(host):
        bind = _address(host, port)
    elif parameters.max_nodes == 1:
        # No other host will call.
        bind = "127.0.0.1:0"
    else:
        bind = _address("::", port)
    try:
        coordinator = _native.Coordinator(store_only=True, bind=bind, with_env=True)
    except Error as error:
        if is_host is None and _is_listening(host, port):
            # Another node on this host was quicker.
            return None
        raise RendezvousConnectionError(f"cannot host the rendezvous at {_address(host, port)}: {error}") from error
    _log.info("hosting the coordinator at %s", coordinator.address)
    return coordinator


def _address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def _is_listening(host: str, port: int) -> bool:
    if port == 0:
        return False
    try:
        socket.create_connection((host, port), _PROBE_SECONDS).close()
    except OSError:
        return False
    return True


@contextmanager
def _connection_errors(context: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise RendezvousConnectionError(f"{context}: {error}") from error


@dataclass(frozen=True)
class _Job:
    """Where one rendezvous keeps its keys. `store` is scoped to `directory`."""

    address: str
    directory: str
    store: _native.Store
    hosted: _native.Coordinator | None


class _Backend(RendezvousBackend):
    """Holds the state of the rendezvous in one key. The token of a state is the state itself."""

    def __init__(self, store: _native.Store) -> None:
        self._store = store

    @property
    def name(self) -> str:
        return "coordinator"

    def get_state(self) -> tuple[bytes, Any] | None:
        with _connection_errors("cannot read the rendezvous"):
            state = self._store.try_get("state")
        return None if state is None else (state, state)

    def set_state(self, state: bytes, token: Any = None) -> tuple[bytes, Any, bool] | None:
        with _connection_errors("cannot write the rendezvous"):
            previous = self._store.compare_and_swap("state", token, state)
        if previous == token:
            return state, state, True
        return None if previous is None else (previous, previous, False)


class _Handler(DynamicRendezvousHandler):
    """Torch's handler, which also gives each round a directory and points the workers at it."""

    _job: _Job
    # How many nodes were in the last round that this one joined, or 0 if it is in none.
    _nodes: int
    _round: int
    _replaced_variables: dict[str, str | None]

    @classmethod
    def create(cls, job: _Job, parameters: RendezvousParameters) -> "_Handler":
        store, backend = Store(job.store), _Backend(job.store)
        # This reads `--rdzv-conf` as c10d does, but can only make the base class.
        settings = create_handler(store, backend, parameters).settings
        handler: _Handler = cls.from_backend(
            settings.run_id,
            store,
            backend,
            settings.min_nodes,
            settings.max_nodes,
            parameters.local_addr,
            settings.timeout,
            int(settings.keep_alive_interval.total_seconds()),
            settings.keep_alive_max_attempt,
        )
        handler._job = job
        handler._nodes = 0
        handler._replaced_variables = {}
        return handler

    def next_rendezvous(self) -> RendezvousInfo:
        # Otherwise the first node starts a TCPStore, and keeps it through every round.
        self._export("TORCH_DISABLE_SHARE_RDZV_TCP_STORE", "1")
        self._nodes = 0
        try:
            info = super().next_rendezvous()
        except RendezvousClosedError as error:
            raise RendezvousClosedError(
                f"the job with --rdzv-id {self.get_run_id()!r} has ended on the coordinator at {self._job.address}; "
                "a new job needs a new --rdzv-id"
            ) from error
        self._nodes = info.world_size
        self._round = self._state_holder.state.round

        if info.rank == 0:
            # Every earlier round, since a node that was given up for dead may have written to one since.
            with _connection_errors("cannot delete the keys of earlier rounds"):
                for earlier in range(self._round):
                    self._job.store.delete(f"rounds/{earlier}")
        self._export("COORDINATOR_ADDRESS", self._job.address)
        self._export("COORDINATOR_TORCH", "store")
        self._export("COORDINATOR_TORCH_SCOPE", f"{self._job.directory}/rounds/{self._round}/workers")
        return info

    def shutdown(self) -> bool:
        is_closed = super().shutdown()
        if is_closed and self._nodes > 0:
            # The job's outcome is settled, and tidying up must not change it.
            with suppress(Error):
                self._leave()
        if self._job.hosted is not None:
            self._job.hosted.stop()
        self._restore_variables()
        return is_closed

    def _get_store(self) -> Store:
        # Unlike torch's prefix, a directory can be deleted in one call.
        return Store(self._job.store.scoped(f"rounds/{self._state_holder.state.round}/agents"))

    def _leave(self) -> None:
        store = self._job.store
        if store.increment(f"rounds/{self._round}/left") == self._nodes:
            # The state stays, so that a node that comes late does not run the job again.
            store.delete("rounds")
            store.set("ended", b"")
        if self._job.hosted is not None:
            store.wait_for(["ended"], _LINGER_SECONDS)

    def _export(self, variable: str, value: str) -> None:
        """Workers inherit this process's environment, and torch gives a handler no other way to reach them."""
        self._replaced_variables.setdefault(variable, os.environ.get(variable))
        os.environ[variable] = value

    def _restore_variables(self) -> None:
        """A program that calls `elastic_launch` goes on afterwards, and may launch again."""
        for variable, value in self._replaced_variables.items():
            if value is None:
                os.environ.pop(variable, None)
            else:
                os.environ[variable] = value
