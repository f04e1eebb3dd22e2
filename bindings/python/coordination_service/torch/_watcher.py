"""A thread that tells the agent what no hook shows: unfinished collectives, and an exception in hand."""

import atexit
import logging
import sys
import threading
import time
from contextlib import ExitStack

from .. import Agent, _native
from .._errors import describe
from .._exit import exception_in_hand
from ._recorder import Recorder, recorder_of

_INTERVAL = 1.0


class Watcher:
    """That of one rendezvous."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        # By the group's name. A tracker that goes takes its counts with it.
        self.trackers: dict[str, _native.Tracker] = {}
        # Where no hook counts entries, this shows that there are some.
        self.pulse: _native.Tracker | None = None
        self._recorders: dict[str, Recorder | None] = {}
        self._handled = ""
        self._section = ExitStack()
        self._stopped = threading.Event()
        threading.Thread(target=self._run, name="coordinator-watcher", daemon=True).start()
        atexit.register(self.stop)

    def read_recorder(self, group: str, backend: str) -> None:
        if backend not in self._recorders:
            self._recorders[backend] = recorder_of(backend)
        if recorder := self._recorders[backend]:
            recorder.groups[group] = time.time_ns()

    def stop(self) -> None:
        self._stopped.set()
        self.trackers, self.pulse = {}, None

    def _run(self) -> None:
        with self._section:
            try:
                while not self._stopped.wait(_INTERVAL):
                    self._look()
            except Exception as error:
                logging.getLogger("coordination_service").warning("some hangs will go unseen: %r", error)

    def _look(self) -> None:
        error = exception_in_hand() or getattr(sys, "last_value", None)
        handled = describe(error)[1] if isinstance(error, Exception | SystemExit) else ""
        if handled != self._handled:
            self._handled = handled
            self._section.close()
            if handled:
                self._section.enter_context(self._agent.section(f"handling {handled}"))

        for recorder in filter(None, list(self._recorders.values())):
            for group, (number, kind) in recorder.poll().items():
                if tracker := self.trackers.get(group):
                    tracker.unfinished(number, kind)
            if recorder.has_entered and (pulse := self.pulse):
                pulse.enter("operation")
