"""Reads command lines: whether one can load the hook, and whether a tape's may be run unasked."""

import os
import re
import shlex
import sys
from collections.abc import Mapping
from functools import partial
from importlib.machinery import PathFinder
from typing import NamedTuple

from dejarun._engine.paths import is_library, is_within
from dejarun._errors import DejarunError
from dejarun._tape.header import Header

_PYTHON = r"python[\d.]*[dt]?"
_SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_LAUNCHERS = ("env", "nice", "nohup", "stdbuf", "time", "timeout", "uv")  # they start their command, and do no more
# Interpreter options that load no code and name no path.
_HARMLESS = r"-[bBOqsuP]|-W(default|error|ignore|always|module|once)(::\w*)?|-X(dev|faulthandler|utf8(=[01])?)"


class Invocation(NamedTuple):
    """What follows `python`. `how` is "script", "-m", "-c", or "-" for standard input."""

    options: list[str]
    how: str
    target: str
    arguments: list[str]


def parse(words: list[str]) -> Invocation:
    options: list[str] = []
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word.startswith("--"):
            options.append(word + (rest.pop(0) if word == "--check-hash-based-pycs" and rest else ""))
            continue
        for at, letter in enumerate(word[1:], 2):
            if letter in "cmWX":
                value = word[at:] or (rest.pop(0) if rest else "")
                if letter in "cm":
                    return Invocation(options, f"-{letter}", value, rest)
                options.append(f"-{letter}{value}")
                break
            options.append(f"-{letter}")
    if not rest or rest[0] == "-":
        return Invocation(options, "-", "", rest[1:])
    return Invocation(options, "script", rest[0], rest[1:])


def _is_python(word: str) -> bool:
    return word == sys.executable or re.fullmatch(_PYTHON, os.path.basename(word)) is not None


def direct(command: list[str]) -> Invocation | None:
    """What follows `python`, if that is the command's first word."""
    return parse(command[1:]) if _is_python(command[0]) else None


def _locate(program: str) -> str | None:
    places = [program] if os.sep in program else [os.path.join(folder, program) for folder in os.get_exec_path()]
    return next((place for place in places if os.path.isfile(place)), None)


def _script_text(path: str | None) -> str:
    try:
        with open(path or "", "rb") as file:
            head = file.read(1 << 16)
    except OSError:
        return ""
    return "" if b"\0" in head else head.decode(errors="replace")


def _python_words(command: list[str], read_shebang: bool = True) -> list[str] | None:
    """The words that Python will get, if the command plainly starts Python and nothing else."""
    if not command:
        return None
    name, rest = os.path.basename(command[0]), command[1:]
    if _is_python(command[0]):
        return rest
    if name == "env":
        while rest and (rest[0] == "-S" or re.match(r"(?!PYTHONPATH=)\w+=", rest[0])):
            rest = rest[1:]
        return _python_words(rest, read_shebang)
    if name == "uv" and "run" in rest:
        for at in range(rest.index("run") + 1, len(rest)):
            if _is_python(rest[at]) and rest[at - 1] not in ("-p", "--python"):
                return rest[at + 1 :]
            if rest[at] in ("-m", "--module"):
                return ["-m", *rest[at + 1 :]]
            if rest[at].endswith(".py") and (rest[at - 1] == "run" or any(w[:1] == "-" for w in rest[at - 2 : at])):
                return rest[at:]
        return None
    text = _script_text(_locate(command[0])) if read_shebang else ""
    if text.startswith("#!"):
        return _python_words([*text[2:].partition("\n")[0].split(), *command], read_shebang=False)
    return None


def _refuse_unhookable(words: list[str]) -> None:
    if found := [option for option in parse(words).options if option in ("-I", "-E", "-S")]:
        raise DejarunError(f"Python started with {found[0]} never loads dejarun's hook. Run it without {found[0]}.")


def check(command: list[str]) -> bool:
    """Refuse a command that is sure not to load the hook. Returns whether it starts Python directly."""
    if _locate(command[0]) is None:
        raise DejarunError(f"cannot start {command[0]}: no such command")
    words = _python_words(command)
    if words is not None:
        _refuse_unhookable(words)
    return words is not None


def check_wrapper(command: list[str]) -> None:
    """Before a replay, refuse a wrapper unless its words, or its script, name a Python that can load the hook."""
    texts = [" ".join(command)]
    if os.path.basename(command[0]) in _SHELLS:
        texts += map(_script_text, command[1:3])
    else:
        texts.append(_script_text(_locate(command[0])))
    lines = [line for text in texts for line in text.splitlines() if not line.lstrip().startswith("#")]
    parts = [re.sub("[\"']", "", part).split() for line in lines for part in re.split(r"[;&|()`]", line)]
    found = False
    for words in parts:
        for at, word in enumerate(words):
            if _is_python(word) or re.fullmatch(r"\$\{?\w*PYTHON.*", word):
                _refuse_unhookable(words[at + 1 :])
                found = True
            found = found or word.endswith(".py") or _python_words(words[at:]) is not None
    if not found:
        raise DejarunError(
            f"{command[0]} does not seem to start Python, so it was not run. "
            "Name the interpreter: dejarun replay TAPE -- python agent.py"
        )


def only_launches(command: list[str]) -> bool:
    """Whether a wrapper has no work of its own, as in `timeout 60 python agent.py`."""
    if os.path.basename(command[0]) not in _LAUNCHERS:
        return False
    for at, word in enumerate(command):
        if os.path.basename(word) in _LAUNCHERS:
            continue
        if _python_words(command[at:]) is not None:
            return True
        if os.access(_locate(word) or "", os.X_OK):
            return False
    return os.path.basename(command[0]) == "uv"  # it starts a command of the project's environment


def require_command(header: Header) -> None:
    """Raise `DejarunError` unless a header describes a whole command."""
    command, argv, folder, then = (header.get(key) for key in ("command", "argv", "cwd", "project"))
    if not (_are_words(command) and (argv is None or _are_words(argv)) and _are_words([folder, then])):
        raise DejarunError("the tape names no command that can be run. Give one: dejarun replay TAPE -- CMD")
    if header.get("block"):
        raise DejarunError("this tape holds one block of a program. Replay it with `with dejarun.replay(path):`")


def refusal(header: Header, why: str) -> DejarunError:
    """The error for a recorded command that is not started unasked."""
    texts = (why, shlex.join(header["command"]))
    why, shown = ("".join(c if c.isprintable() else "?" for c in text) for text in texts)
    return DejarunError(
        f"this tape's command was not run: {why}.\n  It recorded: {shown}\n"
        "  Replay from the folder where it was recorded, or name a command that you trust: dejarun replay TAPE -- CMD\n"
        "  To trust a command for good, list its first words under `commands` in [tool.dejarun]."
    )


def relocated(words: list[str], header: Header, project: str) -> list[str]:
    """Words of a recorded command, with the project's folder as it is now."""
    then = header["project"]
    if len(then) <= 1 or then == project:
        return words
    moved = re.compile(rf"(?<![^=:,\s]){re.escape(then)}(?![^/])")
    return [moved.sub(lambda _: project, word) for word in words]


def folder_of(header: Header, project: str) -> str:
    """The folder of the project in which a tape was recorded. Raises `DejarunError` if it names any other."""
    root = os.path.realpath(project)
    cwd: str = os.path.realpath(os.path.join(root, header["cwd"]))
    if not is_within(cwd, root) or not os.path.isdir(cwd):
        raise refusal(header, f"it ran in {header['cwd']}, which is no folder of the project {project}")
    return cwd


def own_code(header: Header, project: str, packages: Mapping[str, str] | None = None) -> tuple[list[str], str]:
    """The words to give Python, and the folder, for a tape that ran this project's own code.

    Args:
        packages: The folder that holds each of the project's packages, where that is not as they are installed.

    Raises:
        DejarunError: The tape asks for anything else.
    """
    command, argv, refuse = header["command"], header.get("argv"), partial(refusal, header)
    root, cwd = os.path.realpath(project), folder_of(header, project)
    words = _python_words(command, read_shebang=False)
    if argv and (words is not None or command == argv[-len(command) :]):  # the second is a script with a shebang
        words = argv[1:]
    if words is None:
        raise refuse("it does not start Python directly, and was not recorded here")
    words = relocated(words, header, project)
    options, how, target, arguments = parse(words)
    if odd := [option for option in options if not re.fullmatch(_HARMLESS, option)]:
        raise refuse(f"it gives Python the option {odd[0]}")
    if how not in ("script", "-m"):
        raise refuse("its code is not in a file")
    first = [cwd] * ("-P" not in options) + [*filter(None, [(packages or {}).get(target.partition(".")[0])])]
    places = [os.path.join(cwd, target)] if how == "script" else _find_module(target, cwd, first)
    places = [os.path.realpath(place) for place in places]
    if not places or not all(is_within(place, root) and not is_library(place) and _is_code(place) for place in places):
        raise refuse(f"{target} is not Python code of the project {project}")
    lead = ["-m"] if how == "-m" else ["--"] if target.startswith("-") else []
    return [*options, *lead, target, *arguments], cwd


def _are_words(words: object) -> bool:
    return isinstance(words, list) and bool(words) and all(isinstance(w, str) and "\0" not in w for w in words)


def _is_code(path: str) -> bool:
    """Whether a file is meant as a program. Python would run anything, the tape included."""
    if os.path.isdir(path):
        return os.path.isfile(os.path.join(path, "__main__.py"))
    text = _script_text(path)
    return os.path.isfile(path) and (path.endswith(".py") or (text[:2] == "#!" and "python" in text.partition("\n")[0]))


def _find_module(name: str, cwd: str, first: list[str]) -> list[str]:
    """The files that `python -m name` may run, found without importing anything."""
    top, *inner = name.split(".")
    if not all(part.replace("-", "_").isidentifier() for part in (top, *inner)):
        return []
    extra = [os.path.join(cwd, entry) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep) if entry]
    path = first + extra + sys.path[0 if sys.flags.safe_path else 1 :]
    specs = (finder.find_spec(top, path if finder is PathFinder else None) for finder in sys.meta_path)
    spec = next(filter(None, specs), None)
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [spec.origin] if spec.has_location and spec.origin and not inner else []
    stems = [os.path.join(folder, *inner) for folder in spec.submodule_search_locations]
    files = [file for stem in stems for file in (f"{stem}.py", os.path.join(stem, "__main__.py"))]
    return [file for file in files if os.path.isfile(file)]
