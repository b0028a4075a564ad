"""Reads the definitions in the project's files, with a digest of each and what it names. Nothing is run.

Comments, docstrings, annotations and layout are no part of a digest.
"""

from __future__ import annotations

import ast
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from dejarun._engine import callers, source_digests

_ASSIGNMENTS = (ast.Assign, ast.AnnAssign, ast.AugAssign)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_IMPLICIT = "add bool call contains enter exit aenter aexit eq float format getattr getitem int iter len lt next str"
# What gives a driver code or changes how it reads rows: a call of such a name, or such a keyword of a pool.
_HOOK_CALL = re.compile(
    r"register_(loader|type|\w*jsonb?|uuid|inet|ipaddress)|set_json_loads|new_type|set_\w*type_codec|listen(s_for)?"
    r"|create_(\w*function|aggregate|collation)"
)
_HOOK_KEYWORD = re.compile(r"(\w*Pool|create_pool) (check|reset|setup|init|configure)|json decoder")
ANY_HOOK = re.compile(_HOOK_CALL.pattern.encode() + rb"|Pool\(|create_pool|decoder=")
HOOKS = "<hooks>"  # all of those in one scope go by this name

Place = tuple[str, str]  # a file, and a qualified name in it


def in_file(file: str) -> dict[str, list[ast.AST]]:
    """The statements and lambdas of a file, by the qualified name that each binds."""
    return _parsed(source_digests.read(file) or b"")


def own_names(content: bytes) -> set[str]:
    """The names that a module defines at its top level, and does not only import."""
    outermost = ((name, nodes) for name, nodes in _parsed(content).items() if "." not in name)
    return {
        name for name, nodes in outermost if not all(isinstance(node, ast.Import | ast.ImportFrom) for node in nodes)
    }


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
                found.setdefault(scope + HOOKS, []).extend(hooks)
        for child in ast.iter_child_nodes(node):
            visit(child, scope, statement)

    with suppress(SyntaxError, ValueError, RecursionError):
        visit(tree := ast.parse(content), "", tree)
    return found


def _importing_only(statement: Any, name: ast.alias) -> ast.ImportFrom:
    return ast.ImportFrom(statement.module, [name], statement.level)


def digest(nodes: list[ast.AST]) -> str:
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
def reached(file: str, name: str, classes: frozenset[Place]) -> list[tuple[str, str, str]]:
    """A definition, and all that it names, in turn, with their digests."""
    passed = {place for place in classes if not isinstance(in_file(place[0]).get(place[1], [0])[0], ast.ClassDef)}
    implicit = {(other, f"{owner}.__{method}__") for other, owner in classes for method in _IMPLICIT.split()}
    seen = {(file, name)} | passed | implicit
    waiting = sorted(seen)
    for file, name in waiting:
        new = set(_named_by(file, name, classes)) - seen
        seen |= new
        waiting += sorted(new)
    return [(file, name, digest(nodes)) for file, name in waiting if (nodes := in_file(file).get(name))]


def _named_by(file: str, name: str, classes: frozenset[Place]) -> Iterator[Place]:
    """The definitions that one names: in the scopes around it, its class, `classes`, and the modules it imports."""
    known = in_file(file)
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


def imports_own_code(file: str, node: ast.AST) -> bool:
    """Whether a definition in a file is an import from the project."""
    if isinstance(node, ast.ImportFrom):
        return bool(node.level or _file_of(file, node.module or "", 0) or _imported_file(file, node, []))
    return isinstance(node, ast.Import) and _file_of(file, node.names[0].name, 0) is not None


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
