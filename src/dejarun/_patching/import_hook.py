"""Runs a boundary's `install` as soon as its library has been imported."""

import sys
from _thread import get_ident
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._errors import DejarunError
from dejarun._patching import versions

Action = Callable[[ModuleType], object]
_around: dict[str, Callable[[], AbstractContextManager[object]]] = {}


class _Finder:
    def __init__(self) -> None:
        self._actions: dict[str, list[Action]] = {}

    def add(self, name: str, action: Action) -> None:
        if name in sys.modules:
            action(sys.modules[name])
        else:
            self._actions.setdefault(name, []).append(action)

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            find = getattr(finder, "find_spec", None)  # the finder of an old `six` has none
            if find is not None and (spec := find(name, path, target)) is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec.loader, self)
                return spec  # type: ignore[no-any-return]
        return None

    def loaded(self, name: str, module: ModuleType) -> None:
        actions = self._actions.pop(name, [])
        for done, action in enumerate(actions):
            try:
                action(sys.modules.get(name, module))
            except BaseException:  # the import fails, and a second try must not pass unpatched
                self._actions[name] = actions[done:]
                raise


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
        with _around.get(name, nullcontext)():
            self._loader.exec_module(module)
        self._finder.loaded(name, module)


_finder = _Finder()
_installing: dict[int, list[tuple[Action, ModuleType]]] = {}
problems: list[DejarunError] = []  # of the libraries that are loaded and not patched


def when_imported(name: str, action: Action) -> None:
    """Call `action` with the module `name`: now if it is loaded, else right after it first runs."""
    _finder.add(name, action)


def note_loaded(modules: dict[str, ModuleType]) -> None:
    """Run what waits for modules that were put in `sys.modules` without an import."""
    for name in [name for name in _finder._actions if name in modules]:
        _finder.loaded(name, modules[name])


def around_import(name: str, manager: Callable[[], AbstractContextManager[object]]) -> None:
    """Run the module `name` inside `manager()`, when it is first imported."""
    _around[name] = manager
    when_imported(name, lambda _: None)


def patch_when_imported(name: str, patch: Action) -> None:
    """As `when_imported`, for a patch that may not fit the library's version. That never fails a recorded program."""
    when_imported(name, partial(_install, patch))


def watch(registry: list[tuple[str, str]]) -> bool:
    """Have each library patched when it is imported. Says whether this was the first call."""
    if _finder in sys.meta_path:
        return False
    sys.meta_path.insert(0, _finder)
    for library, boundary in registry:
        patch_when_imported(library, partial(_install_boundary, boundary))
    return True


def _install_boundary(boundary: str, module: ModuleType) -> None:
    import_module(f"dejarun.{boundary}").install(module)


def _install(patch: Action, module: ModuleType) -> None:
    """Run a thread's patches one at a time: importing a boundary may import a library that has that same one."""
    waiting = _installing.setdefault(get_ident(), [])
    waiting.append((patch, module))
    if len(waiting) == 1:
        try:
            for each in waiting:
                _install_now(*each)
        finally:
            del _installing[get_ident()]


def _install_now(patch: Action, module: ModuleType) -> None:
    package = module.__name__.partition(".")[0]
    try:
        with context.passthrough():
            if (why := versions.too_old(package)) is not None:
                raise DejarunError(f"this version of {package} cannot be intercepted: {why}")
            with versions.all_or_nothing(package) if package in versions.OLDEST else nullcontext():
                patch(module)
        return
    except DejarunError as error:
        problem = error
    except Exception as error:
        problem = DejarunError(f"this version of {package} cannot be intercepted: {error!r}")
    problems.append(problem)
    from dejarun._engine import startup

    lane = context.enclosing_lane() or context.process_lane()
    for run in (startup.of_service, None if lane is None else lane.run):
        if run is not None and not run.finished:
            run.abandon_tape(problem)
