"""Has heartbeats carry how far the task has come in each process group, so that a hang can be laid to its rank."""

import atexit
import functools
import logging
import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from .. import Agent, _native
from ._store import Store

_HOOK_ID = 0x636F6F7264
_OPERATIONS = {
    "ALLGATHER": "all-gather",
    "ALLREDUCE": "all-reduce",
    "ALLTOALL": "all-to-all",
    "BARRIER": "barrier",
    "BROADCAST": "broadcast",
    "GATHER": "gather",
    "RECV": "receive",
    "REDUCE": "reduce",
    "REDUCE_SCATTER": "reduce-scatter",
    "SCATTER": "scatter",
    "SEND": "send",
}

_c10d: Any = dist.distributed_c10d
# The latest rendezvous: its agent, its scope, and whether torch's ranks are the tasks' own.
_job: tuple[Agent, str, bool] | None = None
# By the group's name. A tracker that goes takes its counts with it.
_trackers: dict[str, _native.Tracker] = {}


def follow_groups(agent: Agent, scope: str, rank: int) -> None:
    """Call it at each rendezvous, before the groups are made. A torch with no hooks is not followed."""
    global _job
    if not hasattr(dist.ProcessGroup, "register_pre_hook"):
        return
    if _job is None:
        register = _c10d._register_process_group

        def register_and_follow(name: str, group: Any) -> None:
            register(name, group)
            try:
                _follow(name, group)
            except Exception as error:
                # The script must run all the same.
                logging.getLogger("coordination_service").warning("a hang in a group will go unseen: %r", error)

        _c10d._register_process_group = register_and_follow
        atexit.register(_unhook_all)
    _job = (agent, scope, rank == agent.rank)
    _trackers.clear()


def stop_following(group: Any) -> None:
    """Call it when a group is destroyed. After an error its counts stay, since they may explain that."""
    if _job is not None:
        group.unregister_pre_hook(_HOOK_ID)
        if sys.exception() is None:
            _trackers.pop(_c10d._world.pg_names.get(group), None)


def _follow(name: str, group: Any) -> None:
    assert _job is not None
    agent, scope, has_own_ranks = _job
    # A later `init_process_group` may have had a store of its own, and other members.
    store = _c10d._world.pg_map.get(group, (None, None))[1]
    while isinstance(store, _c10d.PrefixStore):
        store = store.underlying_store
    # Each rank's group of itself alone may have the same name.
    if not isinstance(store, Store) or group.size() == 1:
        return
    words = _OPERATIONS.copy()
    backends = {group._get_backend(device).name() for device in group._device_types}
    if len(backends) > 1:
        # Ranks may interleave the backends' operations differently, so only their number can be compared.
        words = {name: word if name in ("SEND", "RECV") else "collective" for name, word in words.items()}
    elif backends != {"gloo"}:
        # NCCL's barrier is an all-reduce, and would meet one.
        words["BARRIER"] = words["ALLREDUCE"]
    if not has_own_ranks:
        del words["SEND"], words["RECV"]
    names: Any = vars(torch._C._distributed_c10d)["HookOpName"].__members__
    numbered = {int(number): words.get(word, "") for word, number in names.items()}
    operations = [numbered.get(number, "") for number in range(max(numbered) + 1)]
    _trackers[name] = agent.track(f"{scope}/{name}")
    list_ranks = functools.partial(_ranks, weakref.ref(group))
    group.register_pre_hook(_HOOK_ID, _native._TorchHook(_trackers[name], operations, list_ranks))


def _ranks(group: Any) -> list[int]:
    in_group = _c10d._world.pg_group_ranks[group()]
    return sorted(in_group, key=in_group.get)


def _unhook_all() -> None:
    """A group that outlives the interpreter could not free its hook."""
    for group in list(_c10d._world.pg_map):
        group.unregister_pre_hook(_HOOK_ID)
