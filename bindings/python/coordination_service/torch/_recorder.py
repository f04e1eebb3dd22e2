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
# gloo finishes out of order, so its counts can hide an unfinished collective. They are believed for so many polls.
_POLLS_IN_DOUBT = 5


class Recorder:
    """That of one backend."""

    def __init__(self, dump: Callable[[bool, bool], bytes], is_in_order: bool) -> None:
        self._dump, self._is_in_order = dump, is_in_order
        self._counts: dict[str, dict[str, str]] = {}
        self._still_polls = 0
        self._unfinished: Unfinished | None = None
        self.has_entered = False
        # When each was made, by its name. A group that was destroyed may have had the name, and left records.
        self.groups: dict[str, int] = {}

    def poll(self) -> Unfinished:
        """Gives what has been unfinished since the poll before, and sets `has_entered`."""
        earlier, self._counts = self._counts, json.loads(self._dump(False, False)).get("pg_status", {})
        self.has_entered = _entries(earlier) != _entries(self._counts)
        self._still_polls = self._still_polls + 1 if earlier == self._counts else 0
        is_level = _entries(self._counts) == [it["last_completed_collective"] for it in self._counts.values()]
        if self._still_polls == 0 or (is_level and (self._is_in_order or self._still_polls < _POLLS_IN_DOUBT)):
            self._unfinished = None
            return {}
        # The records can take 50 ms to read, so they are read once in each pause.
        if self._unfinished is None:
            records = json.loads(self._dump(True, True)).get("entries", [])
            self._unfinished = _oldest([record for record in records if self._is_current(record)])
        return self._unfinished

    def _is_current(self, record: dict[str, Any]) -> bool:
        made = self.groups.get(record["process_group"][0])
        return made is not None and record["time_created_ns"] >= made


def recorder_of(backend: str) -> Recorder | None:
    c10d = vars(torch._C._distributed_c10d)
    if backend == "nccl2":
        return Recorder(functools.partial(c10d["_dump_fr_trace_json"], backend=backend), is_in_order=True)
    dump = c10d.get({"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}.get(backend, ""))
    return Recorder(dump, is_in_order=backend != "gloo") if dump else None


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
