import json

import dejarun
from dejarun._viewer.comparison import comparison


def imported(project, name, turns):
    chat = []
    for n, turn in enumerate(turns):
        if turn.endswith("()"):
            call = {"id": f"c{n}", "function": {"name": turn[:-2], "arguments": "{}"}}
            chat += [{"role": "assistant", "tool_calls": [call]}]
            chat += [{"role": "tool", "tool_call_id": call["id"], "content": "done"}]
        else:
            chat += [{"role": "user", "content": "Well?"}, {"role": "assistant", "content": turn}]
    project.write("chat.json", json.dumps([{"role": "user", "content": "Hello"}, *chat]))
    assert project.dejarun("import", "chat.json", "-o", name).code == 0
    return dejarun.open(project.path / name)


def test_two_unrelated_answers_are_not_shown_as_one_that_moved(project):
    a = imported(project, "a.tape", ["lookup()", "refund()", "It is refunded."])
    b = imported(project, "b.tape", ["Which order?", "lookup()", "refund()"])
    rows = [(row["a"], row["b"]) for row in comparison(a, b, "decision", ())["rows"]]
    assert rows == [(None, 1), (1, 2), (2, 3), (3, 4), (4, 5), (5, None)]
