"""Changes to paths: removing, renaming, linking and the like. A replay answers them, and makes none."""

import os
from typing import Any, NamedTuple

from dejarun._boundaries.files import answers, shapes
from dejarun._boundaries.files.on_behalf import Caller, is_program, was_given
from dejarun._boundaries.files.place import Place
from dejarun._boundaries.files.state import Files
from dejarun._engine import callers
from dejarun._kinds.kind import MEANT
from dejarun.ext import Call, Data, Lane


class Change(NamedTuple):
    """One function of `os`.

    Attributes:
        parameters: The names of those that may be given by position.
        paths: The parameters that name a path, each with the one that holds its folder's descriptor.
        replaces: Whether the paths have other content afterwards, and not only other attributes.
    """

    op: str
    parameters: tuple[str, ...]
    paths: dict[str, str] = {"path": "dir_fd"}  # noqa: RUF012
    replaces: bool = True
    numbered: bool = True

    def __call__(self, lane: Lane, files: Files, real: Any, /, *args: Any, **options: Any) -> Any:
        given = dict(zip(self.parameters, args, strict=False)) | options
        found = [files.locate(given.get(name), given.get(fd), writing=True) for name, fd in self.paths.items()]
        places = [place for place in found if place is not None]
        if len(places) < len(found):
            return real(*args, **options)
        program = is_program(places[-1].caller)
        if self.numbered and places[-1].caller is Caller.HOUSEKEEPING and not files.run.imported:
            places[-1] = places[-1]._replace(given=was_given(places[-1].absolute))
        if self.op == "rename" and places[0].caller is Caller.HOUSEKEEPING and (program or places[1].given):
            _compare_draft(files, *places)
        title = f"{self.op} {' to '.join(place.portable for place in places)}"
        request = self._request(files, given, places)
        # On macOS each copy ends by setting no flags, which a tape from Linux lacks.
        is_optional = not program or (self.op == "chflags" and not given.get("flags"))
        call = Call("file", title, request, program and self.numbered, is_optional, files.is_real)
        with answers.naming_paths(*(given.get(name) for name in self.parameters[:2] if name in _PATHS)):
            return files.change(lane, places, call, self.replaces, lambda: real(*args, **options))

    def _request(self, files: Files, given: dict[str, Any], places: list[Place]) -> dict[str, Data]:
        request: dict[str, Data] = {"op": self.op, "path": places[0].portable}
        if len(places) > 1:
            request["to"] = places[1].portable
        for name, value in given.items():
            if name in self.paths or name.endswith("dir_fd") or name == "follow_symlinks":
                continue
            if name in ("times", "ns"):  # copied from a project file, they change with each checkout
                request["extra"] = {name: repr(value)}
                if places[0].caller is Caller.USER and callers.caller().key.startswith("- "):  # and not by `shutil`
                    _compare(files, f"{places[0].portable} is given other times", repr(value))
            elif isinstance(value, int):
                request[name] = int(value)
            elif isinstance(value, str | os.PathLike):
                request[name] = os.fsdecode(value)
            else:
                request[name] = value if isinstance(value, bytes) else repr(value)
        if places[-1].given or (not self.numbered and places[-1].caller is Caller.USER):
            request["extra"] = request.get("extra", {}) | {MEANT: True}
        return request


def _compare_draft(files: Files, draft: Place, target: Place) -> None:
    """Compare what a library wrote under a name of its own, now that it becomes a file of the program's."""
    if files.is_written(draft.portable) and (now := shapes.total(files.run, files.on_disk(draft) or "")) is not None:
        _compare(files, f"a library writes other content to {target.portable}", now)


def _umask(lane: Lane, files: Files, real: Any, mask: int) -> Any:
    if callers.caller().file is not None:
        _compare(files, "the program sets another umask", mask, must_be_known=True)
    return real(mask)


def _compare(files: Files, difference: str, now: Data, must_be_known: bool = False) -> None:
    """Keep a value that no step holds. In edited code, another at the same turn is drift."""
    run, key = files.run, f"{difference} {next(files.turns[difference])}"
    run.declare(_UNSTEPPED, key, now)
    if run.is_edited() and run.facts(_UNSTEPPED).get(key, None if must_be_known and run.rules >= 2 else now) != now:
        run.drift("miss", difference, difference)


_UNSTEPPED = "file.unstepped"
_PATHS = ("path", "fd", "src", "dst")
_BOTH = {"src": "src_dir_fd", "dst": "dst_dir_fd"}
_FD = {"fd": "dir_fd"}

HANDLERS: dict[str, Any] = {
    "remove": Change("remove", ("path",)),
    "unlink": Change("remove", ("path",)),
    "rmdir": Change("rmdir", ("path",)),
    "rename": Change("rename", ("src", "dst"), _BOTH),
    "replace": Change("rename", ("src", "dst"), _BOTH),
    "link": Change("link", ("src", "dst"), _BOTH),
    "symlink": Change("symlink", ("src", "dst", "target_is_directory"), {"dst": "dir_fd"}),
    "umask": _umask,
    "truncate": Change("truncate", ("path", "length")),
    # Most calls of mkdir only make sure of a folder.
    "mkdir": Change("mkdir", ("path", "mode"), numbered=False),
    "mkfifo": Change("mkfifo", ("path", "mode")),
    "mknod": Change("mknod", ("path", "mode", "device")),
    "chmod": Change("chmod", ("path", "mode"), replaces=False),
    "lchmod": Change("chmod", ("path", "mode"), replaces=False),
    "fchmod": Change("chmod", ("fd", "mode"), _FD, replaces=False),
    "chown": Change("chown", ("path", "uid", "gid"), replaces=False),
    "lchown": Change("chown", ("path", "uid", "gid"), replaces=False),
    "fchown": Change("chown", ("fd", "uid", "gid"), _FD, replaces=False),
    **dict.fromkeys(("chflags", "lchflags"), Change("chflags", ("path", "flags"), replaces=False, numbered=False)),
    "utime": Change("utime", ("path", "times"), replaces=False, numbered=False),
    "setxattr": Change("setxattr", ("path", "attribute", "value", "flags"), replaces=False, numbered=False),
    "removexattr": Change("removexattr", ("path", "attribute"), replaces=False, numbered=False),
}
