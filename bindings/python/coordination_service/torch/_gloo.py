"""Has gloo read its peers' addresses 128 at a time, and not with two calls for each."""

import functools
import os
import posix
import threading
from contextlib import ExitStack
from datetime import timedelta
from typing import Any

import torch.distributed as dist

_VARIABLE = "GLOO_ENABLE_STORE_V2_API"
_making_group = threading.Lock()


@functools.cache
def read_in_bulk() -> None:
    """A bulk read waits for the store's timeout, and not the group's. So it is on only while those are equal."""
    group_class: Any = getattr(dist, "ProcessGroupGloo", None)
    if group_class is None:
        return
    initialize = group_class.__init__

    @functools.wraps(initialize)
    def in_bulk(self: Any, store: Any, *arguments: Any, **options: Any) -> None:
        given = dict(zip(("rank", "size", "timeout"), arguments, strict=False)) | options
        timeout = given.get("timeout", given.get("options", dist.default_pg_timeout))
        timeout = getattr(timeout, "_timeout", timeout)
        with ExitStack() as undo:
            if _VARIABLE not in os.environ and isinstance(timeout, timedelta) and _making_group.acquire(blocking=False):
                undo.callback(_making_group.release)
                undo.callback(store.set_timeout, store.timeout)
                undo.callback(posix.unsetenv, _VARIABLE)
                store.set_timeout(timeout)
                # Only gloo is to see it: neither the script, nor `--warm` as a change that the script has made.
                posix.putenv(_VARIABLE, "1")
            initialize(self, store, *arguments, **options)

    group_class.__init__ = in_bulk
