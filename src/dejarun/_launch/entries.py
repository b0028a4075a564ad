"""Finds the entry of a request, which is the app or function that handled it, in the project as it is now."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from dejarun._engine import project_files
from dejarun._engine.paths import Paths, is_library, is_within
from dejarun._errors import DejarunError
from dejarun._service import target_source
from dejarun._service.target import Target
from dejarun._session import installed_code
from dejarun._tape.header import Header, is_request, read_header

Each = dict[str, Any]  # a header's field of that name
_APPS = ("FastAPI", "Flask", "Starlette", "Quart", "Litestar", "App", "application", "create_app")  # what makes one


class EntryIsGone(DejarunError):
    """The recorded entry is not in the project. `likely` is what it seems to be called now."""

    def __init__(self, message: str, likely: str | None) -> None:
        super().__init__(message)
        self.likely = likely


def recorded(header: Header) -> Each:
    """Raises `DejarunError` unless the header describes a whole entry."""
    each = header["each"]
    words = [each.get(key) for key in ("path", "argv")] if isinstance(each, dict) else [None]
    is_whole = all(isinstance(some, list) and all(isinstance(word, str) for word in some) for some in words)
    if not is_whole or not all(isinstance(each.get(key), str) for key in ("target", "file")) or "script" not in each:
        raise DejarunError("the tape does not say which function handled its request, so it cannot be replayed.")
    return each


def locate(tape: str, header: Header, project: str, entry: str | None, is_trusted: bool) -> Each:
    """Where a replay is to find the recorded entry, or `entry` in its place.

    Raises:
        DejarunError: There is no such entry, or it is not the project's own code and the tape is not trusted.
    """
    each = recorded(header)
    target = Target.parse(each["target"]) if entry is None else Target.parse(entry, "--entry")
    is_new = str(target) != each["target"]
    if (found := _find(header, project, target, is_new)) is None:
        was_installed = "installed" in each or is_library(os.path.join(project, each["file"]))
        if is_trusted and (was_installed or os.path.isabs(each["file"]) or _is_importable(target.module)):
            return each | {"target": str(target), "script": each["script"] and not is_new}
        why = f"{target.module} is not Python code of the project {project}"
    else:
        folder, file = found
        tree = target_source.parse(os.path.join(project, file))
        if (names := target_source.lacks(tree, target.name)) is None:
            here = {key: value for key, value in each.items() if key != "installed"}
            path = each["path"] if folder in each["path"] else [folder, *each["path"]]
            script = each["script"]
            if is_new and target.module != "__main__":  # one that starts to serve as it runs cannot be imported
                is_a_script = script and target_source.serves_unguarded(tree, target.name)
                script = is_a_script and (target.module.rpartition(".")[0] or True)
            return here | {"target": str(target), "file": file, "path": path, "script": script}
        why = f"{file} defines no {target.name}" + f", but {', '.join(names[:8])}" * bool(names and is_new)
    likely = likely_name(tape, project)
    if is_new:
        advice = f"Did you mean --entry {likely}?" if likely else "Name an app or a function of the project."
        raise DejarunError(f"--entry {target}: {why}. {advice}")
    offer = f"It seems to have moved: add --entry {likely}" if likely else "If it has moved, add --entry MODULE:NAME"
    other = "\n  Or replay from the project's folder, or if you trust the tape, name a Python: "
    other += "dejarun replay TAPE -- python"
    message = f"the entry {target} was not found: {why}. {offer}" + other * (found is None and not likely)
    raise EntryIsGone(message, likely)


def _find(header: Header, project: str, target: Target, is_new: bool) -> tuple[str, str] | None:
    """The folder that a target's module is imported from, and its file, if that is Python code of the project."""
    each, root = header["each"], os.path.realpath(project)
    is_installed = bool(installed_code.recorded_packages(header))
    found: tuple[str, str] | None
    if (each["script"] and not is_new) or target.module == "__main__":
        found = (next(iter(each["path"]), "."), each["file"])
        if is_installed and not os.path.isfile(os.path.join(root, each["file"])):
            found = project_files.find_module(root, project_files.dotted(each["file"]), anywhere=True)
    else:
        editable = [os.path.relpath(folder, root) for folder in sys.path[1:] if is_within(folder, root)]
        found = project_files.find_module(root, target.module, [*each["path"], *editable], is_new or is_installed)
    file = os.path.realpath(os.path.join(root, found[1])) if found else ""
    is_own = file.endswith(".py") and is_within(file, root) and not is_library(file)
    return found if is_own and os.path.isfile(file) else None


def _is_importable(module: str) -> bool:
    return target_source.find_module(module, filter(is_library, sys.path)) is not None


def likely_name(tape: str, project: str) -> str | None:
    """What a tape's entry seems to be called now. Nothing is run."""
    from dejarun._engine.moves.homes import Homes
    from dejarun._tape.reader import read

    recording, paths = read(tape), Paths(project)
    installed_code.find_in_project(recording, paths)
    each, homes = recorded(recording.header), Homes(paths, recording.facts.get("source", {}))
    old = Target.parse(each["target"])
    was_in = next((path for path in homes.recorded if f"/{path}".endswith(f"/{each['file']}")), each["file"])

    def named(path: str, name: str) -> str | None:
        module = project_files.dotted(os.path.relpath(path, _import_folder(project, path, each["path"])))
        with suppress(DejarunError):
            return str(Target.parse(str(old._replace(module=module, name=name))))
        return None

    if home := homes.home_of(old.name, was_in):
        return None if home == was_in else named(home, old.name)
    is_an_app = not old.is_factory and any(
        isinstance(request := getattr(record, "request", None), dict) and "interface" in request.get("extra", ())
        for record in recording.packed
    )
    owner, dot, rest = old.name.partition(".")
    places = [was_in] if os.path.isfile(paths.of_source(was_in)) else homes.new_or_changed
    for among in (places, homes.new_or_changed):
        found = [(path, name) for path in among for name in _candidates(project, path, is_an_app)]
        close = get_close_matches(owner, [name for _, name in found], n=1, cutoff=0.5)
        if len(found := [each for each in found if each[1] in close] or found) == 1:
            return named(found[0][0], found[0][1] + dot + rest)
    return None


def _import_folder(project: str, path: str, recorded_folders: list[str]) -> str:
    """As the recording's were, unless the file's packages say otherwise."""
    if (folder := project_files.import_folder(project, path)) != os.path.dirname(path):
        return folder or "."
    return max((each for each in (*recorded_folders, "src") if is_within(path, each)), key=len, default=".")


def _candidates(project: str, path: str, is_an_app: bool) -> Iterator[str]:
    """The names in a file that look like an app, or else like a function or a class."""
    with suppress(DejarunError):
        for node in [] if project_files.is_a_test(path) else target_source.parse(os.path.join(project, path)).body:
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
                arguments = [each.arg for each in node.args.args] if not isinstance(node, ast.ClassDef) else []
                if is_an_app == (arguments[:1] in (["scope"], ["environ"])) and not node.name.startswith("_"):
                    yield node.name
            elif is_an_app and isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Call):
                name = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                if isinstance(name, ast.Name) and ast.unparse(node.value.func).endswith(_APPS):
                    yield name.id


def tapes_to_move(tapes: list[str], entry: str, project: str) -> set[str]:
    """The tapes of a suite that `--entry` is meant for. Where they have several entries, it replaces one of them.

    Raises:
        DejarunError: The entry is unknown, or it is not clear which one it replaces.
    """
    new = str(Target.parse(entry, "--entry"))
    groups: dict[str, list[str]] = {}
    for tape in tapes:
        with suppress(DejarunError):  # its own run will say what is wrong with it
            if is_request(header := read_header(tape)):
                groups.setdefault(recorded(header)["target"], []).append(tape)
    if not groups:
        raise DejarunError("--entry names what handles a service's request, and none of these tapes holds one.")

    def is_gone(tape: str) -> bool:
        try:
            return not _is_defined(project, locate(tape, read_header(tape), project, None, is_trusted=False))
        except DejarunError:
            return True

    others = {target: group for target, group in groups.items() if target != new}
    gone = others if len(groups) == 1 else {target: group for target, group in others.items() if is_gone(group[0])}
    likely = {
        target: group for target, group in gone.items() if len(gone) == 1 or likely_name(group[0], project) == new
    }
    if not likely and new not in groups:
        raise DejarunError(
            f"--entry {new}: these tapes have several entries, and it is not clear which one it replaces: "
            f"{', '.join(sorted(gone or others))}. Name the tapes of one of them."
        )
    for first, *_ in likely.values():  # once, and not for each tape
        locate(first, read_header(first), project, new, is_trusted=True)
    return {tape for group in likely.values() for tape in group}


def _is_defined(project: str, each: Each) -> bool:
    """Whether an entry is its module's own, and is not only imported there."""
    from dejarun._engine import definitions, source_digests

    content = source_digests.read(os.path.join(project, each["file"])) or b""
    return Target.parse(each["target"]).name.partition(".")[0] in definitions.own_names(content)
