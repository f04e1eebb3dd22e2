"""Has gloo read its peers' addresses 128 at a time, and not with two calls for each."""

import functools
import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist


@functools.cache
def read_in_bulk() -> None:
    """Call it before the first group is made, which is when gloo reads the variable."""
    group_class: Any = getattr(dist, "ProcessGroupGloo", None)
    if group_class is None or "GLOO_ENABLE_STORE_V2_API" in os.environ:
        return
    os.environ["GLOO_ENABLE_STORE_V2_API"] = "1"
    initialize = group_class.__init__

    # A bulk read waits for as long as the store says, where single reads wait for as long as the group does.
    @functools.wraps(initialize)
    def with_groups_timeout(self: Any, store: dist.Store, *arguments: Any, **options: Any) -> None:
        given = dict(zip(("rank", "size", "timeout"), arguments, strict=False)) | options
        timeout = given.get("timeout", given.get("options", dist.default_pg_timeout))
        stores_timeout = store.timeout
        store.set_timeout(timeout if isinstance(timeout, timedelta) else timeout._timeout)
        try:
            initialize(self, store, *arguments, **options)
        finally:
            store.set_timeout(stores_timeout)

    group_class.__init__ = with_groups_timeout
