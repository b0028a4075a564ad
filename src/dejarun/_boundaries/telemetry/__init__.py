"""Keeps telemetry out of a run: traces, metrics and error reports are not the program's behaviour.

What a telemetry library sends depends on timers and batches. So its sending is no step, its threads belong to no lane,
and its locks are not ordered. A recording lets it all through. A replay or a fork gives it to `Sink`, which sends
nothing. What such a library *fetches* for the program, as a prompt or a feature flag, is taped like any other call.
"""

import re
import sys
from types import FrameType, ModuleType
from typing import Any

from dejarun._engine import callers, context
from dejarun._engine.seam import Call, Crossing, Lane, diversions

# Modules that only gather and send. Instrumentation is left out, since the program's own calls pass through it.
_SENDERS = (
    "opentelemetry.sdk._shared_internal", "opentelemetry.sdk.trace.export", "opentelemetry.sdk.metrics",
    "opentelemetry.sdk._logs", "opentelemetry.exporter.", "azure.monitor.opentelemetry.exporter",
    "logfire._internal.exporters", "sentry_sdk.transport", "sentry_sdk.worker", "sentry_sdk.sessions",
    "sentry_sdk.monitor", "sentry_sdk.profiler", "sentry_sdk._batcher", "sentry_sdk._log_batcher",
    "sentry_sdk._metrics_batcher", "sentry_sdk._span_batcher", "langfuse._task_manager", "langfuse.task_manager",
    "langsmith._internal._background_thread", "agents.tracing.processors", "posthog.consumer",
    "segment.analytics.consumer", "amplitude.worker", "datadog.dogstatsd",
    "statsd.client", "ddtrace.internal.writer", "ddtrace.internal.periodic", "ddtrace.internal.telemetry",
    "ddtrace.llmobs._writer", "elasticapm.transport", "bugsnag.delivery", "opik.message_processing",
    "mlflow.tracing.export", "mlflow.telemetry", "weave.trace_server_bindings.async_batch_processor",
)  # fmt: skip
# Modules that also fetch, and the paths to which they send.
_CLIENTS = {
    "langsmith.client": r"/(runs(/batch|/multipart|/[0-9a-f-]{36})?|feedback)",
    "langsmith.async_client": r"/(runs(/[0-9a-f-]{36})?|feedback)",
    "langfuse._utils.request": r"/api/public/(ingestion|scores)",
    "langfuse.request": r"/api/public/ingestion",
    "mixpanel": r"/(track|engage|groups)",
    "posthog.request": r"/(batch|capture|i/v\d+/[\w/]+)/?",
}
# Modules that make the queues and locks which the senders share with the program.
_KEEPERS = (*_SENDERS, "langsmith.client", "langsmith._internal", "langfuse._client.resource_manager", "posthog.client")
LIBRARIES = sorted(
    {module.partition(".")[0] for module in (*_KEEPERS, *_CLIENTS)} - {"opentelemetry"} | {"opentelemetry.trace"}
)
_LOCAL_KINDS = ("file", "process", "tool", "call", "input", "note", "machine", "wait")
_RULES = 2  # on earlier tapes telemetry is steps like any other


def install(module: ModuleType) -> None:
    """Called for each library that has senders. Until then, nothing is looked at."""
    if _divert not in diversions:
        diversions.append(_divert)


def _applies(lane: Lane) -> bool:
    return _divert in diversions and (lane.run.rules >= _RULES or lane.run.imported)


def lane_for_thread(starter: Lane, target: Any) -> Lane | None:
    """The lane that a new thread is a child of, given its function or itself. A recording's sender has none."""
    module = sys.modules.get(str(getattr(target, "__module__", ""))) if _applies(starter) else None
    if module is None or not module.__name__.startswith(_SENDERS):
        return starter
    if callers.owner_of(getattr(module, "__file__", None) or "") != callers.LIBRARY:  # the project's own `agents`, say
        return starter
    return None if not starter.run.replaying else _aside(starter)


def is_making_a_lock(lane: Lane) -> bool:
    """Whether the lock that is being made is a telemetry library's."""
    if not _applies(lane):
        return False
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and callers.owner(frame) < callers.LIBRARY:
        frame = frame.f_back
    is_library = frame is not None and callers.owner(frame) == callers.LIBRARY
    return frame is not None and is_library and frame.f_globals.get("__name__", "").startswith(_KEEPERS)


def _divert(lane: Lane, call: Call) -> Crossing | None:
    """Take a call off the tape if it is telemetry that is sent from one of the program's own lanes, as by a flush."""
    if call.kind in _LOCAL_KINDS or not _applies(lane) or not _is_sending(call):
        return None
    aside = _aside(lane)
    return aside.run.begin(aside, call)


def _is_sending(call: Call) -> bool:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and (owner := callers.owner(frame)) != callers.USER:
        module = frame.f_globals.get("__name__", "") if owner == callers.LIBRARY else ""
        if module.startswith(_SENDERS):
            return True
        if module in _CLIENTS and call.kind == "http" and call.request["method"] != "GET":
            return re.search(f"{_CLIENTS[module]}$", call.request["url"].partition("?")[0]) is not None
        frame = frame.f_back
    return False


def _aside(lane: Lane) -> Lane:
    with context.passthrough():
        from dejarun._boundaries.telemetry.aside import Sink, Untaped

    run = lane.run.set_up()
    return run.state(Untaped).root if not run.replaying else run.state(Sink).root
