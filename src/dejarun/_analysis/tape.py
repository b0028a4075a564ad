"""A tape as `dejarun.open` gives it."""

import os
from typing import NamedTuple

from dejarun._analysis.build_steps import gather
from dejarun._analysis.jsonable import jsonable, readable
from dejarun._analysis.model_steps import ModelStep
from dejarun._analysis.steps import Step
from dejarun._providers.parts import mapping, objects, without
from dejarun._tape import reader
from dejarun._tape.records import LaneStart, Output, Values
from dejarun._values import Data


class Outcome(NamedTuple):
    """How a run ended.

    Attributes:
        exit_code: None if the tape is incomplete.
        exception: `{type, message}` of the exception that ended it.
        failed: It raised, exited with a non-zero code, answered with a 5xx status, was flagged or is incomplete.
    """

    exit_code: int | None
    exception: dict[str, Data] | None
    failed: bool


class Decision(NamedTuple):
    """What one model step chose: calls, as `{id, name, arguments}`, or an answer."""

    step: ModelStep
    tool_calls: list[dict[str, Data]]
    text: str


class Tape:
    """One recorded run. Opening it runs none of its code.

    Attributes:
        steps: The numbered steps. Step `n` is `steps[n - 1]`.
        housekeeping: The crossings without a number.
        replaces: The id of the run that this one is an update of.

    Raises:
        TapeError: The file is missing, foreign, too new or damaged.
    """

    def __init__(self, source: str | os.PathLike[str] | reader.Recording) -> None:
        self._recording = recording = source if isinstance(source, reader.Recording) else reader.read(source)
        self.path = recording.path
        self.header: dict[str, Data] = jsonable(recording.header)
        self.id: str | None = self.header.get("id")
        self.format: int = self.header["format"]
        self.parent: Data = self.header.get("parent")
        self.replaces: Data = self.header.get("replaces")
        self.complete = recording.complete
        self.labels: dict[str, Data] = mapping(self.header.get("labels")) | self._table("label")
        crossings = gather(recording)
        self.steps: list[Step] = [step for step in crossings if step.n is not None]
        self.housekeeping: list[Step] = [step for step in crossings if step.n is None]
        exit_code = recording.end.exit_code if recording.end else None
        crash = mapping(self._table("outcome").get("exception"))
        exception = without(crash, "traceback", "causes") or None
        self.traceback, self.causes = objects(crash.get("traceback")), objects(crash.get("causes"))
        status = self._table("outcome").get("status")
        self.status: int | None = status if isinstance(status, int) else None
        self.flags = list(self._table("flag"))
        failed = bool(exit_code or exception or not self.complete or self.flags or (self.status or 0) >= 500)
        self.outcome = Outcome(exit_code, exception, failed)
        self.uncaptured = [{"site": None, "what": key} | mapping(v) for key, v in self._table("uncaptured").items()]

    def __repr__(self) -> str:
        return f"<Tape {self.id}: {len(self.steps)} steps{'' if self.complete else ', incomplete'}>"

    @property
    def decisions(self) -> list[Decision]:
        """One for each model step that answered. Failed attempts and embeddings decide nothing."""
        steps = (step for step in self.steps if isinstance(step, ModelStep) and step.name != "embeddings")
        return [Decision(step, step.tool_calls, step.text) for step in steps if step.answered and not step.error]

    @property
    def other_prompts(self) -> list[int]:
        """The numbers of the steps whose replies answered another prompt than the one on this tape."""
        return [step.n for step in self.steps if step.n and step.other_prompt]

    @property
    def seconds(self) -> float:
        """From the start of its first step to the end of its last."""
        ends = ((step._last or step._begin).time for step in self.steps)
        return (max(ends, default=0) - min((step._begin.time for step in self.steps), default=0)) / 1e6

    @property
    def stdout(self) -> bytes:
        return b"".join(record.data for record in self._recording.records if isinstance(record, Output))

    @property
    def facts(self) -> dict[str, dict[str, Data]]:
        """What held for the whole run, by table: the environment that it read, package versions and the like."""
        return {table: self._table(table) for table in self._recording.facts}

    @property
    def lanes(self) -> list[dict[str, Data]]:
        return [record._asdict() for record in self._recording.records if isinstance(record, LaneStart)]

    @property
    def values(self) -> list[dict[str, Data]]:
        """The clock and random reads, as `{lane, key, values}` for each caller."""
        reads: dict[tuple[int | None, str], list[Data]] = {}
        for record in self._recording.records:
            if isinstance(record, Values):
                reads.setdefault((record.lane, record.key), []).extend(readable(record.values))
        return [{"lane": lane, "key": key, "values": found} for (lane, key), found in reads.items()]

    def _table(self, table: str) -> dict[str, Data]:
        return {key: readable(value) for key, value in self._recording.facts.get(table, {}).items()}
