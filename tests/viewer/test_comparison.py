"""The rows of two runs side by side, against what `dejarun diff` prints."""

import random

from support.chats import import_chat
from support.comparisons import check_against_diff

from dejarun._viewer.comparison import comparison


def test_a_decision_that_one_run_lacks_stands_beside_what_the_other_did_instead(tmp_path):
    a = import_chat(tmp_path / "a.tape", ["lookup()", "refund()", "It is refunded, as you asked."])
    b = import_chat(tmp_path / "b.tape", ["Which order do you mean?", "lookup()", "refund()"])
    rows = [(row["a"], row["b"], row["mark"], row["elsewhere"]) for row in comparison(a, b, "decision", ())["rows"]]
    assert rows == [
        (1, 1, "first", None),
        (None, 2, "same", 1),
        (2, 3, "same", None),
        (3, 4, "same", None),
        (4, 5, "same", None),
        (5, None, "change", None),
    ]


def test_the_rows_of_any_two_runs_agree_with_the_diff(tmp_path):
    choices = ["lookup()", "lookup(1)", "refund(1)", "refund(2)", "Which order is it?", "What is its number?", "YES"]
    draw = random.Random(7)
    tapes = [import_chat(tmp_path / f"{n}.tape", draw.choices(choices, k=draw.randint(1, 7))) for n in range(10)]
    for a in tapes:
        for b in tapes:
            check_against_diff(a, b)
