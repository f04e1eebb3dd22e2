"""A standby: it imports what the running task has, and waits before the script's first line.

The launcher releases it with one line of changes to its variables. If a warm start might then differ from a cold
one, it says why and becomes a cold one.
"""

import os
import select
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any, NoReturn

import sitecustomize as hook
from coordinator_guards import EarlyImports, Import

# For how many times as long as it has had to wait for a processor it then sleeps.
MODESTY = 3
GPUS = ("/dev/nvidia", "/dev/kfd")

# Until the release, a package can put off here what depends on the task's variables.
at_release: list[Callable[[], None]] | None = []


def unescape(word: str) -> str:
    first, *rest = word.split("%")
    return os.fsdecode(first.encode() + b"".join(bytes.fromhex(part[:2]) + part[2:].encode() for part in rest))


def set_variables(variables: dict[str, str]) -> None:
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables)


def apply(change: list[str], variables: Any) -> None:
    if change[0] == "set":
        variables[change[1]] = change[2]
    else:
        variables.pop(change[1], None)


def random_states() -> dict[str, str]:
    """Those of the generators that a script can seed."""
    readers: dict[str, Callable[[Any], object]] = {
        "random": lambda module: hash(module.getstate()),
        "numpy.random": lambda module: [bytes(module.get_state()[1]), module.get_state()[2]],
        "torch": lambda module: module.get_rng_state().tolist(),
    }
    return {name: repr(read(sys.modules[name])) for name, read in readers.items() if name in sys.modules}


def count_log_handlers() -> int:
    return len(getattr(sys.modules.get("logging"), "_handlerList", ()))


def has_opened_gpu() -> bool:
    return any(os.path.realpath(f"/proc/self/fd/{number}").startswith(GPUS) for number in os.listdir("/proc/self/fd"))


def set_oom_score(score: str) -> str:
    with suppress(OSError), open("/proc/self/oom_score_adj", "r+") as file:
        earlier = file.read()
        file.seek(0)
        file.write(score)
        return earlier
    return "0"


class Reads:
    """Notes which variables Python code looks up. Copying them all is no look-up."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._kind: Any = type(os.environ)
        self._originals = get, iterate = self._kind.__getitem__, self._kind.__iter__
        listed: list[str] = []

        def getitem(variables: Any, name: str) -> Any:
            if listed and listed[-1] == name:
                listed.pop()
            else:
                self.names.add(os.fsdecode(name))
            return get(variables, name)

        def iterate_names(variables: Any) -> Iterator[str]:
            names = list(iterate(variables))
            # A loop over the names alone may go on to look up only those that it cares for.
            is_copy = sys._getframe(1).f_code.co_name == "__iter__"
            listed[:] = reversed(names) if is_copy else []
            return iter(names)

        kind: Any = self._kind
        kind.__getitem__, kind.__iter__ = getitem, iterate_names

    def stop(self) -> None:
        self._kind.__getitem__, self._kind.__iter__ = self._originals


class Standby:
    def __init__(self, slot: str) -> None:
        self._slot = slot
        self._first_variables = dict(os.environ)
        # The notes' lines from this one on cannot be replayed.
        self._limit = int(os.environ.pop("COORDINATOR_WARM_LIMIT", hook.MOST_LINES))
        self._release = os.open(f"{slot}.release", os.O_RDONLY)
        hook.leave_path(restores_variables=True)
        self._variables = dict(os.environ)
        self._oom_score = set_oom_score("1000")
        self._lines: list[str] = []
        self._waited = 0
        self._is_finding = False
        # What a warm start depends on.
        self._stamps = {path: hook.stamp(path) for path in (sys.argv[0], *hook.INSTALLED)}
        self._directories = {os.path.dirname(os.path.realpath(sys.argv[0])) if sys.argv[0] != "-m" else os.getcwd()}
        self._directories.update(filter(None, self._variables.get("PYTHONPATH", "").split(os.pathsep)))
        self._working_directory = os.getcwd()
        self._read: set[str] = set()
        self._early = EarlyImports(self._first_variables, self._give_up)
        # The variables that the script has changed since its last import before it joined.
        self._changed_late: set[str] = set()
        self._has_joined = False
        self._obstacle: str | None = None

    def _is_released(self, within: float) -> bool:
        return bool(select.select([self._release], [], [], within)[0])

    def _yield_processor(self) -> None:
        """Without privileges, a lowered priority could never be raised again."""
        with suppress(OSError), open("/proc/thread-self/schedstat") as file:
            waited = int(file.read().split()[1])
            if waited - self._waited > 5e6:
                self._is_released(within=MODESTY * min((waited - self._waited) / 1e9, 1))
                self._waited = waited

    def _become(self, variables: dict[str, str]) -> NoReturn:
        set_oom_score(self._oom_score)
        os.chdir(self._working_directory)
        os.execve(sys.executable, sys.orig_argv, variables)

    def _start_again_without(self) -> NoReturn:
        """An import cannot be undone, so a new standby stops before it."""
        self._become(self._first_variables | {"COORDINATOR_WARM_LIMIT": str(len(self._lines))})

    def _start_cold(self, why: str) -> NoReturn:
        sys.stdout.flush()
        print(f"coordinator: this task starts cold, since {why}", file=sys.stderr, flush=True)
        hooked = {"PYTHONPATH": self._first_variables["PYTHONPATH"], "COORDINATOR_WARM": f"task {self._slot}"}
        self._become(self._variables | hooked)

    @hook.as_importlibs
    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> None:
        if self._is_finding:
            return
        self._yield_processor()
        self._early.sought.add(name.partition(".")[0])
        self._is_finding = True
        try:
            spec = hook.find(name, path, self)
        finally:
            self._is_finding = False
        if spec is None or sys._getframe(2).f_code.co_name != "_find_and_load_unlocked":
            return
        if not hook.is_installed(spec):
            self._start_again_without()
        if spec.has_location and spec.origin:
            self._stamps[spec.origin] = hook.stamp(spec.origin)

    def _import(self, name: str) -> None:
        variables, states, reads = dict(os.environ), random_states(), Reads()
        filters, handlers = list(warnings.filters), count_log_handlers()
        try:
            __import__(name)
        except (Exception, SystemExit):
            # The script meets the same error in its own time.
            pass
        finally:
            reads.stop()
        self._read |= reads.names
        self._early.variables_set |= dict(os.environ.items() - variables.items())
        new_filters = list(takewhile(lambda it: it not in filters, warnings.filters))
        has_made_handler = count_log_handlers() > handlers
        self._early.pending[name] = Import(variables, reads.names, self._has_joined, new_filters, has_made_handler)
        if not self._has_joined:
            self._changed_late.clear()
        # Once a task has joined, it is too late to start cold for another value.
        if reads.names & self._changed_late or has_opened_gpu() or states.items() - random_states().items():
            self._start_again_without()

    def _replay(self, line: str) -> None:
        match words := [unescape(word) for word in line.removesuffix("\n").split(" ")]:
            case ["import", name] if name not in sys.modules:
                self._import(name)
            case ["set", _, _] | ["unset", _]:
                self._early.changed_by_script.add(words[1])
                self._changed_late.add(words[1])
                apply(words, os.environ)
            case ["joined"]:
                self._has_joined = True
            case ["file", path, stamp]:
                self._stamps[path] = stamp
            case ["path", directory]:
                self._directories.add(directory)
        self._lines.append(line)

    def prepare(self) -> None:
        """Follows the notes, which grow with each lazy import, until the release."""
        customize = hook.find("sitecustomize", None, None)
        if customize is None or hook.is_installed(customize):
            hook.run_hidden_sitecustomize()
        else:
            self._limit, self._obstacle = 0, f"{customize.origin!r} must run before any import"
        sys.meta_path.insert(0, self)
        while True:
            with open(f"{self._slot}.imports") as file:
                lines = [line for line in file if line.endswith("\n")]
            # The task may have started cold after all, and begun new notes.
            if lines[: len(self._lines)] != self._lines:
                self._become(self._first_variables)
            for line in lines[len(self._lines) : self._limit]:
                if self._is_released(within=0):
                    break
                self._replay(line)
            open(f"{self._slot}.ready", "w").close()
            if self._is_released(within=1):
                break
        sys.meta_path.remove(self)

    def _find_difference(self, earlier: dict[str, str]) -> str | None:
        for name in sorted(self._read):
            if earlier.get(name) != self._variables.get(name):
                return f"an import has read {name}, which has changed"
        for path, stamp in self._stamps.items():
            if hook.stamp(path) != stamp:
                return f"{path!r} has changed"
        return self._early.find_shadow(self._directories)

    def release(self) -> None:
        global at_release
        with open(self._release) as pipe:
            line = pipe.readline()
        if not line.endswith("\n"):
            os._exit(0)
        earlier = dict(self._variables)
        for change in filter(None, line.removesuffix("\n").split("\t")):
            apply([unescape(word) for word in change.split(" ")], self._variables)
        if why := self._obstacle or self._find_difference(earlier):
            self._start_cold(why)
        set_oom_score(self._oom_score)
        set_variables(self._variables | self._early.variables_set)
        deferred, at_release = at_release or [], None
        for call in deferred:
            call()
        self._early.watch(hook.Notes(f"{self._slot}.imports", self._lines))

    def _give_up(self, why: str) -> None:
        if not hook.has_joined():
            self._start_cold(why)
        print(f"coordinator: this warm task must start again, since {why}", file=sys.stderr, flush=True)
        os.kill(os.getpid(), 9)


def stand_by(slot: str) -> None:
    standby = Standby(slot)
    standby.prepare()
    standby.release()
