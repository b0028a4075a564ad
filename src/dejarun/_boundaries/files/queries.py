"""Questions about paths: `stat`, listings, links and the working folder. None is a numbered step."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from types import GenericAlias
from typing import Any

from dejarun._boundaries.files import answers
from dejarun._boundaries.files.on_behalf import Caller
from dejarun._boundaries.files.patching import underlying
from dejarun._boundaries.files.place import Place
from dejarun._boundaries.files.rules import is_left_by_runs
from dejarun._boundaries.files.state import LEFT, Files
from dejarun.ext import PLAIN, Data, Lane, NotOnTape


def _merge_stat(recorded: Data, now: Data) -> Data:
    """Keep the recorded status if kind and size agree: a fresh checkout has other times, owners and inodes."""
    (then_mode, *_, then_size), (mode, *_, size) = recorded[0][:7], now[0][:7]
    same = stat.S_IFMT(mode) == stat.S_IFMT(then_mode) and (stat.S_ISDIR(mode) or size == then_size)
    return recorded if same else now


def _stat_path(
    lane: Lane, files: Files, real: Any, path: Any, *, dir_fd: int | None = None, follow_symlinks: bool = True
) -> Any:
    if isinstance(path, int):
        return _stat_fd(lane, files, real, path)
    place = files.locate(path, dir_fd)
    if place is None:
        return real(path, dir_fd=dir_fd, follow_symlinks=follow_symlinks)

    def ask(other: Any) -> Data:
        found = real(other or path, dir_fd=None if other else dir_fd, follow_symlinks=follow_symlinks)
        return answers.dump_stat(found)

    op = "stat" if follow_symlinks else "lstat"
    with answers.naming_paths(path):
        return answers.load_stat(files.query(lane, place, op, ask, _merge_stat))


def _lstat(lane: Lane, files: Files, real: Any, path: Any, *, dir_fd: int | None = None) -> Any:
    return _stat_path(lane, files, underlying["os.stat"], os.fspath(path), dir_fd=dir_fd, follow_symlinks=False)


def _stat_fd(lane: Lane, files: Files, real: Any, fd: int) -> Any:
    handle = files.handle(fd)
    if handle is None:
        return real(fd)
    place = handle.place
    try:
        recorded = lane.cross(files.call("fstat", place), lambda: answers.dump_stat(real(fd)), PLAIN)
    except NotOnTape:
        return real(fd)
    if not files.is_real and files.reads_from_disk(place):
        recorded = _merge_stat(recorded, answers.dump_stat(real(fd)))
    return answers.load_stat(recorded)


def _simple(op: str) -> Callable[..., Any]:
    """Make the handler for a function of a path whose result is `Data` already."""

    def handler(lane: Lane, files: Files, real: Any, path: Any = ".", *args: Any, **options: Any) -> Any:
        place = files.locate(path, options.get("dir_fd"))
        if place is None:
            return real(path, *args, **options)

        def ask(other: Any) -> Data:
            if other is None:
                return real(path, *args, **options)
            return real(other, *args, **{name: value for name, value in options.items() if name != "dir_fd"})

        details = [*args, *(value for name, value in options.items() if name != "dir_fd")]
        try:
            with answers.naming_paths(path):
                result = files.query(lane, place, " ".join([op, *map(str, details)]), ask, lambda _, now: now)
        except FileNotFoundError:
            if op != "access":
                raise
            return False
        return _spelled_like(path, result) if op == "readlink" else result

    return handler


def _spelled_like(path: Any, name: str | bytes) -> Any:
    return os.fsencode(name) if not isinstance(path, int) and isinstance(os.fspath(path), bytes) else os.fsdecode(name)


def _kind(entry: os.DirEntry[Any]) -> str:
    """`d` for a folder and `f` for a regular file, after `l` if by way of a link."""
    link = "l" if entry.is_symlink() else ""
    with suppress(OSError):
        return link + ("d" if entry.is_dir() else "f" if entry.is_file() else "")
    return link


def _list(lane: Lane, files: Files, place: Place, path: Any) -> list[Data]:
    """`[name, kind, inode]` for each entry."""

    def ask(other: Any) -> Data:
        with underlying["os.scandir"](other or path) as entries:
            return [[os.fsdecode(entry.name), _kind(entry), entry.inode()] for entry in entries]

    def child(name: str) -> Place:
        portable = name if place.portable == "." else f"{place.portable}/{name}"
        return place._replace(absolute=os.path.join(place.absolute, name), portable=portable)

    def merge(recorded: Data, now: Data) -> Data:
        known = {name for name, *_ in recorded}.union(files.recorded[LEFT].get(place.portable, ()))
        new = (entry for entry in now if entry[0] not in known and not is_left_by_runs(entry[0]))
        added = [entry for entry in new if files.reads_from_disk(child(entry[0]))]
        if added and place.caller is Caller.USER:
            names = ", ".join(sorted(child(name).portable for name, *_ in added))
            files.run.drift("result", "the project", f"a listing of the project has new files: {names}")
        return recorded + added

    with answers.naming_paths(path):
        entries: list[Data] = files.query(lane, place, "list", ask, merge)
    if place.installed:
        return [entry for entry in entries if not files.is_new(child(entry[0]).portable)]
    return entries


def _listdir(lane: Lane, files: Files, real: Any, path: Any = None) -> Any:
    folder = "." if path is None else path
    place = files.locate(folder)
    if place is None:
        return real(path)
    return [_spelled_like(folder, name) for name, *_ in _list(lane, files, place, folder)]


def _scan(lane: Lane, files: Files, real: Any, path: Any = None) -> Any:
    folder = "." if path is None else path
    place = files.locate(folder)
    if place is None:
        return real(path)
    return Entries([DirEntry(folder, *entry) for entry in _list(lane, files, place, folder)])


class DirEntry:
    """As `os.DirEntry`, which cannot be made or subclassed."""

    __class__ = os.DirEntry  # type: ignore[assignment]
    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]

    def __init__(self, folder: Any, name: str, kind: str, inode: int) -> None:
        self.name = _spelled_like(folder, name)
        self._dir_fd = folder if isinstance(folder, int) else None
        self.path = self.name if isinstance(folder, int) else os.path.join(folder, self.name)
        self._kind, self._inode = kind, inode
        self._status: dict[bool, os.stat_result] = {}

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind == "d" or (follow_symlinks and self._kind == "ld")

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return self._kind == "f" or (follow_symlinks and self._kind == "lf")

    def is_symlink(self) -> bool:
        return self._kind.startswith("l")

    def is_junction(self) -> bool:
        return False

    def inode(self) -> int:
        return self._inode

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        follow = follow_symlinks and self.is_symlink()
        if follow not in self._status:
            self._status[follow] = os.stat(self.path, dir_fd=self._dir_fd, follow_symlinks=follow)
        return self._status[follow]

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


class Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[DirEntry]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Entries:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    def close(self) -> None:
        self._entries = iter(())

    def __enter__(self) -> Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _chdir(lane: Lane, files: Files, real: Any, path: Any) -> None:
    place = files.locate(path)
    if place is None:
        return real(path)  # type: ignore[no-any-return]
    with answers.naming_paths(path):
        files.change_folder(lane, place, path, real)


HANDLERS: dict[str, Callable[..., Any]] = {
    "stat": _stat_path,
    "lstat": _lstat,
    "fstat": _stat_fd,
    "listdir": _listdir,
    "scandir": _scan,
    "chdir": _chdir,
    "fchdir": lambda lane, files, real, fd: _chdir(lane, files, underlying["os.chdir"], fd),
    "getcwd": lambda lane, files, real: files.cwd(),
    "getcwdb": lambda lane, files, real: os.fsencode(files.cwd()),
    **{op: _simple(op) for op in ("access", "readlink", "listxattr", "getxattr")},
}
