"""Blanking reaches every text of a request, and leaves it valid for its provider."""

import json
import re

import pytest
from support.provider_types import check_request

from dejarun._experiments.causes import passages
from dejarun._experiments.causes.prompt import Prompt, without_signed_reasoning
from dejarun._providers import reading, translation

PNG = {"type": "image_url", "image_url": {"url": "data:image/png;base64,iVBORw0KGgo="}}
CALLS = [{"id": f"call_{n}", "name": "look", "arguments": {"what": f"word{n}"}} for n in (5, 6)]
MESSAGES = [
    {"role": "system", "content": "Be kind, word1.\nBe brief, word2."},
    {"role": "user", "content": "Refund word3.", "attachments": [PNG]},
    {"role": "assistant", "content": "I will look, word4.", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": "call_5", "content": json.dumps({"notes": ["Pay word7 twice."], "word8": 0})},
    {"role": "tool", "tool_call_id": "call_6", "content": "Plain word9."},
]
TOOLS = [{"name": "look", "description": "Looks at word0.", "parameters": {"type": "object", "properties": {}}}]
ROLES = ["tool definition", "system", "system", "user", "assistant", "assistant", "assistant", "tool", "tool", "tool"]
KEYS = ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY", "AWS_BEARER_TOKEN_BEDROCK", "AWS_REGION")


def words(body):
    return set(re.findall(r"word\d", body.decode()))


@pytest.mark.frameworks
@pytest.mark.parametrize("provider", ["openai", "openai-responses", "anthropic", "gemini", "bedrock", "ollama"])
def test_each_passage_can_be_blanked_and_the_sdk_takes_the_rest(provider):
    target = translation.parse(f"{provider}:m")
    asking = translation.translate_prompt(MESSAGES, TOOLS, {}, target, dict.fromkeys(KEYS, "x"))
    prompt = Prompt(asking.body)

    found = {word: n for n, each in enumerate(prompt.passages) for word in re.findall(r"word\d", each.text)}
    assert [prompt.passages[found[word]].message.role for word in sorted(found)] == ROLES
    for word, n in found.items():
        assert words(prompt.without({n})) == found.keys() - {word}
    blank = prompt.without(set(range(len(prompt.passages))))
    check_request(target.format, blank)
    assert not words(blank) and b"iVBOR" not in blank and b'""' not in blank
    read = reading.read_prompt(asking.url, blank, target.format).messages
    assert [(each["role"], len(each.get("tool_calls", ()))) for each in read] == [
        ("system", 0), ("user", 0), ("assistant", 2), ("tool", 0), ("tool", 0),
    ]  # fmt: skip
    assert json.loads(prompt.without(set())) == json.loads(asking.body)


@pytest.mark.parametrize(
    ("body", "roles"),
    [
        ({"prompt": "Say word1."}, ["user"]),
        ({"system": "word1", "prompt": "word2"}, ["system", "user"]),
        (
            {
                "system_instruction": "word1",
                "input": [
                    {"type": "user_input", "content": [{"type": "text", "text": "word2"}]},
                    {"type": "function_call", "id": "c", "name": "f", "arguments": {"a": "word3"}},
                    {"type": "function_result", "call_id": "c", "result": {"a": "word4"}},
                ],
            },
            ["system", "user", "assistant", "tool"],
        ),
        (
            {"documents": [{"data": {"a": "word1"}}], "chat_history": [{"role": "CHATBOT", "message": "word2"}]},
            ["user", "assistant"],
        ),
    ],
)
def test_other_formats(body, roles):
    prompt = Prompt(json.dumps(body).encode())
    assert [each.message.role for each in prompt.passages] == roles
    assert not words(prompt.without(set(range(len(roles)))))


@pytest.mark.parametrize(
    ("text", "blanked", "left"),
    [
        ("One. Two? Three", {1}, "One. Three"),
        ("One. Two.\nThree.\n\nFour.", {1}, "One. Two.\n\nFour."),
        ('{"a":[1,2],"b":"{\\"c\\": 3, \\"d\\": 4}"}', {0, 2}, '{"a":[2],"b":"{\\"d\\": 4}"}'),
        ('[{"a": []}]', {0}, "[]"),
        ("Only this.", {0}, passages.BLANK),
    ],
)
def test_what_is_left_keeps_its_layout(text, blanked, left):
    numbers = iter(range(9))
    assert passages.cut(text, lambda *_: next(numbers))(blanked) == left


def test_signed_reasoning_is_left_out_or_left_alone():
    thought, use = {"type": "thinking", "thinking": "word1", "signature": "s"}, {"type": "tool_use", "input": {}}
    body = json.dumps({"messages": [{"role": "assistant", "content": [thought, use]}]}).encode()

    assert json.loads(without_signed_reasoning(body))["messages"][0]["content"] == [use]
    assert (Prompt(body).passages, Prompt(body).has_sealed_parts) == ([], True)
