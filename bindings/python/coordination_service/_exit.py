"""The hooks by which agents learn how their process ends. The first agent or coordinator installs them."""

import atexit
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from types import TracebackType
from typing import Any, NoReturn

from . import _native


def install_hooks() -> None:
    previous_hook = sys.excepthook

    def report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        try:
            # A mistake at the interactive prompt does not end the program.
            if not (hasattr(sys, "ps1") or sys.flags.inspect):
                _native._report_uncaught(error)
        finally:
            previous_hook(kind, error, traceback)

    sys.excepthook = report
    # The exception is still there if a later hook has replaced ours.
    atexit.register(lambda: _native._prepare_exit(getattr(sys, "last_value", None)))

    if "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process() is not None:
        end_agents_before_bare_exit()


def exception_in_hand() -> BaseException | None:
    """The one that the main thread is handling, in an `except` or a `finally` block."""
    handled: Any = sys._current_exceptions().get(threading.main_thread().ident or 0)
    # Python 3.11 gives what `sys.exc_info` would.
    error: BaseException | None = handled[1] if isinstance(handled, tuple) else handled
    return error


def is_cleaning_up() -> bool:
    return exception_in_hand() is not None


def handles_signals() -> bool:
    """Whether the program has a handler of its own for a signal that asks it to end."""
    handlers = map(signal.getsignal, (signal.SIGTERM, signal.SIGINT))
    return any(callable(handler) and handler is not signal.default_int_handler for handler in handlers)


def flush_output() -> None:
    with suppress(Exception):
        sys.stdout.flush()


def end_agents_before_bare_exit() -> None:
    """`os._exit` and `os.exec*` run no other hook. `multiprocessing` ends its children so, and so do some scripts."""
    bare_exit, pid = os._exit, os.getpid()

    def exit_after_agents(status: int) -> NoReturn:
        try:
            if os.getpid() == pid:
                _drop_signal_handlers()
                status = _native._end_agents(status)
        finally:
            bare_exit(status)

    def after_agents(execute: Callable[..., NoReturn]) -> Callable[..., NoReturn]:
        def call(path: Any, *arguments: Any, **options: Any) -> NoReturn:
            # `execvp` tries each directory of the search path.
            if os.getpid() == pid and (isinstance(path, int) or os.access(path, os.X_OK)):
                _native._end_agents(0)
            execute(path, *arguments, **options)

        return call

    os._exit = exit_after_agents
    os.execv, os.execve = after_agents(os.execv), after_agents(os.execve)


def _drop_signal_handlers() -> None:
    """As any other exit does. They would not run during the last shutdown, so Ctrl-C could not end it."""
    # Only the main thread may.
    with suppress(ValueError):
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                signal.signal(number, signal.SIG_DFL)
