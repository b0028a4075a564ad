"""The program's code: which source files it ran, and the order of their set literals.

A hash seed does not pin a constant set. When compiled afresh, its order also depends on which of its strings happened
to be interned already, and that differs between a recording and a replay.
"""

import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType, ModuleType
from typing import Any

from dejarun import _system
from dejarun._boundaries.files.imports import is_generated
from dejarun._engine import callers, context, source_digests
from dejarun._seal import audit

# Builds whose tuples end in an array of plain pointers. A free-threaded one shares constants between code objects.
_HAS_KNOWN_TUPLES = sys.implementation.name == "cpython" and _system.is_python_known() and "t" not in sys.abiflags


def install(module: ModuleType) -> None:
    compile_source = SourceFileLoader.source_to_code

    def source_to_code(*args: Any, **kwargs: Any) -> Any:
        return marshal.loads(marshal.dumps(compile_source(*args, **kwargs)))  # just as if read from a .pyc

    SourceFileLoader.source_to_code = source_to_code  # type: ignore[method-assign]
    audit.watch("exec", _on_exec)


def _on_exec(code: object) -> None:
    if type(code) is CodeType and (lane := context.here()) is not None:
        file = code.co_filename
        if not file.startswith("<") and callers.owner_of(file) == callers.USER:
            if _HAS_KNOWN_TUPLES:
                _sort_constant_sets(code)
            file = os.path.abspath(file)
            if not is_generated(file) and (content := source_digests.read(file)) is not None:
                source_digests.executed.add(file)
                lane.run.source(lane.run.paths.portable(file), content)


def _sort_constant_sets(code: CodeType) -> None:
    """Rebuild each constant set of texts in sorted order, by writing to the memory of the tuple that holds it.

    The interpreter compiles the main script itself, and offers no way to give it other code. The layout was checked
    against CPython 3.11 to 3.14.
    """
    constants = code.co_consts
    for index, constant in enumerate(constants):
        if type(constant) is CodeType:
            _sort_constant_sets(constant)
        elif type(constant) is frozenset and any(type(member) is str for member in constant):
            with context.passthrough():
                import ctypes

            slot = ctypes.c_void_p.from_address(id(constants) + tuple.__basicsize__ + index * tuple.__itemsize__)
            if slot.value == id(constant):  # else this build lays a tuple out in another way
                rebuilt = frozenset(sorted(constant, key=repr))
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(rebuilt))  # for the tuple; the old set is never freed
                slot.value = id(rebuilt)
