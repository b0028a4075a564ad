"""Telemetry is sent by a recording, is on no tape, and is not sent by a replay or a fork."""

import pytest

pytestmark = pytest.mark.frameworks

ASK = """
import os, sys, urllib.request
from openai import OpenAI
WORLD = os.environ["WORLD_URL"]
def ask():
    reply = OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": "Hello"}])
    return reply.choices[0].message.content
"""
OTLP = """
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider, export
provider, exporter = TracerProvider(), OTLPSpanExporter(WORLD + "/v1/traces")
provider.add_span_processor(export.{})
with provider.get_tracer("shop").start_as_current_span("first name") as span:
    print(ask(), span.get_span_context().trace_id)
"""
PROGRAMS = {
    "batches": ("/v1/traces", OTLP.format("BatchSpanProcessor(exporter, schedule_delay_millis=5)")),
    "at once": ("/v1/traces", OTLP.format("SimpleSpanProcessor(exporter)")),
    "sentry": (
        "/api/1/envelope/",
        """
import sentry_sdk, threading
sentry_sdk.init(WORLD.replace("//", "//key@") + "/1", traces_sample_rate=1, auto_enabling_integrations=False)
thread = threading.Thread(target=lambda: print(ask()))
thread.start(), thread.join()
sentry_sdk.capture_message("first name")
""",
    ),
    "langsmith": (
        "/runs/multipart",
        """
os.environ.update(LANGSMITH_TRACING="true", LANGSMITH_ENDPOINT=WORLD, LANGSMITH_API_KEY="none")
os.environ.update(LANGCHAIN_TRACING_V2="true")
import langsmith
print(langsmith.traceable(name="first name")(ask)())
""",
    ),
    "langfuse": (
        "/api/public/otel/v1/traces",
        """
import langfuse
client = langfuse.Langfuse(public_key="pk", secret_key="sk", base_url=WORLD)
print(langfuse.observe(name="first name")(ask)())
client.flush()
""",
    ),
}


@pytest.mark.parametrize("library", PROGRAMS)
def test_telemetry_is_neither_compared_nor_sent(project, world, library):
    path, source = PROGRAMS[library]
    sent = []
    world.route(path)(lambda request: sent.append(request) or {})
    world.route("/info")(lambda request: {"batch_ingest_config": None})
    recorded = project.record(ASK + source, env={"OTEL_SDK_DISABLED": "false"})
    assert recorded.code == 0 and sent, recorded.stderr
    assert [step["kind"] for step in project.show()["steps"] if step["kind"] in ("http", "model")] == ["model"]

    sent.clear()
    project.write("agent.py", ASK + source.replace("first name", "another name"))
    replayed = project.replay()
    assert (replayed.stdout, replayed.report["verdict"]) == (recorded.stdout, "reproduced"), replayed.stderr
    assert "Traceback" not in replayed.stderr and "refused" not in replayed.stderr
    forked = project.replay("--live", "all", env=project.live_env)
    assert forked.code == 0, forked.stderr
    assert [call["kind"] for call in forked.report["live"] if call["kind"] in ("http", "model")] == ["model"]
    assert sent == []


def test_what_a_telemetry_library_fetches_is_a_step(roundtrip, project, world):
    prompt = {"type": "text", "name": "p", "version": 1, "config": {}, "labels": [], "tags": [], "prompt": "Be brief."}
    world.route("/api/public/v2/prompts/p")(lambda request: prompt)
    source = """
        import langfuse, os
        client = langfuse.Langfuse(public_key="pk", secret_key="sk", base_url=os.environ["WORLD_URL"])
        print(client.get_prompt("p").prompt)
    """
    assert roundtrip(source)[0].stdout == "Be brief.\n"
    assert [step["kind"] for step in project.show()["steps"]] == ["http"]
