"""Intercepts the functions that the `boundaries` and `tools` settings name, with no edit to their code."""

import inspect
import os
import sys
import types
from functools import partial
from typing import Any, NamedTuple

from dejarun._boundaries.functions import marked
from dejarun._boundaries.functions.tools import calling, declared
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._patching.import_hook import when_imported
from dejarun._patching.replace_code import redirect


class _Spec(NamedTuple):
    setting: str
    text: str

    @property
    def module(self) -> str:
        return self.text.partition(":")[0]


def _specs(run: Run) -> list[_Spec]:
    """Boundaries first, so that a function that is both is a tool around a boundary."""
    return [_Spec(setting, text) for setting in ("boundaries", "tools") for text in getattr(run.settings, setting)]


_watched: set[_Spec] = set()
_found: dict[_Spec, bool] = {}  # whether each name's module has the function, once that module has run


def watch(run: Run) -> None:
    """Patch each named function now, or as soon as it is defined. Safe to repeat."""
    in_main = []
    for spec in _specs(run):
        if spec in _watched:
            continue
        _watched.add(spec)
        module = spec.module
        if module != "__main__":
            when_imported(module, partial(_patch, spec))
        if is_main(module) and not _patch(spec, sys.modules["__main__"]):
            in_main.append(spec)
    if in_main:
        _trace_main(in_main)
    run.at_finish(lambda: _report_missing(run))


def _report_missing(run: Run) -> None:
    for spec in _specs(run):
        if not run.replaying and not _found.get(spec) and (spec in _found or not _exists(spec.module)):
            missing = "function" if spec in _found else "module"
            what = f"the {'tool' if spec.setting == 'tools' else 'boundary'} {spec.text}: there is no such {missing}"
            run.uncaptured(what, f"correct `{spec.setting}` in [tool.dejarun]")


def _exists(module: str) -> bool:
    """Whether a module could be imported. None of it is run."""
    name, places = "", None
    for part in module.split("."):
        if name and places is None:
            return False
        name = f"{name}.{part}" if name else part
        if name in sys.modules:
            places = getattr(sys.modules[name], "__path__", None)
            continue
        try:
            with context.passthrough():
                found = next(filter(None, (finder.find_spec(name, places) for finder in sys.meta_path)), None)
        except Exception:  # a finder that needs the parent imported
            return True
        if found is None:
            return False
        places = found.submodule_search_locations
    return True


def is_main(module: str) -> bool:
    """Whether this names the module that the process was started to run."""
    if module == "__main__":
        return True
    if (spec := getattr(sys.modules["__main__"], "__spec__", None)) is not None:
        return bool(spec.name == module)
    if sys.argv[0] == "-m":
        started = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return module in (started, f"{started}.__main__")
    return os.path.abspath(sys.argv[0]).endswith(f"{os.sep}{module.replace('.', os.sep)}.py")


def _trace_main(specs: list[_Spec]) -> None:
    """Follow a script's top level line by line, since no import ends between a `def` and its first call."""
    main, previous = sys.modules["__main__"], sys.gettrace()
    has_begun = False  # an `exec` in the script looks just like its top level

    def on_line(frame: types.FrameType, event: str, _: object) -> Any:
        specs[:] = [spec for spec in specs if not _patch(spec, main)]
        if specs and event != "return":
            return on_line
        if sys.gettrace() is on_call:
            sys.settrace(previous)
        frame.f_trace = None
        return None

    def on_call(frame: types.FrameType, event: Any, arg: object) -> Any:
        nonlocal has_begun
        if not has_begun and frame.f_code.co_name == "<module>" and frame.f_globals is main.__dict__:
            has_begun = True
            return on_line
        return previous and previous(frame, event, arg)

    sys.settrace(on_call)


def _patch(spec: _Spec, module: types.ModuleType) -> bool:
    """Intercept a named function. Returns whether it is there."""
    *path, name = spec.text.partition(":")[2].split(".")
    with context.passthrough():
        owner: Any = module
        for part in path:
            owner = getattr(owner, part, None)
        target = inspect.getattr_static(owner, name, None)
        # Decorators such as `staticmethod` and LangChain's `tool` keep the function in an attribute.
        held = [getattr(target, key, None) for key in ("__func__", "fget", "func", "coroutine")]
        plain = [each for each in (target, *held) if isinstance(each, types.FunctionType)]

        def wanted(run: Run) -> bool:
            return spec.text in getattr(run.settings, spec.setting)

        wrap, mark = (declared.wrap, calling.MARK) if spec.setting == "tools" else (marked.wrap, marked.MARK)

        for function in plain:
            if not getattr(function, mark, False):
                redirect(function, partial(wrap, wanted=wanted), mark)
        found = bool(plain)
        if not found and (inspect.isroutine(target) or hasattr(target, "cache_info")):
            found = True
            try:
                setattr(owner, name, wrap(target, wanted))
            except TypeError:  # a method of a native class
                found = False
    _found[spec] = found or _found.get(spec, False)
    return found
