"""The pytest plugin. Every pytest run loads this file and `names.py`. Only one with tapes loads the rest."""

from __future__ import annotations

import inspect
import os
import re
import sys
from collections.abc import Generator
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from dejarun._pytest_plugin.names import (
    FOLDER,
    MISSING,
    MODES,
    RECORD,
    REPLAY,
    REQUEST,
    is_taped,
    is_updating,
    python_files,
    source_of,
    update_changes,
)

if TYPE_CHECKING:
    from dejarun._pytest_plugin.request_tapes import ReplayedRequest
    from dejarun._pytest_plugin.taped_test import TapeSoFar


# Tapes need pytest 7 and pluggy 1.2. This file must load under older ones too, for runs that have no tapes.
_HAS_WRAPPERS = "wrapper" in inspect.signature(pytest.hookimpl).parameters
_HAS_PATHS = hasattr(pytest, "StashKey")
_WRAPPER: dict[str, Any] = {"wrapper" if _HAS_WRAPPERS else "hookwrapper": True}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("dejarun").addoption
    add(
        "--dejarun",
        choices=MODES,
        default=REPLAY,
        help="record: run the tests marked `dejarun` live, and write their tapes. missing: only those that have none. "
        "update: replace the tape of each test that passes with its new run. update-all: even where that has drifted. "
        "(default: replay)",
    )
    about = "in an update: make such calls live where the tape has no answer, as with `model` after a prompt edit"
    add("--dejarun-allow", metavar="WHAT", action="append", default=[], help=about)
    about = "in an update: stay offline, and keep the recorded reply where a prompt has changed"
    add("--dejarun-loose", action="store_true", help=about)
    parser.addini("dejarun_timeout", "seconds that the replay of a *.tape file or a request may take", default="300")


# It runs before output is captured, and before any conftest is imported.
@pytest.hookimpl(**_WRAPPER, tryfirst=True)  # type: ignore[untyped-decorator]
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    options = early_config.known_args_namespace
    files = _files_to_collect(early_config) if _HAS_PATHS else []
    folders = [folder for file in files if any((folder := file.parent / FOLDER / file.stem).glob("*.tape"))]
    requests = [
        tape
        for file in files
        if any(map(file.match, early_config.getini("python_files")))
        for tape in _requests_of(file)
    ]
    if folders or options.dejarun in (RECORD, MISSING):
        _pin_hash_seed(early_config)
    if folders or requests or options.dejarun in (RECORD, MISSING):
        from dejarun._pytest_plugin import outside_tests

        tapes = ([], []) if options.dejarun == RECORD else (folders, requests)
        outside_tests.prepare(*tapes, os.path.realpath(early_config.rootpath))
    seal = _seal_imports(early_config, files, bool(folders)) if options.dejarun != RECORD and _HAS_WRAPPERS else None
    refusals: list[str] = []
    try:
        with seal.raised() if seal else nullcontext(refusals) as refusals:
            yield
    finally:
        if refusals:
            raise pytest.UsageError(refusals[0]) from None


def _requests_of(file: Path) -> list[Path]:
    """The tapes of requests that a test file may name, going by its text."""
    if REQUEST.encode() not in (source := source_of(file)):
        return []
    named = re.findall(rb"""["']([^"'\n]+\.tape)["']""", source)
    return [*(file.parent / os.fsdecode(name) for name in named), *(file.parent / FOLDER).glob("*.tape")]


def _seal_imports(config: pytest.Config, files: list[Path], has_tapes: bool) -> Any:
    """The plugin that does so, if marked tests are going to be replayed."""
    start, ignored = config.invocation_params.dir, config.known_args_namespace.ignore or ()
    named = [start / word.partition("::")[0] for word in config.known_args_namespace.file_or_dir]
    tests = [file for file in files if file in named or any(map(file.match, config.getini("python_files")))]
    tests = [file for file in tests if not any(file.is_relative_to(start / each) for each in ignored)]
    if has_tapes or any(b"mark.dejarun" in source_of(file) for file in tests):
        from dejarun._pytest_plugin import needs

        marked, unmarked = needs.sort(config, tests)
        if marked:
            from dejarun._pytest_plugin.imports import ImportSeal

            seal = ImportSeal(os.path.realpath(config.rootpath), marked, needs.imported_by(unmarked, config.rootpath))
            config.pluginmanager.register(seal, "dejarun-imports")
            return seal
    return None


def _files_to_collect(config: pytest.Config) -> list[Path]:
    start = config.invocation_params.dir
    given = [start / word.partition("::")[0] for word in config.known_args_namespace.file_or_dir]
    named = [path for path in given if os.path.exists(path)]
    if not named and start == config.rootpath:
        named = [start / word for word in config.getini("testpaths") if os.path.exists(start / word)]
    return [file for path in named or [start] for file in (python_files(path) if path.is_dir() else [path])]


def _pin_hash_seed(config: pytest.Config) -> None:
    """The order of a set of strings is fixed when Python starts, so start again, if pytest is all that there is."""
    main = Path(getattr(sys.modules["__main__"], "__file__", None) or "")
    is_pytest = main.name in ("pytest", "py.test") or main.parts[-2:] == ("pytest", "__main__.py")
    is_nested = list(config.invocation_params.args) != sys.argv[1:]  # `pytest.main`, called by a test
    is_watched = not sys.modules.keys().isdisjoint(("pydevd", "dejarun._engine.context", "conftest"))
    if is_pytest and not (is_nested or is_watched or os.environ.get("PYTHONHASHSEED") or sys.flags.ignore_environment):
        sys.stdout.flush()
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], os.environ | {"PYTHONHASHSEED": "0"})


def pytest_configure(config: pytest.Config) -> None:
    if (changes := update_changes(config)) and not is_updating(config):
        raise pytest.UsageError(f"--dejarun-{next(iter(changes))} is for an update. Add --dejarun=update.")
    if len(changes) > 1:
        raise pytest.UsageError("--dejarun-loose lets nothing go live, so it conflicts with --dejarun-allow. Keep one.")
    config.addinivalue_line(
        "markers",
        "dejarun(tape=None, **changes): replay this test from its tape, which `pytest --dejarun=record` makes",
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if file_path.suffix != ".tape":
        return None
    from dejarun._pytest_plugin import tape_files

    return tape_files.collect(file_path, parent)


if not _HAS_PATHS:
    del pytest_collect_file  # pytest 6 refuses a plugin whose hook takes `file_path`


@pytest.hookimpl(tryfirst=True)  # before any test is deselected
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    if (tape_files := sys.modules.get(f"{__name__}.tape_files")) is not None:
        items[:] = tape_files.without_claimed(items)


def pytest_collection_finish(session: pytest.Session) -> None:
    if any(map(is_taped, session.items)):
        if sys.platform == "win32":
            raise pytest.UsageError("dejarun: tests on tapes need Linux or macOS. On Windows, run them in WSL.")
        if not (_HAS_WRAPPERS and _HAS_PATHS):
            raise pytest.UsageError(
                "dejarun: tests on tapes need pytest 7 and pluggy 1.2, or later. Run: pip install -U pytest pluggy"
            )
        from dejarun._pytest_plugin import hooks

        if not session.config.pluginmanager.is_registered(hooks):
            session.config.pluginmanager.register(hooks, "dejarun-taping")
        session.config.stash[hooks.FIXTURES] = hooks.WideFixtures(session)
    if (outside_tests := sys.modules.get(f"{__name__}.outside_tests")) is not None:
        outside_tests.keys.offered = False


def _said(report: Any) -> list[str]:
    """What a marked test or a tape file has to say."""
    properties = report.user_properties if getattr(report, "when", None) == "call" else ()
    return [*getattr(report, "dejarun_said", ()), *(text for name, text in properties if name == "dejarun")]


def pytest_terminal_summary(terminalreporter: pytest.TerminalReporter) -> None:
    reports = (report for reports in terminalreporter.stats.values() for report in reports)
    said = [(report.nodeid, text) for report in reports for text in _said(report)]
    if said:
        terminalreporter.section("dejarun")
        for test, text in said:
            terminalreporter.line(f"{test}: {text}")


@pytest.fixture
def dejarun_tape(request: pytest.FixtureRequest) -> TapeSoFar:
    """What this test has done so far, as a tape: `.steps`, `.decisions`. It implies `@pytest.mark.dejarun`."""
    from dejarun._pytest_plugin import hooks

    if (test := request.node.stash.get(hooks.TEST, None)) is None or not test.is_readable:
        pytest.fail("dejarun_tape must be an argument of the test, or of one of its fixtures.", pytrace=False)
    return test.so_far  # type: ignore[no-any-return]


@pytest.fixture
def dejarun_request(request: pytest.FixtureRequest) -> ReplayedRequest:
    """The request on the tape that the test's marker names, handled again: `.status`, `.response`, `.steps`."""
    from dejarun._pytest_plugin import hooks

    if (test := request.node.stash.get(hooks.TEST, None)) is None or test.request is None:
        pytest.fail("dejarun_request must be an argument of the test, or of one of its fixtures.", pytrace=False)
    return test.request.replayed  # type: ignore[no-any-return]
