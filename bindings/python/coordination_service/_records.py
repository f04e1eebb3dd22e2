"""Plain data that the calls take and return."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypedDict

if TYPE_CHECKING:
    from ._errors import Error


@dataclass(frozen=True, order=True)
class TaskId:
    """One task of one job, shown as `worker:0`. Wherever one is taken, so is that text, or a worker's number."""

    job: str
    index: int

    def __str__(self) -> str:
        return f"{self.job}:{self.index}"


@dataclass(frozen=True)
class TaskStatus:
    """What the coordinator knows of one task. The fields about its process are None until one has registered."""

    task: TaskId
    state: Literal["disconnected", "connected", "error"]
    incarnation: int | None
    host: str | None
    pid: int | None
    since_heartbeat: float | None
    """In seconds."""
    error: "Error | None"


class WatchEvent(NamedTuple):
    """One change to a watched key. The value is None if the key was deleted."""

    key: str
    value: bytes | None


@dataclass(frozen=True)
class Device:
    """A device as its own task describes it. The ordinal is its number within the task."""

    ordinal: int
    name: str = ""
    vendor: str = ""
    kind: str = ""
    attributes: dict[str, str] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class GlobalDevice:
    """A device with its place in the cluster. Global ids count from 0, in task order."""

    global_id: int
    task: TaskId
    device: Device


class Limits(TypedDict, total=False):
    """What a coordinator allows. Past a limit, the caller gets `ResourceExhaustedError` and can carry on."""

    value_bytes: int
    store_bytes: int
    key_bytes: int
    watch_bytes: int
    handshake_bytes: int
    calls_in_flight: int
    connections: int


class HistoryEntry(TypedDict):
    """One thing that has happened, as `coordinator history --json` prints it."""

    id: int
    time: str
    generation: int
    kind: str
    task: str | None
    host: str | None
    message: str
    count: int


class _Ranks(TypedDict):
    """The ranks from `start` up to, but not including, `end`."""

    start: int
    end: int


class HostStatus(TypedDict):
    """One of the `hosts` in the status of a job across hosts."""

    host: str
    state: str
    """`active`, `spare`, `waiting`, `draining`, `set_aside`, `unfit`, `lost` or `left`. Later releases may add more."""
    since: str | None
    """When it came into that state, unless that was before this coordinator started."""
    ranks: _Ranks
    failures: int
    """How many restarts it has been the root cause of."""
    summary: str


class Status(dict[str, Any]):
    """The fields of `coordinator status --json`. As a string, it is what `coordinator status` prints."""

    def __init__(self, fields: dict[str, Any], text: str) -> None:
        super().__init__(fields)
        self._text = text

    def __str__(self) -> str:
        return self._text
