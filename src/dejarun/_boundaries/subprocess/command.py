"""A command as a step: what identifies it, and whose it is."""

import os
import re
import sys
import zlib
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import FrameType
from typing import Any

from dejarun._boundaries.ambient import environment
from dejarun._boundaries.files.patching import files_of
from dejarun._boundaries.subprocess.child import Child, Children, number_of, pipe_at
from dejarun._engine import callers, context, source_digests
from dejarun._kinds.kind import SETTING
from dejarun.ext import Call, Data, Lane, NotOnTape

_ASK_ABOUT_THE_SYSTEM = ("platform", "uuid", "ctypes.util", "distro", "distro.distro", "_osx_support")
_HOUSEKEEPING = "process.housekeeping"
_LONGEST_NAME = 80
_STREAMS = ("stdin", "stdout", "stderr")
_SPECIAL: dict[int | None, str] = {-1: "a pipe", -2: "stdout", -3: os.devnull}  # the constants of `subprocess`


def begin(lane: Lane, args: Any, shell: bool, options: Mapping[str, Any], streams: Sequence[Any]) -> Child:
    """Begin the step of a child that is about to start. `options` are named as those of `subprocess.Popen` are.

    Raises:
        FileNotFoundError: It is a library's housekeeping, and the tape does not hold it.
    """
    executable, cwd, env = map(options.get, ("executable", "cwd", "env"))
    argv = [os.fsdecode(arg) for arg in ([args] if isinstance(args, str | bytes | os.PathLike) else args)]
    request: dict[str, Data] = {"argv": argv, "shell": bool(shell)}
    if executable is not None:
        request["executable"] = os.fsdecode(executable)
    name = " ".join(argv if shell else [*map(os.path.basename, argv[:1]), *argv[1:]])
    # Shortened after redaction, which would not know half of a secret.
    with context.passthrough():
        name = " ".join(lane.run.redactor.data(name).split())
    name = name if len(name) <= _LONGEST_NAME else f"{name[:_LONGEST_NAME]}..."
    if _is_housekeeping():
        return _begin_housekeeping(lane, Call("process", name, request, numbered=False))
    folder = _folder(cwd)
    request["cwd"] = lane.run.paths.portable(folder)
    request["env"] = _own_variables(lane, env) if env else {}
    _use_recorded_numbers(lane, request, options.get("pass_fds") or ())
    request["extra"] = {SETTING: _setting(lane, options, streams)}
    child = Child(lane, Call("process", name, request))
    with context.passthrough():
        from dejarun._boundaries.subprocess import own_code  # it imports `ast`
    own_code.check_command(lane.run, ["sh", "-c", *argv[:1]] if shell else argv, folder)
    return child


def _use_recorded_numbers(lane: Lane, request: dict[str, Data], passed: Iterable[int]) -> None:
    """Name passed descriptors as the recording did, where a replay found their numbers taken."""
    pairs = lane.run.state(Children).pairs
    then = {str(fd): str(pairs[fd].recorded[pairs[fd].ends.index(fd)]) for fd in passed if fd in pairs}
    if any(now != number for now, number in then.items()):
        rename = partial(re.sub, r"(?:^|(?<=/fd/)|(?<=[=:&]))\d+(?![\w.])", lambda found: then.get(found[0], found[0]))
        request["argv"] = [rename(word) for word in request["argv"]]
        request["env"] = {name: rename(value) for name, value in request["env"].items()}


def _folder(cwd: Any) -> str:
    try:
        return os.path.abspath(os.fsdecode(cwd or "."))
    except OSError:  # the working directory has been removed
        return os.fsdecode(cwd or ".")


def _is_housekeeping() -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and callers.owner(frame) != callers.USER:
        if frame.f_globals.get("__name__") in _ASK_ABOUT_THE_SYSTEM:
            return True
        frame = frame.f_back
    return callers.importing()


def _begin_housekeeping(lane: Lane, call: Call) -> Child:
    # The engine repeats an answer for threads that race to fill a cache, but only to a call that is not optional.
    key = f"{zlib.crc32(ascii(call.request).encode()):x}"
    lane.run.declare(_HOUSEKEEPING, key, True)
    try:
        return Child(lane, call._replace(optional=key not in lane.run.facts(_HOUSEKEEPING)))
    except NotOnTape:
        raise FileNotFoundError(2, os.strerror(2), call.request["argv"][0]) from None


def _own_variables(lane: Lane, env: Mapping[Any, Any]) -> dict[str, Data]:
    """The entries that the child does not simply inherit. Only their counterparts in `os.environ` are taped."""
    if env is os.environ:
        return {}
    with context.passthrough():
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in env.items()}
        real = dict(os.environ)
    taped = lane.run.facts("env")
    # A short list may hold a constant that only happens to be this machine's value too.
    is_hand_made = not lane.run.replaying and 2 * len(given.keys() & real.keys()) < len(real)
    own: dict[str, Data] = {}
    for name, value in sorted(given.items()):
        if environment.is_unknown(lane.run, name) and not lane.run.is_edited():
            continue  # the recording's child inherited it
        if environment.is_inherited(lane.run, name, value):
            continue
        if (is_hand_made or name in taped or value != real.get(name)) and value != os.environ.get(name):
            own[name] = value
            with context.passthrough():
                lane.run.redactor.learn(name, value)
    return own


def _setting(lane: Lane, options: Mapping[str, Any], streams: Sequence[Any]) -> dict[str, Data]:
    """What else the child is given. A variable goes by a short checksum: its value may be a secret with no name."""
    given = {name: options.get(name) for name in ("user", "group", "extra_groups", "umask")}
    setting: dict[str, Data] = {name: str(value) for name, value in given.items() if value not in (None, -1)}
    setting |= {name: _stream(lane, file) for name, file in zip(_STREAMS, streams, strict=False) if file is not None}
    env, names = options.get("env"), sorted(environment.chosen(lane.run))
    with context.passthrough():
        if env is not None and "PATH" not in map(os.fsdecode, env):
            setting["the environment"] = "its own"
        for name in names:
            if (value := (os.environ if env is None else env).get(name)) is not None:
                setting[f"${name}"] = source_digests.checksum(lane.run, os.fsencode(value)) & 0xFFFF
    return setting


def _stream(lane: Lane, file: Any) -> str:
    if handle := files_of(lane.run).handle(fd := number_of(file)):
        return handle.place.portable
    if pipe := pipe_at(fd):
        return f"the {pipe.name} of process {pipe.child.pid}"
    return _SPECIAL.get(fd, "a descriptor")
