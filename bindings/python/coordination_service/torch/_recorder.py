"""Asks PyTorch's flight recorder which collectives have not finished."""

import functools
import json
from collections.abc import Callable
from typing import Any

import torch

# The first that occurs in the recorder's name for an operation counts. NCCL's barrier is an `all_reduce_barrier`.
_KINDS = (
    "all-reduce",
    "all-gather",
    "all-to-all",
    "reduce-scatter",
    "barrier",
    "broadcast",
    "gather",
    "scatter",
    "reduce",
)

# By the group's name: the number and the kind of its oldest.
Unfinished = dict[str, tuple[int, str]]


class Recorder:
    """That of one backend."""

    def __init__(self, dump: Callable[[bool, bool], bytes]) -> None:
        self._dump = dump
        self._counts: dict[str, dict[str, str]] = {}
        self._unfinished: Unfinished | None = None
        self.has_entered = False

    def poll(self) -> Unfinished:
        """Gives what has been unfinished since the poll before, and sets `has_entered`."""
        earlier, self._counts = self._counts, json.loads(self._dump(False, False)).get("pg_status", {})
        self.has_entered = _entries(earlier) != _entries(self._counts)
        is_level = all(
            it["last_enqueued_collective"] == it["last_completed_collective"] for it in self._counts.values()
        )
        if is_level or earlier != self._counts:
            self._unfinished = None
            return {}
        # The records can take 50 ms to read, so they are read once, and only while the task waits.
        if self._unfinished is None:
            self._unfinished = _oldest(json.loads(self._dump(True, True)).get("entries", []))
        return self._unfinished


def recorder_of(backend: str) -> Recorder | None:
    c10d = vars(torch._C._distributed_c10d)
    if backend == "nccl2":
        return Recorder(functools.partial(c10d["_dump_fr_trace_json"], backend=backend))
    dump = c10d.get({"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}.get(backend, ""))
    return Recorder(dump) if dump else None


def _entries(counts: dict[str, dict[str, str]]) -> list[str]:
    return [it["last_enqueued_collective"] for it in counts.values()]


def _oldest(records: list[dict[str, Any]]) -> Unfinished:
    oldest: dict[str, dict[str, Any]] = {}
    for record in records:
        if not (record["retired"] or record["is_p2p"] or record["state"] == "completed"):
            oldest.setdefault(record["process_group"][0], record)
    kinds = {group: _kind(record["profiling_name"]) for group, record in oldest.items()}
    return {group: (oldest[group]["collective_seq_id"], kind) for group, kind in kinds.items() if kind}


def _kind(name: str) -> str | None:
    """A batch of operations has none, and cannot be compared."""
    return next((kind for kind in _KINDS if kind.replace("-", "") in name.replace("_", "")), None)
