"""Has heartbeats carry how far the task has come in each process group, so that a hang can be laid to its rank."""

import atexit
import functools
import logging
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist

from .. import Agent, _native
from ._store import Store
from ._watcher import Watcher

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
_has_hooks = hasattr(dist.ProcessGroup, "register_pre_hook")
# The latest rendezvous: its agent, its scope, whether torch's ranks are the tasks' own, and its watcher.
_job: tuple[Agent, str, bool, Watcher] | None = None


def follow_groups(agent: Agent, scope: str, rank: int) -> None:
    """Call it at each rendezvous, before the groups are made."""
    global _job
    if _job is not None:
        _job[3].stop()
    else:
        register = _c10d._register_process_group

        def register_and_follow(name: str, group: Any) -> None:
            register(name, group)
            try:
                _follow(name, group)
            except Exception as error:
                # The script must run all the same.
                logging.getLogger("coordination_service").warning("a hang in a group will go unseen: %r", error)

        _c10d._register_process_group = register_and_follow
        if _has_hooks:
            atexit.register(_unhook_all)
        else:
            _count_transfers()
            # Such a release records nothing for gloo unless it is asked to.
            os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "2000"))
    _job = (agent, scope, rank == agent.rank, Watcher(agent))


def stop_following(group: Any) -> None:
    """Call it when a group is destroyed. After an error its counts stay, since they may explain that."""
    if _has_hooks:
        group.unregister_pre_hook(_HOOK_ID)
    if _job is not None and sys.exception() is None:
        watcher = _job[3]
        watcher.trackers.pop(_c10d._world.pg_names.get(group), None)
        if not watcher.trackers:
            watcher.pulse = None


def _follow(name: str, group: Any) -> None:
    assert _job is not None
    agent, scope, has_own_ranks, watcher = _job
    # A later `init_process_group` may have had a store of its own, and other members.
    store = _c10d._world.pg_map.get(group, (None, None))[1]
    while isinstance(store, _c10d.PrefixStore):
        store = store.underlying_store
    # Each rank's group of itself alone may have the same name.
    if not isinstance(store, Store) or group.size() == 1:
        return
    tracker = watcher.trackers[name] = agent.track(f"{scope}/{name}")
    backends = {group._get_backend(device).name() for device in group._device_types}
    if len(backends) == 1:
        watcher.read_recorder(name, *backends)
    if _has_hooks:
        list_ranks = functools.partial(_ranks, weakref.ref(group))
        group.register_pre_hook(_HOOK_ID, _native._TorchHook(tracker, _operations(backends, has_own_ranks), list_ranks))
    elif watcher.pulse is None:
        watcher.pulse = agent.track(f"{scope}/pulse/{agent.rank}")


def _operations(backends: set[str], has_own_ranks: bool) -> list[str]:
    """Our words, by torch's numbers."""
    words = _OPERATIONS.copy()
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
    return [numbered.get(number, "") for number in range(max(numbered) + 1)]


def _count_transfers() -> None:
    """With no hooks. Unlike collectives, transfers all begin in Python."""

    def counting(method: Any, count: Any) -> Any:
        @functools.wraps(method)
        def call(group: Any, *arguments: Any, **options: Any) -> Any:
            if _job is not None and _job[2] and (tracker := _job[3].trackers.get(_c10d._world.pg_names.get(group))):
                peer: Any = options.get("dstRank", options.get("srcRank", arguments[1] if arguments[1:] else None))
                with suppress(TypeError, ValueError):
                    count(tracker, lambda: dist.get_global_rank(group, peer))
            return method(group, *arguments, **options)

        # By this name the binding knows a subclass's call of `super()`, which it would otherwise send back.
        named: Any = call
        named.__code__ = named.__code__.replace(co_name=method.__name__)
        return named

    group: Any = dist.ProcessGroup
    group.send = counting(group.send, lambda tracker, peer: tracker.send(peer()))
    group.recv = counting(group.recv, lambda tracker, peer: tracker.receive(peer()))
    group.recv_anysource = counting(group.recv_anysource, lambda tracker, _: tracker.receive_from_any())


def _ranks(group: Any) -> list[int]:
    in_group = _c10d._world.pg_group_ranks[group()]
    return sorted(in_group, key=in_group.get)


def _unhook_all() -> None:
    """A group that outlives the interpreter could not free its hook."""
    for group in list(_c10d._world.pg_map):
        group.unregister_pre_hook(_HOOK_ID)
