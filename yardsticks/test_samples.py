"""Real recordings by other projects, through `import`, `show --json` and `export`. $SHARED names their folder."""

import json
import os
from pathlib import Path

import pytest
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from dejarun._cli import main

SAMPLES = Path(os.environ.get("SHARED") or Path(__file__).parents[2] / "shared").resolve() / "samples"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())
# Model calls and tool spans, as SOURCES.md counts them.
TRACES = {
    "traces/otlp-openinference-smolagents.json": (6, 0),
    "traces/tempo-adk-openllmetry.json": (2, 1),
    "traces/spans-genai-pydantic-ai.json": (2, 1),
    "traces/spans-genai-openai-agents.json": (8, 5),
    "traces/spans-openinference-openai-agents.json": (5, 4),
    "traces/langfuse-openai-agents.json": (2, 1),
    "traces/langfuse-pydantic-ai.json": (4, 3),
}
TRIALS = sorted(path.name for path in (SAMPLES / "trials").iterdir())


@pytest.fixture
def imported(tmp_path, capsys):
    """Import a file, and give each of its tapes with its steps."""

    def imported(file):
        assert main(["import", str(file), "-o", str(tmp_path / f"{file.name}.out")]) == 0
        tapes = []
        for tape in capsys.readouterr().out.splitlines():
            assert main(["show", tape, "--json"]) == 0
            tapes.append(json.loads(capsys.readouterr().out) | {"path": tape})
        return tapes

    return imported


def of_kind(tape, kind):
    return [step for step in tape["steps"] if step["kind"] == kind]


@pytest.mark.parametrize("name", EXPECTED)
def test_expected(imported, name):
    [tape] = imported(SAMPLES / name)
    models = of_kind(tape, "model")
    assert {
        "model_calls": len(models),
        "models": [step["model"] for step in models if step["model"]],
        "tool_calls": [[call["name"], call["arguments"]] for step in models for call in step["tool_calls"]],
        "final_text": models[-1]["text"],
    } == EXPECTED[name]


@pytest.mark.parametrize("name", TRACES)
def test_trace_counts(imported, name):
    [tape] = imported(SAMPLES / name)
    models, tools = of_kind(tape, "model"), [step for step in of_kind(tape, "tool") if not step["derived"]]
    assert (len(models), len(tools)) == TRACES[name]
    for step in models:
        assert step["model"] and step["messages"] and step["usage"]["input_tokens"] and step["usage"]["output_tokens"]
        assert step["text"] or step["tool_calls"]
    assert all(step["asked_by"] and step["result"] is not None for step in tools)


@pytest.mark.parametrize("name", TRIALS)
def test_trials(imported, name):
    records, tapes = json.loads((SAMPLES / "trials" / name).read_text()), imported(SAMPLES / "trials" / name)
    assert [tape["path"] for tape in tapes] == sorted(tape["path"] for tape in tapes)
    for record, tape in zip(records, tapes, strict=True):
        assert tape["labels"] == {key: str(record[key]) for key in ("task_id", "trial", "reward")}
        said = {
            role: [m["content"] or "" for m in record["traj"] if m["role"] == role] for role in ("assistant", "tool")
        }
        assert [step["text"] for step in of_kind(tape, "model")] == said["assistant"]
        assert [step["result"] for step in of_kind(tape, "tool")] == said["tool"]


@pytest.mark.parametrize("format", ["otlp", "jsonl"])
@pytest.mark.parametrize("name", [*EXPECTED, *TRACES, f"trials/{TRIALS[0]}"])
def test_export_then_import_keeps_every_step(imported, tmp_path, name, format):
    before, file = imported(SAMPLES / name)[0], tmp_path / "export"
    assert main(["export", before["path"], "--format", format, "-o", str(file)]) == 0
    if format == "otlp":
        json_format.Parse(file.read_text(), ExportTraceServiceRequest())
    [after] = imported(file)
    fields = (
        "n", "kind", "name", "inside", "error", "provider", "requested_model", "model", "params", "tools", "text",
        "reasoning", "tool_calls", "usage", "finish_reason", "messages", "arguments", "result", "derived",
    )  # fmt: skip
    for old, new in zip(before["steps"], after["steps"], strict=True):
        assert {key: new.get(key) for key in fields} == {key: old.get(key) for key in fields}
    assert after["labels"] == before["labels"]
