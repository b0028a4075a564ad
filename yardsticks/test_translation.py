"""Every model request in the sample cassettes is translated for every target, or refused by name."""

import os
from pathlib import Path

import pytest
from support.provider_types import check_request

from dejarun._analysis import ModelStep, Tape
from dejarun._cli import main
from dejarun._providers import reading, translation

CASSETTES = Path(os.environ.get("SHARED") or Path(__file__).parents[2] / "shared") / "samples" / "cassettes"
TARGETS = ("openai-chat:m", "openai-responses:m", "anthropic:m", "gemini:m", "bedrock:m", "ollama:m")
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK")
ENVIRONMENT = dict.fromkeys(KEYS, "none") | {"AWS_REGION": "us-east-1"}
# What is refused, by cassette. A pair limits it to one target.
REFUSED = {
    "anthropic-stream-thinking-search.yaml": ["the web_search_20250305 tool"],
    "mixed-providers.yaml": ["the tool_search_tool_bm25_20251119 tool"],
    ("mistral-stream-tool.yaml", "ollama"): ["a tool choice that forces a call"],
}


def calls_in(messages):
    return [(call["name"], call["arguments"]) for message in messages for call in message.get("tool_calls", ())]


@pytest.mark.parametrize("name", sorted(path.name for path in CASSETTES.iterdir()))
def test_a_request_is_translated_or_refused_by_name(name, tmp_path, capsys):
    assert main(["import", str(CASSETTES / name), "-o", str(tmp_path / "out")]) == 0
    steps = [step for step in Tape(capsys.readouterr().out.strip()).steps if isinstance(step, ModelStep)]
    assert steps
    for target in map(translation.parse, TARGETS):
        refused = set()
        for step in steps:
            try:
                asking = translation.translate(step.request, target, ENVIRONMENT)
            except translation.Untranslatable as error:
                refused.add(error.what)
                continue
            check_request(target.format, asking.body)
            sent = reading.read_prompt(asking.url, asking.body, target.format)
            assert calls_in(sent.messages) == calls_in(step.messages)
            assert {tool["name"] for tool in sent.tools} >= {tool["name"] for tool in step.tools}
            texts = "\n".join(message["content"] for message in sent.messages)
            assert all(m["content"].strip() in texts for m in step.messages if m["role"] != "tool")
            assert [m["role"] for m in sent.messages].count("tool") == len(calls_in(step.messages))
        assert refused == {*REFUSED.get(name, ()), *REFUSED.get((name, target.prefix), ())}, target
