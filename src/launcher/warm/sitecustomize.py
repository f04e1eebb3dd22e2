"""What `run --warm` has each task's Python run before the script's first line.

It notes which installed modules the script imports, and which variables it sets before that. A standby first
replays those notes; see `coordinator_standby`. Only modules that Python has loaded anyway are imported here.

Each line of the notes is a word and its escaped arguments: `import MODULE`, `set NAME VALUE`, `unset NAME`,
`joined`, `file PATH STAMP` for a file of the user's own, and `path DIRECTORY` for an entry of `sys.path`.
"""

import os
import site
import sys

# Importing `typing` could hide a file of the user's that has such a name.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import FrameType
    from typing import Any, TypeVar

    Function = TypeVar("Function", bound=Callable[..., Any])

HERE = os.path.dirname(__file__)
MOST_LINES = 4096
MOST_CHANGES = 256
PLAIN = frozenset(b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_.,:=+-")
INSTALLED = tuple(
    os.path.join(directory, "")
    for directory in (os.path.dirname(os.__file__), *site.getsitepackages(), site.getusersitepackages())
)
# What `python -m` runs is the user's own, wherever it is installed.
MAIN_PACKAGE = sys.orig_argv[-len(sys.argv)].partition(".")[0] if sys.argv[0] == "-m" else "__main__"


def escape(word: str) -> str:
    return "".join(chr(byte) if byte in PLAIN else f"%{byte:02x}" for byte in os.fsencode(word))


def stamp(path: str) -> str:
    try:
        found = os.stat(path)
    except OSError:
        return "gone"
    return f"{found.st_ino}:{found.st_size}:{found.st_mtime_ns}"


def as_importlibs(function: "Function") -> "Function":
    """Tracebacks and warnings then skip its frames, as they skip those of the import that it is a part of."""
    function.__code__ = function.__code__.replace(co_filename="<frozen importlib._bootstrap>")
    return function


@as_importlibs
def find(name: str, path: "Sequence[str] | None", but: object) -> "ModuleSpec | None":
    for finder in sys.meta_path:
        if finder is not but and hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path)):
            return spec
    return None


def is_installed(spec: "ModuleSpec") -> bool:
    package = spec.name.partition(".")[0]
    places = [spec.origin or ""] if spec.has_location else spec.submodule_search_locations or []
    is_in_place = package == "coordination_service" or all(place.startswith(INSTALLED) for place in places)
    return is_in_place and package != MAIN_PACKAGE


def is_inside_installed_import() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        # An extension module has no frame of its own, but its loader has.
        if frame.f_code.co_name == "_load_unlocked" and is_installed(frame.f_locals["spec"]):
            return True
        frame = frame.f_back
    return False


def has_joined() -> bool:
    for thread in os.listdir("/proc/self/task"):
        try:
            with open(f"/proc/self/task/{thread}/comm", "rb") as name:
                if name.read().startswith(b"coord-"):
                    return True
        except OSError:
            pass
    return False


class Notes:
    """A finder that finds nothing. Nothing that it meets may reach the script."""

    def __init__(self, path: str, earlier: "list[str]") -> None:
        self._path, self._pid = path, os.getpid()
        self._lines = len(earlier)
        self._is_finding = False
        self._changes: list[list[str]] = []
        self._directories = set(sys.path)
        # The imports that are under way, each with whether the task had joined before it.
        self._begun: dict[str, bool] = {}
        # The variables that the script has set or unset.
        self.changed: set[str] = set()
        with open(path, "w") as file:
            file.writelines(earlier)
        self._write([["file", sys.argv[0], stamp(sys.argv[0])]])
        put, unset = os.putenv, os.unsetenv

        def putenv(name: bytes, value: bytes, /) -> None:
            put(name, value)
            self._note_change(["set", os.fsdecode(name), os.fsdecode(value)])

        def unsetenv(name: bytes, /) -> None:
            unset(name)
            self._note_change(["unset", os.fsdecode(name)])

        machinery = vars(sys.modules["_frozen_importlib"])
        load = machinery["_load_unlocked"]

        def load_and_note(spec: "ModuleSpec") -> object:
            module = load(spec)
            self._note_import(spec.name)
            return module

        vars(os).update(putenv=putenv, unsetenv=unsetenv)
        machinery["_load_unlocked"] = as_importlibs(load_and_note)
        sys.meta_path.insert(0, self)

    def _is_on(self) -> bool:
        return self._lines < MOST_LINES and os.getpid() == self._pid

    def _write(self, lines: "list[list[str]]") -> None:
        self._lines += len(lines)
        try:
            with open(self._path, "a") as file:
                file.writelines(" ".join(map(escape, words)) + "\n" for words in lines)
        except OSError:
            self._lines = MOST_LINES

    def _note_change(self, change: "list[str]") -> None:
        if os.getpid() != self._pid or is_inside_installed_import():
            return
        self.changed.add(change[1])
        # The package's own hook reads those variables when PyTorch is imported, but in a standby only later.
        is_ours = change[0] == "set" and change[1].startswith("COORDINATOR_")
        if len(self._changes) >= MOST_CHANGES or (is_ours and "torch" not in sys.modules):
            self._lines = MOST_LINES
        if self._is_on() and not change[1].startswith("COORDINATOR_"):
            self._changes.append(change)

    def _note_import(self, name: str) -> None:
        """An import that joins the job, or that never ends, is the program itself."""
        had_joined = self._begun.pop(name, None)
        if had_joined is None or not self._is_on():
            return
        if has_joined() and not had_joined:
            self._lines = MOST_LINES
        else:
            self._write([["joined"], ["import", name]] if had_joined else [["import", name]])

    @as_importlibs
    def find_spec(self, name: str, path: "Sequence[str] | None" = None, target: object = None) -> None:
        # `importlib.util.find_spec` asks too, and imports nothing.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked" if sys._getframe(1).f_back else False
        if self._is_finding or not (is_import and self._is_on()) or is_inside_installed_import():
            return
        self._is_finding = True
        try:
            spec = find(name, path, self)
        finally:
            self._is_finding = False
        directories = [entry for entry in sys.path if isinstance(entry, str) and entry not in self._directories]
        self._directories.update(directories)
        lines = [["path", os.path.abspath(entry)] for entry in directories]
        if spec is not None and is_installed(spec):
            self._begun[name] = has_joined()
            lines += self._changes
            self._changes = []
        elif spec is not None and spec.origin:
            lines.append(["file", spec.origin, stamp(spec.origin)])
        self._write(lines)


def run_hidden_sitecustomize() -> None:
    own = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, own)


def main() -> None:
    # The launcher's helper may be a Python too, and passes these variables on.
    is_task = os.environ.get("COORDINATOR_PROCESS", "").endswith(f"/{os.getpid()}")
    role, _, slot = os.environ.get("COORDINATOR_WARM", "").partition(" ") if is_task else ("", "", "")
    if role == "probe":
        # Had this file not run, the script would have started for real. So the launcher has given it to `-c pass`.
        os.environ["COORDINATOR_WARM"] = f"standby {slot}"
        os.execv(sys.executable, [sys.orig_argv[0], *sys.argv[1:]])
    if role == "standby":
        try:
            from coordinator_standby import stand_by

            stand_by(slot)
        except BaseException:
            # `site` would go on to the script.
            sys.excepthook(*sys.exc_info())
            os._exit(1)
        return
    leave_path(restores_variables=bool(role))
    run_hidden_sitecustomize()
    if role:
        Notes(f"{slot}.imports", [])


def leave_path(restores_variables: bool) -> None:
    sys.path.remove(HERE)
    if restores_variables:
        del os.environ["COORDINATOR_WARM"]
        if own := os.environ.pop("PYTHONPATH").removeprefix(HERE).removeprefix(os.pathsep):
            os.environ["PYTHONPATH"] = own


main()
