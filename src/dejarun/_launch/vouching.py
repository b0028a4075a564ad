"""Decides whether a tape's own command may be started, and with which interpreter.

A tape is only data, so something else has to vouch for its command: the project's store, which keeps a *memo* of each
command that was recorded here; the project itself, if the command is its own Python code; or the `commands` setting.
"""

from __future__ import annotations

import json
import os
import shlex
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from dejarun._engine.paths import is_within
from dejarun._errors import DejarunError
from dejarun._launch import commands
from dejarun._settings import Settings
from dejarun._tape import store
from dejarun._tape.header import Header

if TYPE_CHECKING:
    from dejarun._launch.protocol import RecordedCode

_MEMOS = "commands"  # a folder of the store
_IDENTITY = ("command", "argv", "executable", "cwd", "project", "apart")  # the header's fields that a memo vouches for


class Start(NamedTuple):
    """How to start a tape's program.

    Attributes:
        python_path: Folders for `PYTHONPATH`. They come from a memo, never from the tape.
        may_be_a_wrapper: The command is run as it was typed, and may do other things before it starts Python.
    """

    command: list[str]
    cwd: str
    python_path: tuple[str, ...] = ()
    may_be_a_wrapper: bool = False


class Interpreter(NamedTuple):
    """The Python that ran a recording, as it describes itself. A memo holds this.

    Attributes:
        base: The Python that its virtual environment was made from.
        packages: Its folders of installed packages.
        python_path: What a wrapper added to `PYTHONPATH`.
    """

    executable: str
    base: str
    packages: list[str]
    python_path: list[str]


def remember(header: Header, project: str, interpreter: Interpreter) -> None:
    """Leave a memo in the store for a command that was just recorded, unless it replays without one."""
    if not header.get("apart") and not interpreter.python_path:
        with suppress(DejarunError):
            commands.own_code(header, project)
            return
    with suppress(OSError, DejarunError):  # a replay then says how to name the command
        os.makedirs(os.path.join(store.store_folder(project), _MEMOS), mode=0o700, exist_ok=True)
        with open(_memo_path(header, project), "w", encoding="ascii") as file:
            json.dump(interpreter._asdict(), file)


def start_of(header: Header, project: str, settings: Settings, code: RecordedCode | None = None) -> Start:
    """How to replay a tape when no command is given. `code` is to be run in place of the project's.

    Raises:
        DejarunError: Nothing vouches for the tape's command.
    """
    commands.require_command(header)
    source, packages = (project, None) if code is None else (code["project"], code["packages"])
    if (interpreter := _memo(header, project)) is not None:
        return _as_remembered(header, project, interpreter, source)
    try:
        words, cwd = commands.own_code(header, source, packages)
    except DejarunError:
        typed = commands.relocated(header["command"], header, project)
        if any(typed[: len(allowed)] == allowed for allowed in map(shlex.split, settings.commands)):
            return Start(typed, commands.folder_of(header, source), may_be_a_wrapper=True)
        raise
    return Start([_projects_python(header, project) or sys.executable, *words], cwd)


def _memo_path(header: Header, project: str) -> str:
    from hashlib import sha256

    folder = store.location(project)
    # The project's own store moves with it. One that several projects share vouches for each apart.
    identity = [*map(header.get, _IDENTITY), None if is_within(folder, project) else project]
    return os.path.join(folder, _MEMOS, sha256(ascii(identity).encode()).hexdigest()[:32] + ".json")


def _memo(header: Header, project: str) -> Interpreter | None:
    with suppress(OSError, ValueError, TypeError), open(_memo_path(header, project), encoding="ascii") as file:
        return Interpreter(**json.load(file))
    return None


def _as_remembered(header: Header, project: str, interpreter: Interpreter, source: str) -> Start:
    """Start the recorded Python itself. A wrapper is left out, since it would do its own work again."""
    words = commands.relocated(header["argv"][1:], header, project)
    python, *python_path = commands.relocated([interpreter.executable, *interpreter.python_path], header, project)
    cwd = os.path.normpath(os.path.join(source, header["cwd"]))
    if not os.path.isdir(cwd):
        raise commands.refusal(header, f"it ran in {cwd}, which is gone")
    if commands.parse(words).how == "-":
        raise commands.refusal(header, "its code came on standard input")
    if not header.get("apart"):  # it was installed beside dejarun, so it is the one beside this dejarun
        then, now = os.path.dirname(python), os.path.dirname(sys.executable)
        python, words = sys.executable, [now + w[len(then) :] if os.path.dirname(w) == then else w for w in words]
    elif not os.path.isfile(python):  # a passing environment, as `uv run --with` makes, over folders that last
        packages = list(filter(os.path.isdir, interpreter.packages))
        if not packages or not os.path.isfile(interpreter.base):
            raise commands.refusal(header, f"its interpreter, {python}, is gone")
        python, python_path = interpreter.base, python_path + packages
    return Start([python, *words], cwd, tuple(python_path))


def _projects_python(header: Header, project: str) -> str | None:
    """The interpreter of a virtual environment in the project, if the recording used it and dejarun lived apart."""
    if not header.get("apart") or not isinstance(header.get("executable"), str):
        return None
    python = os.path.normpath(commands.relocated([header["executable"]], header, project)[0])
    marker = os.path.join(os.path.dirname(os.path.dirname(python)), "pyvenv.cfg")
    is_one = is_within(python, project) and commands.direct([python]) is not None and os.path.isfile(marker)
    return python if is_one and os.path.isfile(python) else None
