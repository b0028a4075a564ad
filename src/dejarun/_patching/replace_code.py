"""Intercepts a function that the program already holds, in tables, closures and `from` imports.

The function object stays, and its code is replaced by code that calls a wrapper. The new code has the same parameters,
name and place, since programs build their tools' schemas from those.
"""

import ast
import inspect
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

_RELAY = """\
        _dejarun_inner = {call}
        try:
            async for _dejarun_item in _dejarun_inner:
                yield _dejarun_item
        finally:
            await _dejarun_inner.aclose()"""


def _parameters(code: CodeType) -> tuple[str, str]:
    """As they are declared, and as they are passed on."""
    names = iter(code.co_varnames)
    positional = [next(names) for _ in range(code.co_argcount)]
    keywords = [next(names) for _ in range(code.co_kwonlyargcount)]
    rest = [f"*{next(names)}"] if code.co_flags & inspect.CO_VARARGS else []
    options = [f"**{next(names)}"] if code.co_flags & inspect.CO_VARKEYWORDS else []
    declared = [*positional, *(rest or ["*"] * bool(keywords)), *keywords, *options]
    if code.co_posonlyargcount:
        declared.insert(code.co_posonlyargcount, "/")
    return ", ".join(declared), ", ".join([*positional, *rest, *(f"{name}={name}" for name in keywords), *options])


def redirect(function: FunctionType, wrap: Callable[[Any], Any], mark: str) -> None:
    """From now on `function` calls `wrap(original)`, and has the attribute `mark`."""
    code = function.__code__
    original = FunctionType(code, function.__globals__, None, function.__defaults__, function.__closure__)
    annotations = "__annotate__" if getattr(function, "__annotate__", None) else "__annotations__"  # left unevaluated
    for name in ("__name__", "__qualname__", "__module__", "__doc__", "__kwdefaults__", annotations):
        setattr(original, name, getattr(function, name))
    original.__dict__.update(function.__dict__)
    wrapper = wrap(original)
    original.__dict__[mark] = True

    declared, passed = _parameters(code)
    call = f"'wrapper'.__call__({passed})"  # the constant is swapped for the wrapper itself
    if code.co_flags & inspect.CO_ASYNC_GENERATOR:
        keyword, body = "async def", _RELAY.format(call=call)
    elif code.co_flags & inspect.CO_COROUTINE:
        keyword, body = "async def", f"        return await {call}"
    elif code.co_flags & inspect.CO_GENERATOR:
        keyword, body = "def", f"        return (yield from {call})"
    else:
        keyword, body = "def", f"        return {call}"
    # A function's new code must have as many free variables as its old.
    cells = "".join(f"_dejarun_cell{n}, " for n in range(len(code.co_freevars)))
    source = (
        f"def outer({cells}):\n    {keyword} relay({declared}):\n        if False: ({cells})\n{body}\n    return relay"
    )
    namespace: dict[str, Any] = {}
    exec(compile(_on_one_line(source), __file__, "exec", dont_inherit=True), namespace)
    relay = namespace["outer"](*code.co_freevars).__code__
    function.__code__ = relay.replace(
        co_consts=tuple(wrapper if constant == "wrapper" else constant for constant in relay.co_consts),
        co_freevars=code.co_freevars,
        **{name: getattr(code, name) for name in ("co_name", "co_qualname", "co_filename", "co_firstlineno")},
    )
    function.__dict__.update({"__wrapped__": original, mark: True})


def _on_one_line(source: str) -> Any:
    """So that a traceback points at the line where the real function starts."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if hasattr(node, "lineno"):
            vars(node).update(lineno=1, end_lineno=1, col_offset=0, end_col_offset=0)
    return tree
