"""Makes boundaries of the functions that the `boundaries` setting names, with no edit to their code.

By the time that a function can be found, tool tables and `from` imports may already hold it. So the function
object stays, and its code is replaced by code that calls the boundary.
"""

from __future__ import annotations

import inspect
import os
import sys
import types
from functools import partial
from typing import TYPE_CHECKING, Any

from dejarun._boundaries import functions
from dejarun._boundaries._importing import when_imported
from dejarun._engine import context

if TYPE_CHECKING:
    from dejarun._engine.run import Run

_CALL = "'boundary'.__call__(*_args, **_kwargs)"  # the constant is swapped for the boundary itself
_RELAY = f"""\
        _inner = {_CALL}
        try:
            async for _item in _inner:
                yield _item
        finally:
            await _inner.aclose()"""

_watched: set[str] = set()
_found: dict[str, bool] = {}  # whether each name's module has the function, once that module has run


def watch(run: Run) -> None:
    """Patch each named function now, or as soon as it is defined. Safe to repeat."""
    in_main = []
    for spec in run.settings.boundaries:
        if spec in _watched:
            continue
        _watched.add(spec)
        module = spec.partition(":")[0]
        if module != "__main__":
            when_imported(module, partial(_patch_imported, spec))
        if _is_main(module) and not _patch(spec, sys.modules["__main__"]):
            in_main.append(spec)
    if in_main:
        _trace_main(in_main)
    run.at_finish(lambda: _report_missing(run))


def _report_missing(run: Run) -> None:
    for spec in run.settings.boundaries:
        if run.shadow is None and not _found.get(spec) and (spec in _found or not _exists(spec.partition(":")[0])):
            missing = "function" if spec in _found else "module"
            run.uncaptured(f"the boundary {spec}: there is no such {missing}", "correct `boundaries` in [tool.dejarun]")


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
            with context.live():
                found = next(filter(None, (finder.find_spec(name, places) for finder in sys.meta_path)), None)
        except Exception:  # a finder that needs the parent imported
            return True
        if found is None:
            return False
        places = found.submodule_search_locations
    return True


def _is_main(module: str) -> bool:
    """Whether this names the module that the process was started to run."""
    if module == "__main__":
        return True
    if (spec := getattr(sys.modules["__main__"], "__spec__", None)) is not None:
        return bool(spec.name == module)
    if sys.argv[0] == "-m":
        started = sys.orig_argv[-len(sys.argv)].removeprefix("-m")
        return module in (started, f"{started}.__main__")
    return os.path.abspath(sys.argv[0]).endswith(f"{os.sep}{module.replace('.', os.sep)}.py")


def _trace_main(specs: list[str]) -> None:
    """No import ends between a script's `def` and its first call, so follow its top level line by line."""
    main, previous = sys.modules["__main__"], sys.gettrace()

    def on_line(frame: types.FrameType, event: str, _: object) -> Any:
        specs[:] = [spec for spec in specs if not _patch(spec, main)]
        if specs and event != "return":
            return on_line
        if sys.gettrace() is on_call:
            sys.settrace(previous)
        frame.f_trace = None
        return None

    def on_call(frame: types.FrameType, event: Any, arg: object) -> Any:
        if frame.f_code.co_name == "<module>" and frame.f_globals is main.__dict__:
            return on_line
        return previous and previous(frame, event, arg)

    sys.settrace(on_call)


def _patch_imported(spec: str, module: types.ModuleType) -> None:
    _patch(spec, module)


def _patch(spec: str, module: types.ModuleType) -> bool:
    """Returns whether the function is there."""
    *path, name = spec.partition(":")[2].split(".")
    with context.live():
        owner: Any = module
        for part in path:
            owner = getattr(owner, part, None)
        target = inspect.getattr_static(owner, name, None)
        # Decorators such as `staticmethod` and LangChain's `tool` keep the function in an attribute.
        held = [getattr(target, key, None) for key in ("__func__", "fget", "func", "coroutine")]
        plain = [each for each in (target, *held) if isinstance(each, types.FunctionType)]

        def wanted(run: Run) -> bool:
            return spec in run.settings.boundaries

        for function in plain:
            if not getattr(function, functions.MARK, False):
                _redirect(function, wanted)
        found = bool(plain)
        if not found and (inspect.isroutine(target) or hasattr(target, "cache_info")):
            found = True
            try:
                setattr(owner, name, functions.wrap(target, wanted))
            except TypeError:  # a method of a native class
                found = False
    _found[spec] = found or _found.get(spec, False)
    return found


def _redirect(function: types.FunctionType, wanted: Any) -> None:
    code = function.__code__
    original = types.FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", "__annotations__"):
        setattr(original, name, getattr(function, name))
    original.__dict__.update(function.__dict__)
    boundary = functions.wrap(original, wanted)

    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        keyword, body = "async def", _RELAY
    elif code.co_flags & inspect.CO_COROUTINE:
        keyword, body = "async def", f"        return await {_CALL}"
    elif code.co_flags & inspect.CO_GENERATOR:
        keyword, body = "def", f"        return (yield from {_CALL})"
    else:
        keyword, body = "def", f"        return {_CALL}"
    # A function's new code must have as many free variables as its old.
    cells = "".join(f"cell{n}, " for n in range(len(code.co_freevars)))
    head = f"def outer({cells}):\n    {keyword} relay(*_args, **_kwargs):\n        if False: ({cells})"
    source = f"{head}\n{body}\n    return relay"
    namespace: dict[str, Any] = {}
    exec(compile(source, __file__, "exec", dont_inherit=True), namespace)
    relay = namespace["outer"](*code.co_freevars).__code__
    constants = tuple(boundary if constant == "boundary" else constant for constant in relay.co_consts)
    function.__code__ = relay.replace(co_consts=constants, co_name=code.co_name, co_qualname=code.co_qualname)
    function.__dict__.update({"__wrapped__": original, functions.MARK: True})
