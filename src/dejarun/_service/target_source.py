"""What can be told from a target's source without running it: whether it exists, and where start-up ends."""

import ast
import os
from collections.abc import Iterable, Iterator

from dejarun._errors import DejarunError

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_SERVING = ("run", "serve", "start", "worker_main")  # how the names of such calls begin
_HANDING_OUT = ("map", "submit", "consume", "Thread")


def find_module(module: str, folders: Iterable[str]) -> str | None:
    for folder in folders:
        path = os.path.join(folder, *module.split("."))
        for file in (os.path.join(path, "__init__.py"), f"{path}.py"):
            if os.path.isfile(file):
                return file
    return None


def parse(path: str) -> ast.Module:
    try:
        with open(path, "rb") as file:
            return ast.parse(file.read(), path)
    except (OSError, SyntaxError, ValueError) as error:
        raise DejarunError(f"cannot read {path}: {error}") from None


def _bound(node: ast.AST) -> Iterator[str]:
    """The names that a statement binds in its own scope."""
    if isinstance(node, _DEFINITIONS):
        yield node.name
        yield from (name for each in ast.walk(node) if isinstance(each, ast.Global) for name in each.names)
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        yield node.id
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound(child)


def _is_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and "__main__" in ast.unparse(node.test) and "!=" not in ast.unparse(node.test)


def lacks(tree: ast.Module, name: str) -> list[str] | None:
    """None if the module may have `name`, outside its `__main__` guard. Else the names that it has instead."""
    scope: list[ast.stmt] = [node for node in tree.body if not _is_guard(node)]
    for part in name.split("."):
        names = {each for node in scope for each in _bound(node)}
        if names.isdisjoint((part, "*", "__getattr__")):
            own = (each for node in scope if isinstance(node, (*_DEFINITIONS, ast.Assign)) for each in _bound(node))
            return sorted({each for each in own if each[0] != "_" and not each.isupper()})
        cls = next((node for node in scope if isinstance(node, ast.ClassDef) and node.name == part), None)
        if cls is None or cls.bases or cls.decorator_list:
            break
        scope = cls.body
    return None


def _mentions(node: ast.AST, names: set[str]) -> bool:
    return any(getattr(each, "id", None) in names or getattr(each, "attr", None) in names for each in ast.walk(node))


def _leads_to(function: ast.AST, names: set[str]) -> bool:
    """Not by a local of the same name, and not by `@app.post(...)`, `app.app_context()` or `app.logger.info(...)`."""
    nodes = list(ast.walk(function))
    local = {each.id for each in nodes if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store)}
    local -= {name for each in nodes if isinstance(each, ast.Global) for name in each.names}
    used = [each.func for each in nodes if isinstance(each, ast.Call)]
    used += [each.value for each in nodes if isinstance(each, ast.Attribute | ast.Subscript)]
    aside = {each.value for each in used if isinstance(each, ast.Attribute) and not each.attr.startswith(_SERVING)}
    return any(
        getattr(each, "attr", None) in names or (getattr(each, "id", None) in names - local and each not in aside)
        for each in nodes
    )


def start_up(tree: ast.Module, name: str) -> list[ast.stmt]:
    """A script's statements before the one that starts to serve: its guard, or the first to put `name` to work."""
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    working = {name.rpartition(".")[2]}  # the target, and the functions that lead to it
    while more := {each.name for each in functions if each.name not in working and _leads_to(each, working)}:
        working |= more
    holding = {*working, name.partition(".")[0]}  # and the objects that were given one of those, such as a server
    objects = {each for node in tree.body if isinstance(node, ast.Assign) for each in _bound(node)}
    is_bound = False
    for n, node in enumerate(tree.body):
        if is_bound and (_is_guard(node) or _puts_to_work(node, name, working, holding)):
            return tree.body[:n]
        is_bound |= not _is_guard(node) and name.partition(".")[0] in _bound(node)
        if isinstance(node, ast.Assign) and _mentions(node.value, holding):
            holding.update(_bound(node))
        holding |= _receivers(node, holding) & objects
    return tree.body


def serves_unguarded(tree: ast.Module, name: str) -> bool:
    """Whether importing a module would put `name` to work."""
    return not all(map(_is_guard, tree.body[len(start_up(tree, name)) :]))


def _receivers(node: ast.stmt, holding: set[str]) -> set[str]:
    """The `app` of `app.add_routes([handle])`, or of `@app.post("/")` above `handle`."""
    if isinstance(node, _DEFINITIONS):
        calls = node.decorator_list if node.name in holding else []
    else:
        calls = [node.value] if isinstance(node, ast.Expr) and _mentions(node, holding) else []
    return {ast.unparse(each).partition(".")[0] for each in calls}


def _puts_to_work(node: ast.stmt, name: str, working: set[str], holding: set[str]) -> bool:
    if isinstance(node, _DEFINITIONS):
        return False
    for call in (each for each in ast.walk(node) if isinstance(each, ast.Call)):
        word = ast.unparse(call.func).rpartition(".")[2]
        is_serving = word.startswith(_SERVING) or word in _HANDING_OUT
        if word in working or (is_serving and (_mentions(call, holding) or f":{name}'" in ast.unparse(call))):
            return True
    return isinstance(node, ast.While) and _mentions(node, holding)
