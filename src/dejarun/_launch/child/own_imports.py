"""The libraries that the project's own code imports. A warm parent's child must import each of them too.

Otherwise a run could pass by using a module that only another tape's run asked for, or by what importing it did.
"""

import copy
import sys
from collections.abc import Iterable
from importlib.machinery import BuiltinImporter, ModuleSpec
from itertools import dropwhile
from types import FrameType, ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._engine.callers import outward
from dejarun._engine.paths import is_library
from dejarun._engine.replay.player import Player
from dejarun._engine.seam import Call, Lane
from dejarun._kinds.http.kind import is_model
from dejarun._patching import import_hook

_MACHINERY = ("importlib", "importlib._bootstrap", "_frozen_importlib")


def _add_finder(finder: Any) -> None:
    sys.meta_path.insert(sys.meta_path.index(BuiltinImporter), finder)


def _nearest(name: str, packages: Iterable[str]) -> str | None:
    """The innermost of the packages that holds the module `name`, or is that module."""
    while name and name not in packages:
        name = name.rpartition(".")[0]
    return name or None


class Witness:
    """Sees, in a new process, which modules are loaded for an import in the project's code.

    Those after the first call to a model, or the first live call, differ from tape to tape, and are not preloaded.
    """

    def __init__(self, player: Player) -> None:
        self.asked_for: set[str] = set()  # by the project's code itself
        self._late: set[str] = set()  # with all that they loaded in turn
        self._is_late = False
        player.before_calls.append(self._note_call)
        player.before_live_calls.append(self._end_the_start)
        _add_finder(self)

    def is_late(self, name: str) -> bool:
        return _nearest(name, self._late) is not None

    def _note_call(self, _: Lane, call: Call) -> None:
        with context.passthrough():
            self._is_late = self._is_late or is_model(call.kind, call.request)

    def _end_the_start(self) -> None:
        self._is_late = True

    def find_spec(self, name: str, *_: object) -> None:
        callers = _callers_within_an_import(sys._getframe())
        self.asked_for.discard(name)  # it was only looked for before
        self._late.discard(name)
        if callers is not None and self._is_late:
            self._late.add(name)
        elif callers == 0:
            self.asked_for.add(name)


def _callers_within_an_import(start: FrameType) -> int | None:
    """How many libraries' frames lie between a finder and an import in the project's code. None if it made none."""
    count, is_importing = 0, False
    for frame in dropwhile(lambda frame: not _is_machinery(frame), outward(start)):
        file = frame.f_code.co_filename
        if not file.startswith("<") and not is_library(file):
            return count if is_importing else None
        is_importing = _is_machinery(frame)
        count += not is_importing
    return None


def _is_machinery(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") in _MACHINERY


class Hidden:
    """Keeps preloaded modules out of sight until they are imported, each with its submodules.

    Attributes:
        waiting: What has not been imported yet, by the name that the project's code asks for.
    """

    def __init__(self, asked_for: Iterable[str]) -> None:
        known = (name for name in asked_for if getattr(sys.modules.get(name), "__dict__", {}).get("__spec__"))
        self.waiting: dict[str, dict[str, ModuleType]] = {name: {} for name in known}
        for name, module in list(sys.modules.items()):
            if (package := _nearest(name, self.waiting)) is not None:
                self.waiting[package][name] = module

    def hide(self) -> None:
        for name, modules in self.waiting.items():
            package, _, attribute = name.rpartition(".")
            if (names := getattr(sys.modules.get(package), "__dict__", {})).get(attribute) is modules[name]:
                del names[attribute]
        for modules in self.waiting.values():
            for name in modules:
                sys.modules.pop(name, None)
        _add_finder(self)

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name not in self.waiting:
            return None
        spec: ModuleSpec = copy.copy(vars(self.waiting[name][name])["__spec__"])
        spec.name, spec.loader = name, _Revealer(self, name, spec.loader)  # type: ignore[assignment]
        return spec


class _Revealer:
    """A loader that puts the preloaded module in the place of the empty one that an import has made."""

    def __init__(self, hidden: Hidden, name: str, loader: Any) -> None:
        self._hidden, self._name, self._loader = hidden, name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def create_module(self, _: ModuleSpec) -> None:
        return None

    def exec_module(self, _: ModuleType) -> None:
        modules = self._hidden.waiting.pop(self._name)
        sys.modules.update(modules)
        import_hook.note_loaded(modules)
