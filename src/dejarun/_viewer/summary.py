"""A run for someone who did not write the agent: what was asked, what was done, and what the record is worth."""

from dejarun._analysis import ModelStep, Step, Tape, ToolStep, labels
from dejarun._analysis.diff.writes import writes
from dejarun._analysis.jsonable import jsonable
from dejarun._analysis.summary import usage_of
from dejarun._analysis.writing import is_write
from dejarun._errors import TapeError
from dejarun._providers.parts import Json, as_text, listed, mapping
from dejarun._tape import signing
from dejarun._tape.header import is_request
from dejarun._tape.records import STAND_IN

_ACTIONS = {"http": "sent", "file": "file:", "db": "database:", "process": "ran"}


def summary(tape: Tape) -> Json:
    models = [step for step in tape.steps if isinstance(step, ModelStep)]
    answer = next((each for each in reversed(tape.decisions) if each.text.strip()), None)
    return {
        "asked": _asked(tape, models),
        "answer": answer and {"n": answer.step.n, "text": answer.text},
        "effects": _effects(tape),
        "models": usage_of(tape)["models"],
        "gaps": _gaps(tape),
        "output": as_text(jsonable(tape.stdout)),
        "recorded_by": labels.recorded_by(tape),
        "commit": labels.commit(tape),
        "digest": signing.digest(tape.path),
        **_signature(tape),
    }


def _asked(tape: Tape, models: list[ModelStep]) -> Json | None:
    for step in [step for step in models if step.name != "embeddings"][:3]:
        said = [each["content"] for each in step.messages if each.get("role") == "user" and each.get("content")]
        if said:
            return {"n": step.n, "text": as_text(said[-1])}
    if is_request(tape.header) and tape.steps:
        request = tape.steps[0].request
        return {"n": 1, "text": f"{tape.steps[0].name} {as_text(request.get('body', request))}"}
    return None


def _effects(tape: Tape) -> list[Json]:
    found = writes(tape)
    steps: list[Step] = [*found.seen, *found.assumed, *found.loose]
    assumed: set[Step] = {*found.assumed, *(call for call in found.seen if not call.ran)}
    inner: dict[int | None, list[str]] = {}
    for step in filter(is_write, tape.steps):
        inner.setdefault(step.inside, []).append(_effect(step))
    return [
        {
            "n": step.n,
            "text": _effect(step),
            "through": "; ".join(dict.fromkeys(inner.get(step.n, []))),
            "assumed": step in assumed,
            "failed": bool(step.error) or step._refused,
        }
        for step in sorted(steps, key=lambda step: step.n or 0)
    ]


def _effect(step: Step) -> str:
    if isinstance(step, ToolStep):
        return labels.brief(step.name + labels.signature(step.arguments))
    return labels.brief(f"{_ACTIONS.get(step.kind, step.kind)} {step.name}")


def _gaps(tape: Tape) -> list[str]:
    gaps = [] if tape.complete else ["The recording stopped before the run ended. What happened next is not here."]
    gaps += map(labels.gap, tape.uncaptured)
    reached = tape._table(STAND_IN)
    gaps += [
        f"Of {step.name} at step {step.n}, only the result is whole: {as_text(reached[str(step.id)])}"
        for step in tape.steps
        if str(step.id) in reached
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
