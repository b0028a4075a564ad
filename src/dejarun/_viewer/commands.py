"""Works out which `dejarun replay` commands the page may offer for a tape."""

from dejarun._analysis import Step, Tape
from dejarun._fork.validate import can_be_set
from dejarun._providers.parts import Json
from dejarun._tape.header import can_replay


def offered_commands(tape: Tape) -> Json | None:
    """None if the command cannot replay the tape: it is a trace or a transcript, or one block of a program."""
    if not can_replay(tape.header) or tape.header.get("block"):
        return None
    own_model_calls = [step.n for step in tape.steps if step.kind == "model" and not step.in_child]
    return {
        "needs_program": "imported" in tape.header,
        "last_model_call": own_model_calls[-1] if own_model_calls else 0,
        "answer_files": list(map(_answer_file, tape.steps)),
    }


def _answer_file(step: Step) -> str | None:
    """A name for the file that would hold a step's new answer, if it can be given one."""
    return "answer.txt" if can_be_set(step, "text") else "rows.json" if can_be_set(step, []) else None
