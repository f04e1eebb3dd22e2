"""The control plane of a multi-process job: membership, keys, barriers, and the root cause of a failure.

    import coordination_service as service

    with service.Agent.connect_from_env() as agent:
        ids = agent.world().all_gather("id", b"...", timeout=60)

A timeout is a number of seconds or a `timedelta`, and `None` means no limit. Every wait releases the GIL, and
Ctrl-C ends it. In a forked child, inherited handles refuse calls, and new ones work.
"""

from ._errors import (
    AbortedError,
    AlreadyExistsError,
    CancelledError,
    DataLossError,
    DeadlineExceededError,
    Error,
    FailedPreconditionError,
    InternalError,
    InvalidArgumentError,
    NotFoundError,
    OutOfRangeError,
    PermissionDeniedError,
    ResourceExhaustedError,
    UnauthenticatedError,
    UnavailableError,
    UnimplementedError,
    UnknownError,
)
from ._native import (
    Agent,
    Coordinator,
    Group,
    ItemGuard,
    LockGuard,
    Pending,
    Section,
    Store,
    Tracker,
    Watch,
    __version__,
    viewer_key,
)
from ._records import Device, GlobalDevice, HistoryEntry, HostStatus, Limits, Status, TaskId, TaskStatus, WatchEvent

__all__ = [
    "AbortedError",
    "Agent",
    "AlreadyExistsError",
    "CancelledError",
    "Coordinator",
    "DataLossError",
    "DeadlineExceededError",
    "Device",
    "Error",
    "FailedPreconditionError",
    "GlobalDevice",
    "Group",
    "HistoryEntry",
    "HostStatus",
    "InternalError",
    "InvalidArgumentError",
    "Limits",
    "ItemGuard",
    "LockGuard",
    "NotFoundError",
    "OutOfRangeError",
    "Pending",
    "PermissionDeniedError",
    "ResourceExhaustedError",
    "Section",
    "Tracker",
    "Status",
    "Store",
    "TaskId",
    "TaskStatus",
    "UnauthenticatedError",
    "UnavailableError",
    "UnimplementedError",
    "UnknownError",
    "Watch",
    "WatchEvent",
    "__version__",
    "viewer_key",
]

# Tracebacks and pickles then use the public names.
_RECORDS = (Device, GlobalDevice, HistoryEntry, HostStatus, Limits, Status, TaskId, TaskStatus, WatchEvent)
for _class in (Error, *Error.__subclasses__(), *_RECORDS):
    _class.__module__ = __name__
