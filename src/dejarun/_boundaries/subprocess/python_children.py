"""Has a child that is a Python program record its model and tool calls, and takes them onto the parent's tape.

The child gets dejarun's hook through its environment, and the hook takes itself out again before the program starts.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from dejarun._boundaries.subprocess.child import Child
from dejarun._engine import context
from dejarun._engine.paths import HOOK, libraries
from dejarun._errors import TapeError
from dejarun._tape.records import SET_UP

VARIABLE = "_DEJARUN_CHILD"
_PYTHON = r"python[\d.]*[dt]?"
_PASS_IT_ON = ("uv", "env", "timeout", "nice", "nohup", "exec")  # they start a command, and show it no variable


def environment_for(child: Child, args: Any, shell: bool, env: Mapping[Any, Any] | None) -> Mapping[Any, Any] | None:
    """On the live side: the environment to give a child in place of `env`. Any fault leaves the child unrecorded."""
    with suppress(OSError, ValueError):
        if child.run.root.n != SET_UP and starts_python(args, shell):
            import tempfile

            folder = tempfile.mkdtemp(prefix="dejarun-child-")
            child.run.at_finish(partial(_collect, child, folder))
            return hooked(env, {"folder": folder, "project": child.run.paths.project, "libraries": libraries()})
    return env


def hooked(env: Mapping[Any, Any] | None, plan: dict[str, Any]) -> dict[str, str]:
    """`env`, or this process's own, with the hook and its plan."""
    given = {os.fsdecode(name): os.fsdecode(value) for name, value in (os.environ if env is None else env).items()}
    path = os.pathsep.join(filter(None, [HOOK, given.get("PYTHONPATH")]))
    changes = {"PYTHONPATH": [path, given.get("PYTHONPATH")]}
    return given | {"PYTHONPATH": path, VARIABLE: json.dumps(plan | {"hook": HOOK, "changes": changes})}


def starts_python(args: Any, shell: bool) -> bool:
    """Whether a command plainly starts a Python that will load the hook. No other program is to see our variables."""
    words = [os.fsdecode(arg) for arg in ([args] if isinstance(args, str | bytes | os.PathLike) else args)]
    words = shlex.split(words[0]) if shell and words else words
    if not words or not {"-I", "-E", "-S"}.isdisjoint(words[1:4]):
        return False
    name = os.path.basename(words[0])
    if name in _PASS_IT_ON:
        return any(re.fullmatch(_PYTHON, os.path.basename(word)) or word.endswith(".py") for word in words[1:])
    return re.fullmatch(_PYTHON, name) is not None or _is_python_script(words[0])


def _is_python_script(program: str) -> bool:
    places = [program] if os.sep in program else [os.path.join(folder, program) for folder in os.get_exec_path()]
    for place in filter(os.path.isfile, places):
        with open(place, "rb") as file:
            first_line = file.readline(256)
        return first_line.startswith(b"#!") and b"python" in first_line and b" -" not in first_line
    return False


def _collect(child: Child, folder: str) -> None:
    """Take in what the child and its own children have written so far, and remove it."""
    with context.passthrough(), suppress(OSError):  # the program has cleared the temporary folder
        for name in sorted(os.listdir(folder)):
            from dejarun._tape.reader import read

            with suppress(TapeError):  # it was killed as it made the file
                child.run.keep_child_steps(child.crossing.id, read(os.path.join(folder, name)))
            os.unlink(os.path.join(folder, name))
        os.rmdir(folder)
