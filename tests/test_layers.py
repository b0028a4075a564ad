"""Imports point downward, and what loads in the user's process brings little with it."""

import ast
import sys
from collections import Counter
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import dejarun
from dejarun._kinds import KINDS

PACKAGE = Path(dejarun.__file__).parent
# From the top down. A part may import those in its own row, and those below.
ROWS = [
    ("__main__", "_cli"),
    ("_viewer", "_pytest_plugin"),
    ("_experiments", "_store", "_formats"),
    ("_launch",),
    ("__init__", "__version__", "_api", "_session", "_service"),
    ("_debugger",),
    ("_boundaries", "ext"),  # `ext.http` exports what the boundaries for HTTP share
    ("_native", "_seal", "_patching"),
    ("_fork",),
    ("_engine",),
    ("_analysis",),
    ("_kinds",),
    ("_providers",),
    ("_tape",),
    ("_redaction",),
    ("_values", "_zstd"),
    ("_settings", "_errors", "_patterns", "_system"),
]
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in row}
DEPENDENCIES = {"ahocorasick_rs", "msgpack", "pathspec", "zstandard"}
FILES = sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py"))


@cache
def nodes(file, at_run_time=False):
    """A file's syntax nodes, without those that only a type checker reads if `at_run_time`."""
    found, waiting = [], [ast.parse((PACKAGE / file).read_text())]
    while waiting:
        found.append(node := waiting.pop())
        is_for_types = isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"
        waiting += node.orelse if at_run_time and is_for_types else ast.iter_child_nodes(node)
    return found


def imports(file, at_run_time=False):
    package = ["dejarun", *Path(file).parent.parts]
    for node in nodes(file, at_run_time):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


def file_of(name):
    """The file that defines an imported name of ours."""
    stems = ("/".join(name[1:end]) for end in range(len(name), 0, -1))
    return next(file for stem in stems for file in (f"{stem}.py", f"{stem}/__init__.py".lstrip("/")) if file in FILES)


def part_of(file):
    return Path(file).parts[0].removesuffix(".py")


def test_imports_point_downward():
    upward = [
        (file, ".".join(name))
        for file in FILES
        for name in imports(file)
        if name[0] == "dejarun" and DEPTH.get([*name, ""][1], DEPTH["__init__"]) < DEPTH[part_of(file)]
    ]
    assert upward == []


def test_no_import_forms_a_cycle_at_run_time():
    ours = {file: [name for name in imports(file, at_run_time=True) if name[0] == "dejarun"] for file in FILES}
    # The package's own file holds the version, and imports the public names only when they are asked for.
    graph = {file: set(map(file_of, names)) - {file} for file, names in ours.items() if file != "__init__.py"}
    assert len(list(TopologicalSorter(graph).static_order())) == len(FILES)


def test_the_engine_names_no_kind_of_step():
    def names_a_kind(node):
        words = {each.value for each in ast.walk(node) if isinstance(each, ast.Constant)}
        return "kind" in ast.unparse(node) and words & {*KINDS, "model", "connect"}

    engine = [file for file in FILES if part_of(file) == "_engine" and not file.endswith("messages.py")]
    tests = [(file, node) for file in engine for node in nodes(file) if isinstance(node, ast.Compare)]
    assert [f"{file}:{node.lineno}" for file, node in tests if names_a_kind(node)] == []


def test_no_folder_is_crowded():
    crowded = {str(folder): n for folder, n in Counter(Path(file).parent for file in FILES).items() if n > 20}
    assert crowded == {}


def test_only_boundaries_know_other_libraries():
    known = sys.stdlib_module_names | DEPENDENCIES | {"dejarun", "_typeshed"}
    others = [file for file in FILES if part_of(file) not in ("_boundaries", "_debugger", "_seal", "_service")]
    foreign = {(part_of(file), name[0]) for file in others for name in imports(file) if name[0] not in known}
    of_experiments = {("_experiments", name) for name in ("dask", "distributed", "urllib3")}
    at_the_edges = {("_store", "obstore"), ("_tape", "cryptography"), ("_providers", "genai_prices")}
    assert foreign <= {*at_the_edges, ("_formats", "yaml"), ("_pytest_plugin", "pytest"), *of_experiments}


@pytest.mark.parametrize("command", [["--help"], ["record", "--help"], ["replay", "--help"]])
def test_help_loads_no_engine(project, command):
    result = project.run(sys.executable, "-X", "importtime", "-m", "dejarun", *command)
    assert result.code == 0 and "usage: dejarun" in result.stdout
    assert "dejarun._engine" not in result.stderr and "dejarun._tape" not in result.stderr
