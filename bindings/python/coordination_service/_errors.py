"""The exceptions: one class for each of the library's codes."""

from collections.abc import Sequence
from typing import ClassVar

from ._records import TaskId


class Error(Exception):
    """What went wrong, with the root cause as data when it follows from a failure.

    It can be pickled. As a string it is one line, with the root cause, and with control characters escaped.
    """

    code: ClassVar[str] = "Unknown"
    """The name of its kind, such as `DeadlineExceeded`."""
    message: str
    """The text, without the root cause, and not escaped."""
    missing: Sequence[TaskId] = ()
    """The tasks that a wait which timed out was still waiting for."""
    origin: TaskId | None = None
    """The task that the root cause blames, if it blames one."""
    is_reported: bool = False
    """Whether that task reported the root cause itself, rather than being found dead."""
    _is_root: bool = False
    _cause: "Error | None" = None

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message

    @property
    def root_cause(self) -> "Error | None":
        """The failure that this error follows from: itself for a root cause, and None if nothing failed."""
        return self if self._is_root else self._cause


class CancelledError(Error):
    """The call or the barrier was cancelled."""

    code = "Cancelled"


class UnknownError(Error):
    """The outcome cannot be known, or no other code fits, as for another task's exception."""

    code = "Unknown"


class InvalidArgumentError(Error, ValueError):
    """An argument or a setting is wrong in itself."""

    code = "InvalidArgument"


class DeadlineExceededError(Error, TimeoutError):
    """A wait ran out of time."""

    code = "DeadlineExceeded"


class NotFoundError(Error):
    """The key is absent."""

    code = "NotFound"


class AlreadyExistsError(Error):
    """The key is present."""

    code = "AlreadyExists"


class PermissionDeniedError(Error):
    """The caller may not do this."""

    code = "PermissionDenied"


class ResourceExhaustedError(Error):
    """A limit was reached."""

    code = "ResourceExhausted"


class FailedPreconditionError(Error):
    """The call is not allowed in the present state."""

    code = "FailedPrecondition"


class AbortedError(Error):
    """A process was replaced, exited badly or was told to stop."""

    code = "Aborted"


class OutOfRangeError(Error):
    """A number overflowed."""

    code = "OutOfRange"


class UnimplementedError(Error):
    """The other end does not know this request."""

    code = "Unimplemented"


class InternalError(Error):
    """A call was ended by another task's failure or departure."""

    code = "Internal"


class UnavailableError(Error):
    """A task or the coordinator is gone."""

    code = "Unavailable"


class DataLossError(Error):
    """Data was lost or damaged."""

    code = "DataLoss"


class UnauthenticatedError(Error):
    """The token is wrong or missing."""

    code = "Unauthenticated"


# The attribute of an exception that names a likelier cause.
SUSPICION = "_coordination_service_suspicion"

_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def from_parts(
    code: str,
    message: str,
    detail: str,
    missing: list[TaskId],
    is_root: bool,
    cause: Error | None,
    origin: TaskId | None,
    is_reported: bool,
) -> Error:
    """Builds the exception for an error of the library's. The class says the code, so the text need not."""
    error = _CLASSES[code](detail)
    error.message = message
    error.missing = missing
    error.origin = origin
    error.is_reported = is_reported
    error._is_root = is_root
    error._cause = cause
    return error


def describe(error: BaseException | str) -> tuple[str, str]:
    """The code and the message with which an exception is reported to the other tasks."""
    code = "Aborted" if isinstance(error, SystemExit | KeyboardInterrupt) else "Unknown"
    if isinstance(error, str):
        text = error
    elif isinstance(error, Error):
        code, text = error.code, str(error)
    elif isinstance(error, SystemExit):
        text = f"it exited with code {error.code}" if isinstance(error.code, int) else f"it exited: {error.code}"
    else:
        text = _summary(error)
    if suspicion := getattr(error, SUSPICION, None):
        text += f" ({suspicion})"
    return code, text.encode(errors="backslashreplace").decode()


def _summary(error: BaseException) -> str:
    """The exception, and the first of those that led to it, since a clean-up that fails hides that one."""
    chain = [error]
    while (earlier := _earlier(chain[-1])) is not None and earlier not in chain:
        chain.append(earlier)
    return _line(error) if len(chain) == 1 else f"{_line(error)}, after {_line(chain[-1])}"


def _earlier(error: BaseException) -> BaseException | None:
    return error.__cause__ if error.__suppress_context__ else error.__context__


def _line(error: BaseException) -> str:
    """The type and the text, as a traceback ends. A group's text only counts its members, so the first follows."""
    try:
        lines = str(error).strip().splitlines()
    except Exception:
        lines = ["<it cannot be printed>"]
    # A worker's exception comes with its whole traceback as text.
    text = " ".join(lines if len(lines) < 3 else [lines[0], "...", lines[-1]])
    name = type(error).__name__
    line = f"{name}: {text}" if text else name
    if isinstance(error, BaseExceptionGroup):
        line += f", first {_line(error.exceptions[0])}"
    return line
