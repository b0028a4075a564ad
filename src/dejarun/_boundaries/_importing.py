"""Runs a boundary's `install` as soon as its library has been imported."""

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._errors import DejarunError


class _Finder:
    def __init__(self) -> None:
        self._actions: dict[str, list[Callable[[ModuleType], None]]] = {}

    def add(self, name: str, action: Callable[[ModuleType], None]) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._actions.setdefault(name, []).append(action)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if (spec := finder.find_spec(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
                return spec
        return None

    def loaded(self, name: str, module: ModuleType) -> None:
        for action in self._actions.pop(name, ()):
            action(sys.modules.get(name, module))


class _Loader:
    """Stands in for a module's loader until the module starts to run."""

    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        name = module.__spec__.name
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._finder.loaded(name, module)


_finder = _Finder()
_installing: dict[int, list[tuple[str, ModuleType]]] = {}


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with the module `name`: now if it is loaded, else right after it first runs."""
    _finder.add(name, action)


def watch(registry: list[tuple[str, str]]) -> bool:
    """Says whether this was the first call."""
    if _finder in sys.meta_path:
        return False
    sys.meta_path.insert(0, _finder)
    for library, boundary in registry:
        when_imported(library, lambda module, boundary=boundary: _install(boundary, module))  # type: ignore[misc]
    return True


def _install(boundary: str, module: ModuleType) -> None:
    """One at a time, in a thread: importing a boundary may import a library whose boundary is that same one."""
    waiting = _installing.setdefault(get_ident(), [])
    waiting.append((boundary, module))
    if len(waiting) == 1:
        try:
            for each in waiting:
                _install_now(*each)
        finally:
            del _installing[get_ident()]


def _install_now(boundary: str, module: ModuleType) -> None:
    lane = context.here()
    try:
        with context.live():
            import_module(f"dejarun._boundaries.{boundary}").install(module)
    except Exception as error:
        problem = DejarunError(f"this version of {module.__name__} cannot be intercepted: {error!r}")
        if lane is None:
            raise problem from error
        lane.run.lose(problem)
