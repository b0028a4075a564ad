"""Finds the calls that a fork's code declined to make, of tools that cannot be intercepted.

One tape does not tell a refusal from work in memory. But if a tool wrote at each call in the parent, and now writes
nothing and answers otherwise, it did not do its work.
"""

import json
import zlib
from collections.abc import Iterator

from dejarun._analysis.model_steps import ModelStep
from dejarun._analysis.steps import Step
from dejarun._analysis.tool_steps import DerivedToolStep
from dejarun._analysis.writing import is_write, only_reads
from dejarun._values import Data


def writing_tools(steps: list[Step]) -> dict[str, Data]:
    """The table `WRITING_TOOLS`, for the forks of a tape that has these steps."""
    found: dict[str, Data] = {}
    unsure = set()
    for calls, during in _batches(steps):
        writers = {call.name for call in calls if not only_reads(call.name)}
        place = calls[0].lane, calls[0]._begin.inside
        written = {_target(step) for step in during if (step.lane, step._begin.inside) == place and is_write(step)}
        for call in calls:
            known = found.setdefault(call.name, {"targets": [], "results": []})
            known["targets"] = sorted(written.union(known["targets"]))
            known["results"] = sorted({*known["results"], _checksum(call.result)})
            if not written or writers != {call.name}:
                unsure.add(call.name)
    return {name: known for name, known in found.items() if name not in unsure}


def declined(steps: list[Step], writing: dict[str, Data]) -> set[Step]:
    """The derived steps that were answered in a new way, with no write meanwhile and none of their own put off."""
    numbered = [step for step in steps if step._begin.numbered]
    last_written = {_target(step): step._begin.time for step in numbered if is_write(step)}
    found: set[Step] = set()
    for calls, during in _batches(numbered):
        if any(is_write(step) or step.kind == "call" or step.error for step in during):
            continue
        for call in calls:
            known = writing.get(call.name)
            if not known or not call.answered or _checksum(call.result) in known["results"]:
                continue
            if all(last_written.get(target, -1) < call._begin.time for target in known["targets"]):
                found.add(call)
    return found


def in_doubt(old: list[Step], new: list[Step]) -> list[DerivedToolStep]:
    """A fork's derived calls that may write, did nothing to be seen, and got a result that is new for the arguments."""
    results: dict[int, list[Data]] = {}
    for call in (call for calls, _ in _batches(old) for call in calls):
        results.setdefault(_checksum(call.request), []).append(call.result)
    quiet = (call for calls, during in _batches(new) if not during for call in calls if not only_reads(call.name))
    return [call for call in quiet if call.result not in results.get(_checksum(call.request), [call.result])]


def _batches(steps: list[Step]) -> Iterator[tuple[list[DerivedToolStep], list[Step]]]:
    """The derived calls of each reply, with the recorded steps of all lanes until their own asks the model again."""
    under_way: dict[int, tuple[list[DerivedToolStep], list[Step]]] = {}
    for step in steps:
        if step.in_child:
            continue
        if isinstance(step, DerivedToolStep):
            under_way.setdefault(step.lane, ([], []))[0].append(step)
        elif not isinstance(step, ModelStep):
            for _, during in under_way.values():
                during.append(step)
        elif step.name != "embeddings" and step.lane in under_way:
            yield under_way.pop(step.lane)
    yield from under_way.values()


def _target(step: Step) -> int:
    return _checksum([step.kind, step.name])


def _checksum(value: Data) -> int:
    """Too short to give back a text that is scrubbed later. Two that are equal by chance only keep a step."""
    return zlib.crc32(json.dumps(value, default=str).encode()) & 0xFFFF
