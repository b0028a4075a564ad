"""Notices edits to code that a replay does not run: a boundary, an SQL function, a driver's hook, and what they use.

A recording keeps a digest of each definition that such a function reaches in the project's files. A replay of edited
code digests the same definitions again. Comments, docstrings and layout are no part of a digest.
"""

from __future__ import annotations

import ast
import inspect
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from dejarun._engine import callers, source_digests
from dejarun._kinds import KINDS
from dejarun._kinds.database import Database

if TYPE_CHECKING:
    from dejarun._engine.replay.player import Player
    from dejarun._engine.run import Run

_HANDED_OVER = "the driver's "
_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MOST_OBJECTS, _MOST_ITEMS = 500, 50  # that are looked at in a call's arguments, and in each object among them
_MOST_SORTED = 10_000  # items of one object, of which one of each class is looked at too
_IMPLICIT = "add bool call contains enter exit aenter aexit eq float format getattr getitem int iter len lt next str"
# What gives a driver code or changes how it reads rows: a call of such a name, or such a keyword of a pool.
_HOOK_CALL = re.compile(
    r"register_(loader|type|\w*jsonb?|uuid|inet|ipaddress)|set_json_loads|new_type|set_\w*type_codec|listen(s_for)?"
    r"|create_(\w*function|aggregate|collation)"
)
_HOOK_KEYWORD = re.compile(r"(\w*Pool|create_pool) (check|reset|setup|init|configure)|json decoder")
_ANY_HOOK = re.compile(_HOOK_CALL.pattern.encode() + rb"|Pool\(|create_pool|decoder=")
_HOOKS = "<hooks>"  # all of those in one scope go by this name

_Place = tuple[str, str]  # a file, and a qualified name in it


class _Titles:
    def __init__(self, run: Run) -> None:
        self.met: set[str] = set()
        self.classes: dict[tuple[str, bool], frozenset[_Place]] = {}  # with which each was checked, as run or not


def _titles(run: Run) -> _Titles:
    """A request shares these with its set-up."""
    return run.set_up().state(_Titles)


def note_hooks(run: Run, file: str) -> None:
    """Put on a block's tape what a module hands to drivers. It may have done so before the block, and so unseen."""
    if starts := _hooks_in(file):
        _check(run, f"a driver's hook in {run.paths.portable(file)}", starts, is_run=True)


def _hooks_in(file: str) -> list[_Place]:
    names = _definitions(file) if _ANY_HOOK.search(source_digests.read(file) or b"") else ()
    return [(file, name) for name in names if name.endswith(_HOOKS)]


def check_left_out(run: Player, edits: list[str]) -> None:
    """Report the SQL functions and the drivers' hooks that edited code no longer provides, or provides unseen."""
    entries = (entry for entry in run.index.entries.values() if entry.used or not run.changes.is_fork)
    if run.is_live(run.root, Database.step) or not any(
        KINDS[entry.begin.kind].takes_hooks and entry.begin.lane >= 0 for entry in entries
    ):
        return
    if run.recording.header.get("block"):
        for path in (path for path in {*edits, *run.facts("source")} if path.endswith(".py")):
            starts = _hooks_in(os.path.join(run.paths.project, path))
            recorded = run.facts(source_digests.UNRUN).get(title := f"a driver's hook in {path}", ())
            _check(run, title, starts, is_run=False)
            is_new = {name for _, name in starts} - {name for file, name, _ in recorded if file == path}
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


def _classes_in(given: Sequence[object]) -> frozenset[_Place]:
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


def _check(run: Run, title: str, starts: list[_Place], is_run: bool, classes: frozenset[_Place] = frozenset()) -> None:
    """`classes` has those of one call's arguments, and the functions among them. They add up over a run."""
    known = run.state(_Titles).classes
    before = known.get((title, is_run))
    if not (is_run or run.is_edited()) or (before is not None and classes <= before):
        return
    classes = known[title, is_run] = classes.union(before or ())
    reached = (each for start in starts for each in _reached(*start, classes))
    if is_run:
        run.declare(
            source_digests.UNRUN, title, [[run.paths.portable(file), name, digest] for file, name, digest in reached]
        )
    elif title not in run.facts(source_digests.UNRUN):
        for file in sorted({file for file, _ in starts} | {file for file, _, _ in reached}):
            _check_whole_file(run, title, file)
    elif edited := list(_edited(run, run.facts(source_digests.UNRUN)[title])):
        summary = f"{title} was edited, and a replay does not run it: {', '.join(edited)}"
        run.drift("unused", title, summary, untried=True)


def _check_whole_file(run: Run, title: str, file: str) -> None:
    """For a tape that holds digests of files alone."""
    path = run.paths.portable(file)
    now = source_digests.digest(source_digests.read(file) or b"")
    if run.facts("source").get(path, now) != now:
        summary = f"{title} may have been edited, and a replay does not run it: {path} has changed"
        run.drift("unused", title, summary, untried=True)


def _edited(run: Run, recorded: list[list[str]]) -> Iterator[str]:
    for path, name, digest in recorded:
        file = os.path.join(run.paths.project, path)
        if _digest(_definitions(file).get(name, [])) != digest:
            yield f"{name} in {path}"


def definition_of(function: Any) -> _Place | None:
    """The file and the name under which a function or class of the project is defined."""
    function = inspect.unwrap(function.func if isinstance(function, partial) else function)
    if not isinstance(function, type) and not inspect.isroutine(function):
        function = type(function)
    code = getattr(function, "__code__", None)
    if isinstance(code, CodeType):
        return _in_the_project(code.co_filename, code.co_qualname)
    return _definition_of_class(function)


def _definition_of_class(kind: Any) -> _Place | None:
    module = sys.modules.get(str(getattr(kind, "__module__", "")))
    return _in_the_project(getattr(module, "__file__", None) or "", getattr(kind, "__qualname__", ""))


def _in_the_project(file: str, name: str) -> _Place | None:
    if not file.endswith(".py") or callers.owner_of(file) != callers.USER:
        return None
    return os.path.abspath(file), name.replace("<locals>.", "")


def _definitions(file: str) -> dict[str, list[ast.AST]]:
    """The statements and lambdas of a file, by the qualified name that each binds."""
    return _parsed(source_digests.read(file) or b"")


@lru_cache(maxsize=64)
def _parsed(content: bytes) -> dict[str, list[ast.AST]]:
    found: dict[str, list[ast.AST]] = {}

    def visit(node: ast.AST, scope: str, statement: ast.AST) -> None:
        statement = node if isinstance(node, ast.stmt) else statement
        if isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            found.setdefault(scope + node.name, []).append(node)
            scope = f"{scope}{node.name}."
            if ast.get_docstring(node) is not None:
                node.body[0] = ast.Pass()
        elif isinstance(node, ast.Lambda):
            found.setdefault(f"{scope}<lambda>", []).append(node)
        elif isinstance(node, ast.alias):
            single = ast.Import([node]) if isinstance(statement, ast.Import) else _importing_only(statement, node)
            found.setdefault(scope + (node.asname or node.name.partition(".")[0]), []).append(single)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) and isinstance(statement, _ASSIGNMENTS):
            found.setdefault(scope + node.id, []).append(statement)
        elif isinstance(node, ast.Call):
            called = getattr(node.func, "attr", None) or getattr(node.func, "id", "")
            hooks: list[ast.AST] = [each for each in node.keywords if _HOOK_KEYWORD.fullmatch(f"{called} {each.arg}")]
            if _HOOK_CALL.fullmatch(called) and (called != "listen" or node.args[2:]):
                hooks.append(statement if isinstance(statement, _FUNCTIONS) else node)
            if hooks:
                found.setdefault(scope + _HOOKS, []).extend(hooks)
        for child in ast.iter_child_nodes(node):
            visit(child, scope, statement)

    with suppress(SyntaxError, ValueError, RecursionError):
        visit(tree := ast.parse(content), "", tree)
    return found


def _importing_only(statement: Any, name: ast.alias) -> ast.ImportFrom:
    return ast.ImportFrom(statement.module, [name], statement.level)


def _digest(nodes: list[ast.AST]) -> str:
    """The same on every version of Python, whose trees differ in their empty fields."""

    def words(node: Any) -> Iterator[str]:
        if isinstance(node, ast.Constant):
            yield repr(node.value)
        elif isinstance(node, ast.AST):
            yield f"{type(node).__name__}("
            for field, value in ast.iter_fields(node):
                if value and field not in ("annotation", "returns"):
                    yield from (field, *words(value))
            yield ")"
        elif isinstance(node, list):
            yield from (word for item in node for word in words(item))
        else:
            yield repr(node)

    return source_digests.digest(" ".join(words(nodes)).encode(errors="backslashreplace"))[:16]


@cache
def _reached(file: str, name: str, classes: frozenset[_Place]) -> list[tuple[str, str, str]]:
    """A definition, and all that it names, in turn, with their digests."""
    passed = {place for place in classes if not isinstance(_definitions(place[0]).get(place[1], [0])[0], ast.ClassDef)}
    implicit = {(other, f"{owner}.__{method}__") for other, owner in classes for method in _IMPLICIT.split()}
    seen = {(file, name)} | passed | implicit
    waiting = sorted(seen)
    for file, name in waiting:
        new = set(_named_by(file, name, classes)) - seen
        seen |= new
        waiting += sorted(new)
    return [(file, name, _digest(nodes)) for file, name in waiting if (nodes := _definitions(file).get(name))]


def _named_by(file: str, name: str, classes: frozenset[_Place]) -> Iterator[_Place]:
    """The definitions that one names: in the scopes around it, its class, `classes`, and the modules it imports."""
    known = _definitions(file)
    scopes = ["", *(name[: at + 1] for at, char in enumerate(name) if char == "."), f"{name}."]
    for node in (each for root in known.get(name, ()) for each in ast.walk(root)):
        if isinstance(node, ast.Name):
            yield from ((file, scope + node.id) for scope in scopes[:-1] if scope + node.id in known)
        elif isinstance(node, ast.ImportFrom):
            other = _file_of(file, node.module or "", node.level)
            yield from ((other, alias.name) for alias in node.names if other)
        elif isinstance(node, ast.Attribute):
            first, *rest = ast.unparse(node).split(".")
            if first in ("self", "cls") and len(rest) == 1:
                members = (f"{owner}.{node.attr}" for owner in known if isinstance(known[owner][0], ast.ClassDef))
                yield from ((file, member) for member in members if member in known)
            yield from ((other, f"{owner}.{node.attr}") for other, owner in classes)
            for statement in (each for scope in scopes for each in known.get(scope + first, ())):
                if other := _imported_file(file, statement, rest[:-1]):
                    yield other, node.attr


def _imported_file(file: str, statement: ast.AST, inner: list[str]) -> str | None:
    """The file of the module that an import binds, or of a module within that."""
    if isinstance(statement, ast.Import):
        [alias] = statement.names
        return _file_of(file, ".".join([alias.name if alias.asname else alias.name.partition(".")[0], *inner]), 0)
    if isinstance(statement, ast.ImportFrom):
        parts = filter(None, [statement.module, statement.names[0].name, *inner])
        return _file_of(file, ".".join(parts), statement.level)
    return None


def _file_of(importer: str, module: str, level: int) -> str | None:
    """The project's file that an import names, whether or not it has been imported yet."""
    if level:
        folders = [os.path.normpath(os.path.join(importer, *[".."] * level))]
    elif isinstance(loaded := getattr(sys.modules.get(module), "__file__", None), str):
        return os.path.abspath(loaded) if callers.owner_of(loaded) == callers.USER else None
    else:
        folders = [os.path.abspath(folder) for folder in sys.path if isinstance(folder, str)]
    stems = (os.path.join(folder, *module.split(".")) for folder in folders)
    files = (file for stem in stems for file in (f"{stem}.py", os.path.join(stem, "__init__.py")))
    found = next(filter(os.path.isfile, files), None)
    return found if found and callers.owner_of(found) == callers.USER else None
