"""Has a framework's task take its place in the coordinator's order of blame, before it closes its sockets or fails."""

import sys
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType

from . import Agent, Error
from ._errors import SUSPICION, describe

_waits: list[Callable[[BaseException], None]] = []


def closing(agent: Agent, stage: str, error: BaseException | None = None) -> None:
    """It does nothing in a forked child, nor once the agent has ended or the job has failed."""
    with suppress(Error):
        if agent.state == "running":
            first = agent.closing(stage, "" if error is None else describe(error)[1])
            if first is not None and error is not None:
                vars(error)[SUSPICION] = f"which may follow from this: {first}"


def wait_before_reporting(error: BaseException) -> None:
    """The end of an agent's `with` block calls it too. Ctrl-C is no peer's doing."""
    if isinstance(error, Exception | SystemExit):
        for wait in _waits:
            wait(error)


def hold_back_uncaught(wait: Callable[[BaseException], None]) -> None:
    """Has `wait` run before an exception is reported. Call it once the agent exists."""
    _waits.append(wait)
    report = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            if isinstance(error, Exception):
                wait(error)
        finally:
            report(kind, error, traceback)

    sys.excepthook = hook
