"""Decides which tests are quick. A quick test is one that ends up with none of `MARKERS`.

A test gets a marker from its own decorator, its file's `pytestmark`, a fixture that it uses, or `BY_NAME`.
"""

import re
from fnmatch import fnmatchcase
from pathlib import Path

TESTS = Path(__file__).parents[1]
MARKERS = ("frameworks", "servers", "browser", "docs", "slow")
BY_FIXTURE = {"postgres": "servers", "redis_server": "servers", "seaweed": "servers", "chromium": "browser"}
# A server that lasts for the session. Its tests go to one worker, so that it starts once.
SHARED_SERVERS = ("postgres", "seaweed", "s3")

# "FILE" or "FILE::TEST[CASE]", below tests/. Only `*` is special.
BY_NAME = {
    "browser": ["viewer/test_effects.py", "viewer/test_export.py", "viewer/test_pages.py", "viewer/test_story.py"],
    "docs": ["test_docs.py", "test_tutorial.py"],
    "servers": [
        "archive/test_store.py",
        "archive/test_uploading.py",
        "boundaries/test_postgres_*.py",
        "boundaries/test_redis.py",
        "service/test_example.py",
        "service/test_shared_clients.py",
    ],
    "frameworks": [
        "boundaries/test_http_connections.py::test_the_peer_and_the_time_out_of_a_response",
        "boundaries/test_http_forks.py",
        "boundaries/test_sqlite.py::test_under_a_library",
        "boundaries/test_tools.py::test_mcp_over_stdio",
        "engine/test_fork_servers.py::test_one_mcp_tool_*",
        "exchange/test_export.py",
        "experiments/test_cluster.py",
        "reading/test_composed_replies.py",
        "service/test_apps.py",
        "service/test_background_work.py",
        "service/test_faults.py",
        "service/test_functions.py::test_an_mcp_session_*",
        "service/test_functions.py::test_only_failures_*",
        "test_agents.py",
        "test_debugger.py::test_debugpy_under_the_seal",
        "test_debugger.py::test_error_in_a_service_*",
        "test_pytest_plugin.py::test_a_pool_outlives_*",
        "test_pytest_plugin.py::test_sdk_tests_replay_*",
        "test_seal_drivers.py",
    ],
    "slow": [
        "archive/test_scrubbing.py::test_a_text_is_found_and_replaced_in_any_wrapping",
        "archive/test_signing.py::test_no_damage_and_no_forgery_verifies",
        "archive/test_signing.py::test_the_setting_signs_every_kind_of_tape",
        "boundaries/test_http.py::test_every_route_of_the_sdk",
        "engine/test_fork_servers.py::test_the_provider_runs_no_tool_*",
        "engine/test_forks.py::test_allow_runs_a_changed_tool_*",
        "engine/test_forks.py::test_from_replays_the_steps_before",
        "engine/test_order.py::test_a_race_with_no_lock_*",
        "experiments/test_suite.py::test_a_production_failure_becomes_*",
        "experiments/test_suite.py::test_changes_are_grouped_*",
        "experiments/test_suite.py::test_max_calls_is_obeyed_*",
        "test_debugger.py::test_a_derived_step_stops_at_the_next",
        "test_debugger.py::test_a_pause_fires_no_new_timeout_*",
        "test_debugger.py::test_moves_along_the_tape_*",
        "engine/test_forks.py::test_a_concurrent_fork_*",
        "engine/test_forks.py::test_a_tool_that_is_a_branch_*",
        "engine/test_forks.py::test_allow_model_asks_*",
        "engine/test_forks.py::test_recorded_tool_calls_*",
        "engine/test_forks.py::test_reorder_exposes_*",
        "engine/test_forks.py::test_the_flag_that_a_stop_offers_*",
        "experiments/test_statistics.py::test_a_drop_*",
        "experiments/test_statistics.py::test_an_unchanged_model_*",
        "experiments/test_suite.py::test_a_baseline_tells_*",
        "experiments/test_suite.py::test_a_broken_tape_*",
        "experiments/test_warm.py::test_a_tape_that_hangs_*",
        "launch/test_record.py::test_the_demo",
        "test_debugger.py::test_it_combines_with_changes_*",
        "test_pytest_plugin.py::test_a_divergence_advises_*",
        "test_pytest_plugin.py::test_changes_and_a_production_failure",
    ],
}
_FILE_MARKER = re.compile(rf"^pytestmark = .*\bmark\.({'|'.join(MARKERS)})\b", re.MULTILINE)


def matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern.replace("[", "[[]"))


def _listed(*names: str) -> set[str]:
    return {
        marker for marker, patterns in BY_NAME.items() if any(matches(name, one) for name in names for one in patterns)
    }


def is_quick_file(path: Path) -> bool:
    """False if every test in the file has a marker. It is not imported to find out: its libraries may be missing."""
    return not (_listed(path.relative_to(TESTS).as_posix()) or _FILE_MARKER.search(path.read_text()))


def markers_for(items) -> list[set[str]]:
    """The markers of each test. Of the cases of a test that starts programs, only the first unmarked one is quick."""
    found, has_quick_case = [], set()
    for item in items:
        file = item.path.relative_to(TESTS).as_posix()
        markers = {mark.name for mark in item.iter_markers() if mark.name in MARKERS}
        markers |= _listed(file, f"{file}::{item.originalname}", f"{file}::{item.name}")
        markers |= {BY_FIXTURE[name] for name in item.fixturenames if name in BY_FIXTURE}
        if not markers and "project" in item.fixturenames:
            if (file, item.originalname) in has_quick_case:
                markers.add("slow")
            has_quick_case.add((file, item.originalname))
        found.append(markers)
    return found
