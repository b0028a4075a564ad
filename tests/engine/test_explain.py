"""A difference is always visible: never two equal lines, and never raw pickle."""

import pickle
import random

import pytest

from dejarun._engine.replay.difference_text import describe_differences
from dejarun._kinds.comparing import differences


def sides(recorded, now):
    text = "\n".join(describe_differences([*differences({"value": recorded}, {"value": now})]))
    before, _, after = text.partition("recorded ")[2].partition(" now ")
    return before.strip(), after.strip()


def as_matched(data):
    return data.decode(errors="surrogateescape")


def test_one_changed_character_shows_wherever_it_is():
    rng = random.Random(13)
    for _ in range(200):
        text = "".join(rng.choices("ab" * rng.choice([1, 300]) + " ", k=rng.randrange(1, 1500)))
        at = rng.randrange(len(text))
        wrap = rng.choice([str, lambda inner: [[inner]]])
        before, after = sides(wrap(text), wrap(text[:at] + "Z" + text[at + 1 :]))
        assert "Z" in after and "Z" not in before


@pytest.mark.parametrize(("recorded", "now", "shown"), [("é", "e\u0301", r"\u0301"), ("a b", "a\xa0b", r"\u00a0")])
def test_text_that_only_looks_alike_is_spelled_out(recorded, now, shown):
    assert shown in sides(recorded, now)[1]


def test_a_pickle_is_shown_by_what_it_holds():
    before, after = sides(
        *(as_matched(pickle.dumps({"tags": ["receipt", name], "at": 1.5})) for name in ("add", "cut"))
    )
    assert before == "\"a pickle of 'tags' 'receipt' 'add' 'at' 1.5\""
    assert after == before.replace("add", "cut")


def test_other_binary_data_is_shown_as_words_and_hexadecimal():
    assert sides(as_matched(b"\x89\0name\1"), as_matched(b"\x89\0name\2")) == ('"8900 name 01"', '"8900 name 02"')


def test_not_a_number_is_no_difference(project):
    source = "import dejarun\n@dejarun.tool\ndef mean(): return {'mean': float('nan'), 'rows': 0}\nmean()"
    project.record(source)
    assert project.replay().code == 0
    project.write("agent.py", source.replace("0", "1"))
    said = project.replay().stderr
    assert "$.result.rows" in said and "NaN" not in said
