"""Notices edits to code that a replay does not run: a boundary, an SQL function, a driver's hook, and what they use.

A recording keeps a digest of each definition that such a function reaches in the project's files. A replay of edited
code digests the same definitions again, wherever they have moved to.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, cast

from dejarun._engine import callers, definitions, source_digests
from dejarun._engine.definitions import Place
from dejarun._kinds import KINDS
from dejarun._kinds.database import Database

if TYPE_CHECKING:
    from dejarun._engine.moves.homes import Homes
    from dejarun._engine.replay.player import Player
    from dejarun._engine.run import Run

_HANDED_OVER, _BOUNDARY, _HOOK_IN = "the driver's ", "the boundary ", "a driver's hook in "
_MOST_OBJECTS, _MOST_ITEMS = 500, 50  # that are looked at in a call's arguments, and in each object among them
_MOST_SORTED = 10_000  # items of one object, of which one of each class is looked at too


class _Titles:
    def __init__(self, run: Run) -> None:
        self.met: set[str] = set()
        self.classes: dict[tuple[str, bool], frozenset[Place]] = {}  # with which each was checked, as run or not


def _titles(run: Run) -> _Titles:
    """A request shares these with its set-up."""
    return run.set_up().state(_Titles)


def note_hooks(run: Run, file: str) -> None:
    """Put on a block's tape what a module hands to drivers. It may have done so before the block, and so unseen."""
    if starts := _hooks_in(file):
        _check(run, _HOOK_IN + run.paths.portable(file), starts, is_run=True)


def _hooks_in(file: str) -> list[Place]:
    names = definitions.in_file(file) if definitions.ANY_HOOK.search(source_digests.read(file) or b"") else ()
    return [(file, name) for name in names if name.endswith(definitions.HOOKS)]


def check_left_out(run: Player, edits: list[str]) -> None:
    """Report the SQL functions and the drivers' hooks that edited code no longer provides, or provides unseen."""
    entries = (entry for entry in run.index.entries.values() if entry.used or not run.changes.is_fork)
    if run.is_live(run.root, Database.step) or not any(
        KINDS[entry.begin.kind].takes_hooks and entry.begin.lane >= 0 for entry in entries
    ):
        return
    if run.recording.header.get("block"):
        for path in (path for path in {*edits, *run.facts("source")} if path.endswith(".py")):
            starts, title = _hooks_in(run.paths.of_source(path)), _HOOK_IN + path
            recorded = _recorded(run, title, starts) or ()
            _check(run, title, starts, is_run=False)
            own = (name for file, name, _ in recorded if file == path or title not in run.facts(source_digests.UNRUN))
            is_new = {name for _, name in starts} - set(own)
            if is_new and path in edits and run.rules >= 2:
                run.drift("unused", title, f"{title} is new, and a replay takes its rows from the tape", untried=True)
    for title in sorted(run.facts(source_digests.UNRUN).keys() - _titles(run).met):
        if title.startswith(("the SQL function", _HANDED_OVER)):
            summary = f"the replay left out {title}, which the recording's statements could use"
            run.drift("unused", title, summary, untried=True)


def check(run: Run, title: str, function: Any, is_run: bool, given: Sequence[object] = ()) -> None:
    """Put a function's code on the tape if it really runs, and else report an edit to it. Call it in `passthrough`.

    `given` has its arguments, whose classes tell which methods it may call.
    """
    _titles(run).met.add(title)
    if (is_run or run.is_edited()) and (start := definition_of(function)) is not None:
        passed = (definition_of(each) for each in given if type(each) in (FunctionType, MethodType))
        _check(run, title, [start], is_run, _classes_in(given).union(filter(None, passed)))


def check_handed_over(run: Run, call: str, functions: list[Any], is_run: bool) -> None:
    """As `check`, for a call that gives a driver something to use. One that the recording lacks is an edit too."""
    _titles(run).met.add(title := _HANDED_OVER + call)
    if not is_run and run.rules >= 2 and title not in run.facts(source_digests.UNRUN) and run.is_edited():
        run.drift("unused", title, f"{title} is new, and a replay takes its rows from the tape", untried=True)
    else:
        _check(run, title, list(filter(None, map(definition_of, functions))), is_run)


def _classes_in(given: Sequence[object]) -> frozenset[Place]:
    """The project's classes, bases included, of these objects and of what they hold."""
    objects: list[Any] = list(given)
    for each in islice(objects, _MOST_OBJECTS):
        with suppress(Exception):  # it has no attributes, is a proxy, or is being changed by a thread
            # Not `getattr`, which would wake a lazy object.
            held = each if type(each) in (dict, list, tuple, set) else object.__getattribute__(each, "__dict__")
            items = list(islice(held.values() if type(held) is dict else held, _MOST_SORTED))
            rest = items[_MOST_ITEMS:]
            objects += [*items[:_MOST_ITEMS], *dict(zip(map(type, rest), rest, strict=True)).values()]
    kinds = (each if issubclass(type(each), type) else type(each) for each in objects)
    bases = {id(base): base for kind in kinds for base in kind.__mro__}
    return frozenset(filter(None, map(_definition_of_class, bases.values())))


def _check(run: Run, title: str, starts: list[Place], is_run: bool, classes: frozenset[Place] = frozenset()) -> None:
    """`classes` has those of one call's arguments, and the functions among them. They add up over a run."""
    known = run.state(_Titles).classes
    before = known.get((title, is_run))
    if not (is_run or run.is_edited()) or (before is not None and classes <= before):
        return
    classes = known[title, is_run] = classes.union(before or ())
    reached = (each for start in starts for each in definitions.reached(*start, classes))
    now = [[run.paths.portable(file), name, digest] for file, name, digest in reached]
    if is_run:
        run.declare(source_digests.UNRUN, title, now)
    elif (recorded := _recorded(run, title, starts)) is None:
        _check_whole_files(run, title, [run.paths.portable(file) for file, _ in starts], [path for path, _, _ in now])
    elif edited := _edited(run, title, recorded, now):
        summary = f"{title} was edited, and a replay does not run it: {', '.join(edited)}"
        run.drift("unused", title, summary, untried=True)


def _homes(run: Run) -> Homes:
    return cast("Player", run.set_up()).moves.homes


def _recorded(run: Run, title: str, starts: list[Place]) -> list[list[str]] | None:
    """The tape's digests for a title. A title may name a file, and then it changes when its code moves."""
    table: dict[str, list[list[str]]] = run.facts(source_digests.UNRUN)
    if title in table:
        return table[title]
    for other, recorded in table.items():
        if title.startswith(_BOUNDARY) and other.startswith(_BOUNDARY):
            if _BOUNDARY + _homes(run).function_name(other.removeprefix(_BOUNDARY)) == title:
                return recorded
        elif title.startswith(_HOOK_IN) and other.startswith(_HOOK_IN) and starts:
            has_left = not _hooks_in(run.paths.of_source(other.removeprefix(_HOOK_IN)))
            if has_left and {name for _, name in starts} <= {name for _, name, _ in recorded}:
                return recorded
    return None


def _check_whole_files(run: Run, title: str, own: list[str], reached: list[str]) -> None:
    """Report each changed file among a function's `own` and those that it has `reached`, for a tape without more."""
    homes = _homes(run)
    is_any_gone = not all(os.path.isfile(run.paths.of_source(path)) for path in homes.changed)
    for path in sorted({*own, *reached}):
        may_have_run = path in homes.recorded or is_any_gone or (path in own and bool(homes.changed))
        now = source_digests.digest(source_digests.read(run.paths.of_source(path)) or b"")
        is_a_copy = any(homes.recorded[other] == now for other in homes.changed)
        if may_have_run and not (homes.is_unchanged(path) or is_a_copy):
            summary = f"{title} may have been edited, and a replay does not run it: {path} has changed"
            run.drift("unused", title, summary, untried=True)


def _edited(run: Run, title: str, recorded: list[list[str]], now: list[list[str]]) -> list[str]:
    """The definitions that are not the recording's. The replay's own tape is told where moved ones are."""
    edited = [
        f"{name} in {path}"
        for path, name, digest in recorded
        if definitions.digest(definitions.in_file(run.paths.of_source(path)).get(name, [])) != digest
    ]
    # A title leaves out a module's package, so it may now be that of another function.
    is_another = title.startswith(_BOUNDARY) and bool(recorded) and any(each not in recorded for each in now[:1])
    if edited or is_another:
        from dejarun._engine.moves.digests import MovedCode

        if (moved := MovedCode(_homes(run), recorded, now)).has_moved():
            edited = list(dict.fromkeys(moved.edited()))
            run.declare(source_digests.UNRUN, title, recorded if edited else now)
    return edited


def definition_of(function: Any) -> Place | None:
    """The file and the name under which a function or class of the project is defined."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if not isinstance(function, type) and not inspect.isroutine(function):
        function = type(function)
    code = getattr(function, "__code__", None)
    if isinstance(code, CodeType):
        return _in_the_project(code.co_filename, code.co_qualname)
    return _definition_of_class(function)


def _definition_of_class(kind: Any) -> Place | None:
    module = sys.modules.get(str(getattr(kind, "__module__", "")))
    return _in_the_project(getattr(module, "__file__", None) or "", getattr(kind, "__qualname__", ""))


def _in_the_project(file: str, name: str) -> Place | None:
    if not file.endswith(".py") or callers.owner_of(file) != callers.USER:
        return None
    return os.path.abspath(file), name.replace("<locals>.", "")
