"""What programs may rely on. `surface.json` only ever gains: take nothing out of it to make a test pass."""

import argparse
import inspect
import json
from importlib import import_module
from pathlib import Path

import dejarun
from dejarun._cli import COMMANDS
from dejarun._settings import Settings

PINNED = json.loads((Path(__file__).parent / "surface.json").read_text())


def names():
    public = {name: getattr(dejarun, name) for name in dejarun.__all__}
    return {
        name: [str(each.replace(annotation=each.empty)) for each in inspect.signature(value).parameters.values()]
        if inspect.isfunction(value)
        else []
        for name, value in public.items()
    }


def flags():
    found = {}
    for command in COMMANDS:
        import_module(f"dejarun._cli.commands.{command}").add_arguments(
            parser := argparse.ArgumentParser(add_help=False)
        )
        found[command] = [flag for action in parser._actions for flag in action.option_strings or [action.metavar]]
    return found


def paths(value, above=""):
    """Of the fields of a JSON value, but not of the data that a run put there."""
    if isinstance(value, list):
        return {path for item in value for path in paths(item, above)}
    if not isinstance(value, dict) or above.endswith(("request.", "response.", "arguments.", "tools.", "sent.")):
        return set()
    return {path for key, item in value.items() for path in (above + key, *paths(item, f"{above}{key}."))}


def fields(project):
    for name in ("agent.py", "run.tape", "fork.tape"):
        project.write(name, (Path(__file__).parent / "format-1" / name).read_bytes())
    project.write(".dejarun/run.tape", (project.path / "run.tape").read_bytes())
    outputs = [["show", "run.tape"], ["ls"], ["diff", "run.tape", "fork.tape", "--level", "exact"]]
    found = {words[0]: json.loads(project.dejarun(*words, "--json").stdout) for words in outputs}
    project.write("agent.py", (project.path / "agent.py").read_text().replace("Be brief", "Be curt"))
    found["test"] = json.loads(project.dejarun("test", "run.tape", "--json").stdout)
    project.tape = project.path / "run.tape"
    return {name: sorted(paths(value)) for name, value in (found | {"report": project.replay().report}).items()}


def test_the_python_names_and_their_arguments():
    assert names() == PINNED["names"]


def test_the_names_for_adapters():
    assert import_module("dejarun.ext").__all__ == PINNED["ext"]


def test_the_commands_and_their_flags():
    assert flags() == PINNED["flags"]


def test_the_settings():
    assert list(Settings._fields) == PINNED["settings"]


def test_the_json_fields(project):
    found = fields(project)
    assert {name: set(pinned) - set(found[name]) for name, pinned in PINNED["json"].items()} == {
        n: set() for n in found
    }
