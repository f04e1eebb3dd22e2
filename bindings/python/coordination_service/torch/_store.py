"""PyTorch's own TCPStore client, connected to a listener in this process that serves one of our stores."""

import inspect
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import TCPStore

from .. import _native

# Torch's C++ holds a store without its Python half, and would hand it back as a plain TCPStore.
_every_store: list["Store"] = []


def connect(client: TCPStore, initialize: Callable[..., None], port: int, timeout: timedelta) -> None:
    """Makes `client` one of the listener at `port`. `initialize` is TCPStore's constructor."""
    # The listener is on loopback and speaks no TLS, which these would turn on.
    names = [name for name in os.environ if name.startswith("TORCH_TCPSTORE_TLS")]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        initialize(client, "127.0.0.1", port, is_master=False, timeout=max(timeout, timedelta(seconds=30)))
    finally:
        os.environ.update(hidden)
    client.set_timeout(max(timeout, timedelta(0)))


def _confirmed(write: str) -> Callable[..., None]:
    """A write gets no reply, so a call that has one follows it."""

    def call(self: TCPStore, *arguments: Any, **options: Any) -> None:
        getattr(TCPStore, write)(self, *arguments, **options)
        self.check([])

    return call


class Store(TCPStore):
    """A `TCPStore` that keeps its keys in `store`, which may be scoped to a directory.

    A timeout raises `DistStoreError`. Any other failure is printed, and raises `DistNetworkError` from then on.
    """

    def __init__(self, store: _native.Store, timeout: timedelta = timedelta(minutes=5)) -> None:
        if not isinstance(store, _native.Store):
            raise TypeError(f"expected a coordination_service.Store, such as agent.store(), not {type(store).__name__}")
        # The listener may chance to get the number of MASTER_PORT, which the wrapped constructor would redirect.
        connect(self, inspect.unwrap(TCPStore.__init__), _native._serve_tcpstore(store), timeout)
        _every_store.append(self)

    set = _confirmed("set")
    append = _confirmed("append")
    multi_set = _confirmed("multi_set")
    queue_push = _confirmed("queue_push")
