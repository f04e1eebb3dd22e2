"""Checks each import that a standby has made early, when the released script comes to it."""

import builtins
import os
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import sitecustomize as hook


class Import(NamedTuple):
    """What one of the script's imports has met in the standby."""

    variables: dict[str, str]
    read: set[str]
    is_after_join: bool
    # The warning filters that it has put first.
    filters: list[Any]
    # A handler keeps the stream that it was made with.
    has_made_handler: bool


class EarlyImports:
    """`give_up` gets the reason why a warm start would differ from a cold one, and does not return."""

    def __init__(self, first_variables: dict[str, str], give_up: Callable[[str], None]) -> None:
        self._first_variables = first_variables
        self._give_up = give_up
        # Those that the script has yet to ask for, by module.
        self.pending: dict[str, Import] = {}
        # The top-level modules that have been looked for, which begin with the standby's own.
        self.sought = {"select", "collections", "contextlib", "typing", "warnings"}
        self.variables_set: dict[str, str] = {}
        # The variables that the script changed in the run which the standby has followed.
        self.changed_by_script: set[str] = set()
        # As they are at the release.
        self._notes: hook.Notes
        self._streams = sys.stdout, sys.stderr
        self._searched: set[str] = set()
        self._loaded: dict[str, Any] = {}
        self._pid = os.getpid()

    def find_shadow(self, directories: Iterable[str]) -> str | None:
        for directory in filter(os.path.isdir, directories):
            for entry in os.listdir(directory):
                path = os.path.join(directory, entry)
                is_module = entry.endswith((".py", ".so")) or os.path.exists(os.path.join(path, "__init__.py"))
                if is_module and entry.partition(".")[0] in self.sought and not path.startswith(hook.INSTALLED):
                    return f"{path!r} shadows a module"
        return None

    def watch(self, notes: hook.Notes) -> None:
        """Call it at the release."""
        self._notes = notes
        self._streams, self._searched, self._loaded = (sys.stdout, sys.stderr), set(sys.path), dict(sys.modules)
        machinery = vars(sys.modules["_frozen_importlib"])
        by_statement, by_call = builtins.__import__, machinery["_gcd_import"]

        def import_by_statement(
            name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0
        ) -> Any:
            if self.pending and not level:
                self._check(name, fromlist)
            return by_statement(name, globals, locals, fromlist, level)

        def import_by_call(name: str, package: str | None = None, level: int = 0) -> Any:
            if self.pending and not level:
                self._check(name, None)
            return by_call(name, package, level)

        builtins.__import__ = hook.as_importlibs(import_by_statement)
        machinery["_gcd_import"] = hook.as_importlibs(import_by_call)

    def _check(self, name: str, members: Sequence[str] | None) -> None:
        parts = name.split(".")
        modules = [".".join(parts[: end + 1]) for end in range(len(parts))]
        for module in modules + [f"{name}.{member}" for member in members or ()]:
            if (met := self.pending.pop(module, None)) and os.getpid() == self._pid:
                self._catch_up(met)

    def _catch_up(self, met: Import) -> None:
        added = {entry for entry in sys.path if isinstance(entry, str)} - self._searched
        self._searched.update(added)
        why = self._find_changed_variable(met)
        if not hook.has_joined():
            why = why or self.find_shadow(map(os.path.abspath, added)) or self._find_replaced_module()
            if met.has_made_handler and (sys.stdout, sys.stderr) != self._streams:
                why = why or "the script redirects its output before an import that logs"
        if why:
            sys.stdout.flush()
            sys.stdout, sys.stderr = self._streams
            self._give_up(why)
        filters: Any = warnings.filters
        filters[:] = met.filters + [it for it in filters if it not in met.filters]

    def _find_replaced_module(self) -> str | None:
        """A script may block a module with `None`, or put another in its place."""
        for name in self.sought & sys.modules.keys():
            module: object = sys.modules[name]
            is_replaced = module is not self._loaded[name] if name in self._loaded else module is None
            if is_replaced:
                return f"the script replaces the module {name}"
        return None

    def _find_changed_variable(self, met: Import) -> str | None:
        changed = self.changed_by_script | self._notes.changed
        # Native code reads variables unseen, but its libraries are loaded before a task joins.
        for name in sorted(changed & met.read if met.is_after_join else changed):
            value = os.environ.get(name)
            if value == met.variables.get(name) or (value is not None and value == self.variables_set.get(name)):
                continue
            # So far the script has left it alone in both runs, and only the launcher has changed it.
            if name not in self._notes.changed and met.variables.get(name) == self._first_variables.get(name):
                continue
            return f"the script gives {name} another value than its imports have seen"
        return None
