"""Loads the adapters that the `adapters` setting names, each when its library is imported."""

import os
import sys
from functools import partial
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec, module_from_spec
from types import ModuleType

from dejarun._engine import callers, context
from dejarun._engine.paths import PACKAGE
from dejarun._engine.run import Run
from dejarun._errors import DejarunError
from dejarun._kinds.kind import ADAPTER
from dejarun._patching import import_hook, patch, versions
from dejarun._settings import Settings
from dejarun._tape.records import ADAPTED

_CORRECT = "correct `adapters` in [tool.dejarun]"
_watched: set[tuple[str, str]] = set()


def watch(settings: Settings, project: str) -> None:
    """Install each adapter now, or as soon as its library is imported. Safe to repeat."""
    for library, adapter in settings.adapters:
        if (library, adapter) not in _watched:
            _watched.add((library, adapter))
            import_hook.patch_when_imported(library, partial(_install, adapter, project))


def prepare(run: Run) -> None:
    """Get a run's adapters ready. A replay stops here if its tape needs one that the settings lack."""
    libraries = [library for library, _ in run.settings.adapters]
    if lacking := sorted(run.facts(ADAPTED).keys() - set(libraries)):
        _refuse_if_used(run, lacking)
    watch(run.settings, run.paths.project)
    for library in libraries:
        run.declare(ADAPTED, library, True)
        if not run.replaying:
            run.at_finish(partial(_report_if_missing, run, library))


def _refuse_if_used(run: Run, libraries: list[str]) -> None:
    records = getattr(getattr(run, "recording", None), "packed", ())
    if any(ADAPTER in getattr(record, "request", ()) for record in records):
        pairs = ", ".join(f'"{library}" = "ADAPTER_MODULE"' for library in libraries)
        raise DejarunError(
            f"this tape was recorded with an adapter for {', '.join(libraries)}, and cannot be replayed without it. "
            f"Nothing was run.\n  Name it in pyproject.toml: [tool.dejarun] adapters = {{ {pairs} }}"
        )


def _report_if_missing(run: Run, library: str) -> None:
    """A library that is never imported may be a misspelling. None of it is run to find out."""
    parent, name = library, library
    while "." in name and (parent := name.rpartition(".")[0]) not in sys.modules:
        name = parent
    with context.passthrough():
        is_package = "." not in name or hasattr(sys.modules[parent], "__path__")
        exists = name in sys.modules or (is_package and find_spec(name) is not None)
    if not exists:
        run.uncaptured(f"{library}, which is to have an adapter: there is no such module", _CORRECT)


def _install(name: str, project: str, library: ModuleType) -> None:
    what = f"the adapter {name} for {library.__name__}"
    try:
        adapter = _imported(name, project)
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            cure = "Name it as a module, without .py" if name.endswith(".py") else f"Install it, or {_CORRECT}"
            raise DejarunError(f"{what} is not installed, nor in the project. {cure}.") from None
        raise DejarunError(f"{what} failed to import: {_described(error)}. Mend it, or {_CORRECT}.") from None
    if not callable(getattr(adapter, "install", None)):
        raise DejarunError(f"{what} has no function `install(module)`. Add one, or {_CORRECT}.")
    callers.count_as_ours(*getattr(adapter, "__path__", None) or [str(adapter.__file__)])
    before = dict(vars(library))
    try:
        with versions.all_or_nothing(library.__name__.partition(".")[0]):
            adapter.install(library)
    except Exception as error:
        raise DejarunError(
            f"{what} failed in `install`: {_described(error)}. Check that it is meant for this version of the library."
        ) from None
    for key, original in before.items():  # other modules may hold what it replaced, from `from library import ...`
        if callable(original) and (replacement := vars(library).get(key, original)) is not original:
            patch.note_replacement(original, replacement)
    patch.rebind_early_imports(but=adapter)


def _imported(name: str, project: str) -> ModuleType:
    """Import a module that is installed, or else is in the project, whose folder need not be on `sys.path`."""
    top = name.partition(".")[0]
    is_installed = top in sys.modules or find_spec(top) is not None
    if not is_installed and (spec := PathFinder.find_spec(top, [project, os.path.join(project, "src")])):
        module = sys.modules[top] = module_from_spec(spec)
        if spec.loader is not None:
            spec.loader.exec_module(module)
    return import_module(name)


def _described(error: Exception) -> str:
    """An error, and the innermost line outside dejarun that it came through."""
    from traceback import extract_tb

    lines = [line for line in extract_tb(error.__traceback__) if not line.filename.startswith((PACKAGE, "<"))]
    return f"{type(error).__name__}: {error}" + (f" (at {lines[-1].filename}:{lines[-1].lineno})" if lines else "")
