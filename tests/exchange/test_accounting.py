"""An import keeps each message and part, names where it is, or refuses the file."""

import json
import random

import pytest
from support import transcript_layouts as layouts
from support.transcript_layouts import WORDS, said

from dejarun._errors import DejarunError
from dejarun._formats.read import importing

PLANTED = "planted"
PLANTS = [
    {"type": "text", "text": PLANTED},
    {"type": "hologram", "text": PLANTED},
    {"type": "hologram", "beam": f"the {PLANTED} words"},
    {"type": "scan_call", "content": PLANTED},
    {"type": "reasoning", "text": "Hm.", "summary": [{"text": PLANTED}]},
    {"role": "critic", "content": PLANTED},
    {"role": "user", "content": PLANTED},
    {"role": "assistant", "content": "Yes.", "parts": [PLANTED]},
    {"from": "function_call", "value": PLANTED},
    {"type": "user", "message": {"role": "user", "content": [{"type": "hologram", "beam": PLANTED}]}},
    {"type": "assistant", "message": {"role": "assistant", "content": [{"type": "hologram", "beam": PLANTED}]}},
    {"type": "response_item", "payload": {"type": "hologram", "input": PLANTED}},
    {"type": "event_msg", "payload": {"type": "agent_message", "message": PLANTED}},
    {"source": "agent", "message": [{"type": "hologram", "beam": f"the {PLANTED} words"}]},
]


def lists_in(node):
    if isinstance(node, list) and all(isinstance(item, dict) for item in node):
        yield node
    for item in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from lists_in(item)


@pytest.mark.parametrize("layout", layouts.ALL)
def test_nothing_that_is_planted_is_lost_in_silence(tmp_path, layout):
    chance, file, outcomes = random.Random(layout), tmp_path / "source.json", []
    for _ in range(80):
        source = json.loads(json.dumps(layouts.ALL[layout](**WORDS)))
        place = chance.choice(list(lists_in(source)))
        place.insert(chance.randint(0, len(place)), chance.choice(PLANTS))
        file.write_text(json.dumps(source))
        try:
            runs = importing.read(str(file))
        except DejarunError:
            outcomes.append("refused")
            continue
        is_kept = PLANTED in repr([list(run.records(0)) for run in runs])
        assert is_kept or runs[0].left_out, json.dumps(source)
        outcomes.append("kept" if is_kept else "named")
    assert "kept" in outcomes


def test_what_is_left_out_is_named_in_the_output_the_json_and_the_header(importer):
    source = [*layouts.claude_code(**WORDS), {"type": "hologram"}, {"type": "hologram"}]
    named = [{"place": "$[hologram]", "count": 2, "first": "$[6]", "shared": True}]
    assert importer.one(source).header["imported"]["left_out"] == named
    assert "Not imported: 2 items at $[hologram], first $[6]." in importer.said
    report = json.loads(importer.run("import", "source", "--json")[1])
    assert report["left_out"] == report["tapes"][0]["left_out"] == named


def test_each_run_names_only_its_own(importer):
    chat = layouts.sharegpt(**WORDS)
    whole, partial = importer.all([chat, chat | {"rejected": {"value": "Eight."}}])
    assert whole.header["imported"]["left_out"] == []
    assert [each["first"] for each in partial.header["imported"]["left_out"]] == ["$[1].rejected.value"]


def test_empty_steps_are_refused(importer):
    source = [said(0, "user", "Mugs?"), said(1, "assistant", [{"type": "hologram", "beam": "Seven."}])]
    assert "not understood: $[1].message.content[0].beam" in importer.refuses(source)


def test_a_source_is_not_said_to_lack_what_it_has(importer):
    importer.one(layouts.sharegpt(**WORDS) | {"stats": {"total_tokens": 80}})
    assert "It has no model names or times." in importer.said
    assert "Its token counts, as at $.stats.total_tokens, could not be matched" in importer.said
