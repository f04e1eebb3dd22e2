"""What a `TCPStore` on `MASTER_PORT` is under `coordinator run`: a client of one store that all hosts share."""

import functools
import os
from collections.abc import Callable
from datetime import timedelta

from torch._C._distributed_c10d import TCPStore

from .. import _native
from .._job import agent_in_use
from ._store import connect


def redirect(client: TCPStore, initialize: Callable[..., None], generation: str, timeout: timedelta) -> None:
    """Even one that asks to be the server becomes a client, as under torchrun."""
    connect(client, initialize, _listener(os.getpid(), generation), timeout)


@functools.cache
def _listener(_pid: int, generation: str) -> int:
    agent = agent_in_use()
    stores = (_native.Store.connect_from_env() if agent is None else agent.store()).scoped("torch/master-port")
    # What a task's child writes outlasts its generation, since a child is no task.
    stores.delete(str(int(generation) - 1))
    return _native._serve_tcpstore(stores.scoped(generation))
