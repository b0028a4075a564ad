"""The user's own judge of a run: `--check FILE.py:FUNC`."""

import asyncio
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable, Iterator

from dejarun._analysis import Tape
from dejarun._errors import DejarunError

Check = Callable[[Tape, Tape], bool]


def not_failed(recorded: Tape, new: Tape) -> bool:
    return not new.outcome.failed


def load(spec: str) -> Check:
    """Raises `DejarunError` if the check cannot be imported; and so does the check, if it raises or gives no bool."""
    path, _, name = spec.rpartition(":")
    if not path or not name.isidentifier():
        raise DejarunError(f"--check {spec}: write it as FILE.py:FUNCTION.")
    found = importlib.util.spec_from_file_location("dejarun_check", path)
    if found is None or found.loader is None or not os.path.isfile(path):
        raise DejarunError(f"--check {spec}: there is no Python file {path}.")
    module = sys.modules[found.name] = importlib.util.module_from_spec(found)
    sys.path.insert(0, os.path.dirname(os.path.abspath(path)))
    try:
        found.loader.exec_module(module)
    except (Exception, SystemExit) as error:
        raise DejarunError(f"--check {spec}: importing {path} raised {type(error).__name__}: {error}") from error
    if not callable(function := getattr(module, name, None)):
        raise DejarunError(f"--check {spec}: {path} has no function {name}.")

    def check(recorded: Tape, new: Tape) -> bool:
        try:
            verdict = function(recorded, new)
            if inspect.iscoroutine(verdict):
                verdict = asyncio.run(verdict)
        except (Exception, SystemExit) as error:
            raise DejarunError(f"the check {spec} raised {type(error).__name__}: {error}") from error
        # These would be true whatever the run did: `return False, "why"`, or a forgotten `all(...)`.
        if verdict is None or isinstance(verdict, tuple | Iterator) or callable(verdict):
            what = "None" if verdict is None else f"a {type(verdict).__name__}"
            raise DejarunError(f"the check {spec} returned {what}. It must return True for a good run, or else False.")
        return bool(verdict)

    return check
