"""Imports point downward, and what loads in the user's process brings little with it."""

import ast
import sys
from pathlib import Path

import pytest

import dejarun

PACKAGE = Path(dejarun.__file__).parent
# From the top down. A part may import those in its own row, and those below.
ROWS = [
    ("__main__", "_cli", "_viewer", "_pytest_plugin"),
    ("_experiments", "_store", "_formats"),
    ("_launch",),
    ("__init__", "_api", "_session", "_service"),
    ("_debugger", "_boundaries", "_seal", "_fork", "_native", "_patching", "ext"),
    ("_engine", "_analysis", "_kinds"),
    ("_providers",),
    ("_tape", "_redaction"),
    ("_values", "_zstd"),
    ("_settings", "_errors", "_patterns"),
]
DEPTH = {part: depth for depth, row in enumerate(ROWS) for part in row}
DEPENDENCIES = {"msgpack", "pathspec", "zstandard"}
FILES = sorted(str(path.relative_to(PACKAGE)) for path in PACKAGE.rglob("*.py"))


def imports(file):
    package = ["dejarun", *Path(file).parent.parts]
    for node in ast.walk(ast.parse((PACKAGE / file).read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else []
            yield from ([*base, *filter(None, (node.module or "").split(".")), alias.name] for alias in node.names)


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


def test_only_boundaries_know_other_libraries():
    known = sys.stdlib_module_names | DEPENDENCIES | {"dejarun", "_typeshed"}
    others = [file for file in FILES if part_of(file) not in ("_boundaries", "_debugger", "_seal", "_service")]
    foreign = {(part_of(file), name[0]) for file in others for name in imports(file) if name[0] not in known}
    of_experiments = {("_experiments", name) for name in ("dask", "distributed", "scipy", "urllib3")}
    of_the_store = {("_store", "obstore"), ("_tape", "cryptography")}
    assert foreign <= {*of_the_store, ("_formats", "yaml"), ("_pytest_plugin", "pytest"), *of_experiments}


@pytest.mark.parametrize("command", [["--help"], ["record", "--help"], ["replay", "--help"]])
def test_help_loads_no_engine(project, command):
    result = project.run(sys.executable, "-X", "importtime", "-m", "dejarun", *command)
    assert result.code == 0 and "usage: dejarun" in result.stdout
    assert "dejarun._engine" not in result.stderr and "dejarun._tape" not in result.stderr
