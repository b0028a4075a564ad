"""Puts marked tests on their tapes. It is registered only when one has been collected."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Generator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import pytest

from dejarun._engine import callers, context
from dejarun._errors import DejarunError
from dejarun._pytest_plugin import outside_tests
from dejarun._pytest_plugin.names import is_taped
from dejarun._pytest_plugin.taped_test import TapedTest
from dejarun._pytest_plugin.wide_fixtures import WideFixtures as WideFixtures
from dejarun._pytest_plugin.wrapping import wrap
from dejarun._seal import bystanders

FIXTURES = pytest.StashKey[WideFixtures]()
TEST = pytest.StashKey[TapedTest]()
_PROBLEM = pytest.StashKey[str]()
_OUTCOME = pytest.StashKey[str]()
# pytest's own fixtures that call the project's `setup_module`, `setUpClass` and the like.
_CALL_THE_PROJECT = ("_xunit_", "_unittest_setUpClass_", "_unittest_setup_method_")
# Their fixtures reach nothing. They run the tests, or stand in for what a tape's own work needs.
_LEFT_ALONE = frozenset({
    "_pytest", "anyio", "dejarun", "pyfakefs", "pytest_asyncio", "pytest_cov", "pytest_freezegun", "pytest_freezer",
    "pytest_httpx", "pytest_mock", "pytest_recording", "pytest_trio", "pytest_vcr", "requests_mock", "respx",
    "time_machine", "xdist",
})  # fmt: skip


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    outside_tests.keys.offered = is_taped(item)
    bystanders.lingering &= is_taped(item)
    try:
        return (yield)
    finally:
        outside_tests.keys.offered = False
        if (test := item.stash.get(TEST, None)) is not None:
            del item.stash[TEST]
            if not test.finished:  # pytest was interrupted
                test.finish("skipped")


def pytest_runtest_setup(item: pytest.Item) -> None:
    """It runs after skip markers have had their say, and before any fixture."""
    if is_taped(item):
        item.stash[_OUTCOME] = "passed"
        try:
            test = item.stash[TEST] = TapedTest(item, item.config.stash[FIXTURES].token)
            bystanders.lingering = not (test.records or test.is_all_live)
            if not test.is_all_live:
                item.config.stash[FIXTURES].before(item)
            item.config.stash[FIXTURES].note_folders(test.run)
        except DejarunError as error:
            item.stash[_PROBLEM] = f"dejarun: {error}"
            raise pytest.fail.Exception(item.stash[_PROBLEM], pytrace=False) from None


@pytest.hookimpl(wrapper=True, tryfirst=True)  # before an async plugin turns the function into a plain one
def pytest_fixture_setup(fixturedef: Any, request: Any) -> Generator[None, object, object]:
    """A fixture of a wider scope runs for whichever test comes first, so it has tapes of its own. So has a plugin's."""
    item, function = request._pyfuncitem, fixturedef.func
    if (test := item.stash.get(TEST, None)) is not None and test.finished:
        test = None
    module = getattr(inspect.unwrap(function), "__globals__", {})
    file, package = module.get("__file__"), str(module.get("__name__")).partition(".")[0]
    is_own = (file and callers.owner_of(file) == callers.USER) or fixturedef.argname.startswith(_CALL_THE_PROJECT)
    is_a_plugins = not is_own and file and package not in _LEFT_ALONE
    if (is_own or is_a_plugins) if fixturedef.scope != "function" else (is_a_plugins and test is not None):
        _tape_wide_fixture(fixturedef, request, test)
    elif is_own and test is not None:
        fixturedef.func = test.wrap(function)
        _tape_finalizers(test, request)
    previous = context.enter(None)  # the test itself may have asked for it
    try:
        value = yield
        if fixturedef.argname == "tmp_path_factory":
            item.config.stash[FIXTURES].watch_folders(value)
        if test is not None and (is_a_plugins or fixturedef.scope != "function"):
            item.config.stash[FIXTURES].note_folders(test.run)
        if test is not None and fixturedef.argname == "tmp_path" and isinstance(value, Path):
            test.note_folder("tmp_path", value)
        return value
    finally:
        fixturedef.func = function
        context.enter(previous)


def _tape_wide_fixture(fixturedef: Any, request: Any, test: TapedTest | None) -> None:
    item, add = request._pyfuncitem, request.addfinalizer
    fixtures = item.config.stash[FIXTURES]
    if (instance := fixtures.begin(fixturedef, request, item, test is not None and test.is_all_live)) is None:
        return
    part = partial(fixtures.part, instance, item)

    def addfinalizer(finalizer: Callable[[], object]) -> None:
        add(wrap(finalizer, part) if instance.is_running else finalizer)

    fixturedef.func, request.addfinalizer = wrap(fixturedef.func, part), addfinalizer


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_teardown(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Wider fixtures are seen to after the test's own, and before pytest leaves their scope."""
    after = partial(item.config.stash[FIXTURES].after, item, nextitem)
    if (own := item.session._setupstate.stack.get(item)) is None:  # it was skipped
        after()
    else:
        own[0].insert(0, after)


@pytest.hookimpl(trylast=True)
def pytest_sessionfinish(session: pytest.Session) -> None:
    session.config.stash[FIXTURES].finish()


def _tape_finalizers(test: TapedTest, request: Any) -> None:
    add = request.addfinalizer

    def addfinalizer(finalizer: Callable[[], object]) -> None:
        test.has_teardown |= (is_own := context.here() is not None)
        add(test.wrap(finalizer) if is_own else finalizer)

    request.addfinalizer = addfinalizer


@pytest.hookimpl(wrapper=True, trylast=True)  # within pytest's own capturing
def pytest_runtest_call(item: Any) -> Generator[None]:
    if (test := item.stash.get(TEST, None)) is None:
        return (yield)
    if base := getattr(getattr(item.config, "_tmp_path_factory", None), "_basetemp", None):
        test.note_folder("basetemp", base)
    if "request" in getattr(item, "funcargs", ()):
        _tape_finalizers(test, item.funcargs["request"])
    # unittest, doctest and Hypothesis call the test in ways of their own, so there the whole call is taped.
    is_plain = isinstance(item, pytest.Function) and not hasattr(item.instance, "setUp")
    function = item.obj if is_plain and not hasattr(item.obj, "hypothesis") else None
    if function is not None:
        item.obj = test.wrap(function)
    test.is_running = True
    try:
        with test.inside() if function is None else nullcontext():
            return (yield)
    finally:
        test.is_running = False
        if function is not None:
            item.obj = function


@pytest.hookimpl(wrapper=True, tryfirst=True)  # it has the last word: neither xfail nor a skip excuses a divergence
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, pytest.TestReport]:
    report: pytest.TestReport = yield
    if _PROBLEM in item.stash:
        _fail(report, item.stash[_PROBLEM])
        del item.stash[_PROBLEM]
        report.when = "call"  # a failure of the test, and not an error around it
    elif (test := item.stash.get(TEST, None)) is not None and not test.finished:
        _judge(item, test, report)
    return report


def _judge(item: pytest.Item, test: TapedTest, report: pytest.TestReport) -> None:
    if report.when == "call" and report.failed and test.lacks_its_changes:
        report.outcome = "skipped"
        why = f"{'recorded' if test.records else 'run for its tape'}; its changes apply in a replay"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, why)
    elif not report.passed and not hasattr(report, "wasxfail"):
        item.stash[_OUTCOME] = report.outcome
    if test.is_running:  # this is the report of a subtest
        return
    went_well = item.stash[_OUTCOME] == "passed"
    if report.when == "call" and went_well:
        test.end_body()
    divergence = test.divergence
    if report.when == "teardown" or (report.when == "call" and not test.has_teardown):
        try:
            test.finish(item.stash[_OUTCOME])
        except DejarunError as error:
            _fail(report, f"dejarun: {error}")
        vars(report)["dejarun_said"] = test.said
        if went_well:  # else the steps that it never reached are no news
            divergence = test.divergence
    if divergence is not None and not test.is_reported:
        test.is_reported = True
        _fail(report, divergence)


def _fail(report: pytest.TestReport, text: str) -> None:
    report.outcome, report.longrepr = "failed", text
    vars(report).pop("wasxfail", None)
