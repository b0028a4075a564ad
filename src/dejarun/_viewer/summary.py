"""A run for someone who did not write the agent: what was asked, what was done, and what the record is worth."""

from dejarun._analysis import Tape, labels
from dejarun._analysis.effects import effects
from dejarun._analysis.effects.asked import asked
from dejarun._analysis.jsonable import jsonable
from dejarun._analysis.summary import usage_of
from dejarun._errors import TapeError
from dejarun._providers.parts import Json, as_text, listed, mapping
from dejarun._tape import signing
from dejarun._tape.records import STAND_IN


def summary(tape: Tape) -> Json:
    answer = next((each for each in reversed(tape.decisions) if each.text.strip()), None)
    return {
        "asked": [turn._asdict() for turn in asked(tape)],
        "answer": answer and {"n": answer.step.n, "text": answer.text},
        **_effects(tape),
        "models": usage_of(tape)["models"],
        "gaps": _gaps(tape),
        "output": as_text(jsonable(tape.stdout)),
        "recorded_by": labels.recorded_by(tape),
        "commit": labels.commit(tape),
        "digest": signing.digest(tape.path),
        **_signature(tape),
    }


def _effects(tape: Tape) -> Json:
    found = effects(tape)
    return {
        "effects": [each.to_json() for each in found.work],
        "bookkeeping": [each.to_json() for each in found.bookkeeping],
        "bookkeeping_title": found.bookkeeping_title,
        "remark": found.remark,
    }


def _gaps(tape: Tape) -> list[str]:
    gaps = [] if tape.complete else ["The recording stopped before the run ended. What happened next is not here."]
    gaps += map(labels.gap, tape.uncaptured)
    reached = tape._table(STAND_IN)
    gaps += [
        f"Of {step.name} at step {step.n}, only the result is whole: {as_text(reached[str(step.id)])}"
        for step in tape.steps
        if reached.get(str(step.id))
    ]
    if imported := mapping(tape.header.get("imported")):
        gaps.append(f"The run was imported from {imported.get('file')} ({imported.get('format')}), and not recorded.")
        gaps += map(str, listed(imported.get("lacks")))
    if stand_ins := listed(tape.header.get("scrubbed")):
        gaps.append(f"This is a scrubbed copy. Text was removed, and reads {', '.join(map(str, stand_ins))}.")
    return gaps


def _signature(tape: Tape) -> Json:
    try:
        signature = signing.signature_of(tape.path)
    except TapeError:
        signature = None
    return {
        "signer": signature and signature.signer,
        "signed": signature and signature.time,
        "tampered": signature is None and signing.TABLE in tape._recording.facts,
    }
