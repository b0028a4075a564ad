"""A run in one row."""

from collections import Counter, defaultdict
from contextlib import suppress
from datetime import datetime
from typing import Any

from dejarun._analysis import ModelStep, Tape
from dejarun._providers.parts import mapping
from dejarun._tape.header import is_request

_SIZE_OF_A_TIER = 8000  # tokens. The sizes at which prices change are multiples of it.


def usage_of(tape: Tape) -> dict[str, Any]:
    """The models that answered, the tools that were called or asked for, and the tokens."""
    asked = [step for step in tape.steps if isinstance(step, ModelStep)]
    usages = [step.usage or {} for step in asked]
    return {
        "models": list(dict.fromkeys(filter(None, (step.model or step.requested_model for step in asked)))),
        "tools": list(dict.fromkeys(step.name for step in tape.steps if step.kind == "tool")),
        "tokens": {side: sum(each.get(f"{side}_tokens") or 0 for each in usages) for side in ("input", "output")},
        "billed": _billed(asked),
    }


def _billed(asked: list[ModelStep]) -> list[list[Any]]:
    """What `with_usd` needs. Calls of a like size are added up, as a price may depend on the size of a prompt."""
    alike: dict[tuple[Any, ...], list[ModelStep]] = defaultdict(list)
    for step in (step for step in asked if not step.error):
        tokens = [step.usage.get(f"{side}_tokens") for side in ("input", "output")]
        alike[step.provider, step.model, None if None in tokens else (tokens[0] or 0) // _SIZE_OF_A_TIER].append(step)
    found = []
    for (provider, model, size), steps in alike.items():
        usage: Counter[str] = Counter()
        for step in steps if size is not None else ():
            usage.update({unit: tokens for unit, tokens in step.usage.items() if isinstance(tokens, int)})
        found.append([provider, model, steps[0]._model_to_price, len(steps), dict(usage)])
    return found


def with_usd(row: dict[str, Any]) -> dict[str, Any]:
    """A row with its cost. That is worked out when it is listed, since prices are settings of the reader's."""
    from dejarun._providers import prices

    row, costs = dict(row), []
    with suppress(TypeError, ValueError, AttributeError, ZeroDivisionError):  # a summary is a file of anyone's making
        when, known = datetime.fromisoformat(row["started"]) if row["started"] else None, prices.of_this_project()
        for provider, model, requested, calls, usage in row.pop("billed", None) or ():
            mean = known.usd(provider, model, requested, {unit: n / calls for unit, n in usage.items()}, when)
            costs.append(None if mean is None else mean * calls)
        return row | {"usd": prices.total(costs) if costs else None}
    return row | {"usd": None}


def row_of(tape: Tape) -> dict[str, Any]:
    """With the fields of a service's summaries."""
    command = tape.header.get("command")
    words = " ".join(map(str, command)) if isinstance(command, list) else ""
    return {
        "id": tape.id,
        "started": tape.header.get("started"),
        "seconds": tape.seconds,
        "failed": tape.outcome.failed,
        "exit_code": tape.outcome.exit_code,
        "status": tape.status,
        "steps": len(tape.steps),
        "name": tape.steps[0].name if is_request(tape.header) and tape.steps else words,
        "labels": tape.labels,
        "replaces": tape.replaces,
        "parent": tape.parent if "changes" in tape.header else None,  # a scrubbed copy has a parent, and is no fork
        "imported": mapping(tape.header.get("imported")).get("file"),
        "exception": tape.outcome.exception and tape.outcome.exception.get("type"),
        "flags": tape.flags,
        "problem": None if tape.complete else "the tape is incomplete",
        **usage_of(tape),
    }
