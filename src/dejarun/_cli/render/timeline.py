"""A tape's steps, a few lines each."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

from dejarun._analysis import ModelStep, Step, ToolStep, labels
from dejarun._analysis.prompts import PromptChange, Prompts
from dejarun._analysis.timeline.overlaps import finishing_places
from dejarun._analysis.timeline.story import Fold
from dejarun._cli.render.terminal import Line, fit, width_of
from dejarun._providers.parts import Json, arguments

_KIND_STYLES = {"model": "magenta", "tool": "cyan"}
_TRACKS, _DEPTH = 8, 6
_MESSAGES = 6  # of one prompt's new or dropped messages, how many get a line
_ORDINARY_ENDS = {
    "stop", "end_turn", "completed", "complete", "finish", "stop_sequence", "eos", "tool_calls", "tool_use",
    "tool_call", "function_call", "requires_action",
}  # fmt: skip


class Timeline:
    """Lays out the steps that it is given. `timed` is false where the tape's times mean nothing."""

    def __init__(self, items: Sequence[Step | Fold], width: int, timed: bool = True) -> None:
        steps = [item.steps[0] if isinstance(item, Fold) else item for item in items]
        self._folds = {item.steps[0]: item for item in items if isinstance(item, Fold)}
        self._steps, self._width, self._timed = steps, width, timed
        self._digits = len(str(max((step.n or 0 for step in steps), default=0)))
        self._kind_width = max((len(step.kind[:12]) for step in steps), default=0)
        self._prompts = Prompts()
        self._tools: dict[int | None, list[ToolStep]] = {}
        self._depth: dict[int | None, int] = {}
        self._root: dict[int | None, Step] = {}
        for step in steps:
            if isinstance(step, ToolStep):
                self._tools.setdefault(step.asked_by, []).append(step)
            if step.n:
                self._depth[step.n] = self._depth.get(step.inside, -1) + 1
                self._root[step.n] = self._root.get(step.inside, step)
        self._tracks = self._lay_tracks() if timed and finishing_places(steps) else []

    def lines(self) -> Iterator[Line]:
        for row, step in enumerate(self._steps):
            indent = "  " * min(self._depth.get(step.n, 0), _DEPTH)
            margin: Line = [(f" {step.n or '-':>{self._digits}} ", "bold"), *self._gutter(row, step), " "]
            if fold := self._folds.get(step):
                span = f"{step.n} to {fold.steps[-1].n}"
                yield fit(
                    [" " * self._digits, ("⋯ ", "dim"), *self._gutter(row, None), (f" {span}: {fold}", "dim")],
                    self._width,
                )
                continue
            kind = (f"{step.kind[:12]:{self._kind_width}}  ", _KIND_STYLES.get(step.kind, "dim"))
            under: Line = [" " * (self._digits + 2), *self._gutter(row, None), " " * (self._kind_width + 3), indent]
            title: Line = [*margin, kind, (indent and indent[2:] + "└ ", "dim"), *self._title(step)]
            notes = self._notes(step, self._steps[row - 1])
            details = list(self._details(step))
            if not isinstance(step, ModelStep | ToolStep) and details:
                joined: Line = [*title, "  ", *details[0]]
                if width_of(joined) + width_of(notes) + 2 <= self._width:
                    title, details = joined, details[1:]
            title = fit(title, self._width - width_of(notes) - 2)
            yield [*title, " " * (self._width - 1 - width_of(title) - width_of(notes)), *notes]
            yield from (fit([*under, *detail], self._width - 1) for detail in details)

    def _lane(self, step: Step) -> int:
        return self._root.get(step.n, step).lane

    def _lay_tracks(self) -> list[list[int | None]]:
        """For each row, the lane on each track. A lane holds one from its first step until its last has ended."""
        starts = [""]
        for step in self._steps:
            starts.append(starts[-1] if step.derived else max(starts[-1], step.started or ""))
        last: dict[int, int] = {}
        for row, step in enumerate(self._steps):
            lane = self._lane(step)
            last[lane] = max(last.get(lane, 0), row, bisect_left(starts, step.ended or "") - 2)
        rows: list[list[int | None]] = []
        tracks: list[int | None] = [None] * _TRACKS
        for row, step in enumerate(self._steps):
            tracks = [lane if lane is not None and last[lane] >= row else None for lane in tracks]
            if self._lane(step) not in tracks:
                tracks[tracks.index(None) if None in tracks else -1] = self._lane(step)
            rows.append(tracks)
        used = max(place + 1 for tracks in rows for place, lane in enumerate(tracks) if lane is not None)
        return [tracks[:used] for tracks in rows] if used > 1 else []

    def _gutter(self, row: int, step: Step | None) -> Line:
        if not self._tracks:
            return []
        if step is not None:
            own = self._lane(step)
            return ["●" if lane == own else " " if lane is None else ("│", "dim") for lane in self._tracks[row]]
        following = self._tracks[row + 1] if row + 1 < len(self._tracks) else []
        return [("│", "dim") if lane is not None and lane in following else " " for lane in self._tracks[row]]

    def _title(self, step: Step) -> Line:
        title: Line = [step.name]
        if isinstance(step, ModelStep):
            name = step.model or step.requested_model
            title = [(name or step.name, "bold"), f" {step.name}" if name and step.name not in ("chat", name) else ""]
        elif isinstance(step, ToolStep):
            title = [(step.name, "bold"), labels.signature(step.arguments)]
        elif method := labels.rpc_method(step):
            title = [f"{step.name} {method}"]
        return [*title, (f"  retry of {step.retry_of}" if step.retry_of else "", "yellow")]

    def _notes(self, step: Step, above: Step) -> Line:
        """What stands at the right, less of it on a narrow terminal."""
        apart = step.inside and step.inside not in (above.n, above.inside)
        crowded = self._tracks and len(self._tracks[0]) == _TRACKS and not step.inside  # lanes share the last track
        place = [f"in {step.inside}" if apart else "", f"lane {step.lane}" if crowded else ""]
        figures = [labels.tokens(step) if isinstance(step, ModelStep) else ""]
        if self._timed:
            figures.append(f"{labels.duration(step.seconds):>6}")
        site = (step.site or "").rpartition("/")[2]
        choices: tuple[list[str], ...] = ([*place, site, *figures], [*place, *figures], figures, figures[1:], [])
        texts = ("  ".join(filter(None, choice)) for choice in choices)
        return [(next(text for text in texts if len(text) <= self._width * 0.45), "dim")]

    def _details(self, step: Step) -> Iterator[Line]:
        if isinstance(step, ModelStep):
            change = self._prompts.change(step)
            yield from () if step.retry_of else self._prompt(step, change)
            yield from self._reply(step)
        if isinstance(step, ToolStep) and not step.ran:
            yield [("? asked for, and not known to have run", "dim")]
        if isinstance(step, ToolStep) and step.hosted:
            yield [("run by the provider", "dim")]
        if step.error:
            yield [("! " + labels.brief(labels.error(step.error)), "red")]
        elif not step.answered:
            yield [(labels.no_answer(step), "dim" if step.derived else "yellow")]
        elif isinstance(step, ModelStep):
            if labels.is_cut(step):
                yield [("! the reply was cut short", "yellow")]
        elif (result := self._result(step)) or step.partial:
            yield [("→ ", "dim"), *result, (" (partial)" if step.partial else "", "yellow")]
        if step.origin == "absorbed":
            yield [(labels.ABSORBED, "dim")]
        for warning in filter(None, (step.warning, labels.other_prompt(step))):
            yield [(f"! {warning}", "yellow")]

    def _result(self, step: Step) -> Line:
        if step.status is not None:
            return [(str(step.status), "red" if step._refused else "")]
        return [text] if (text := labels.result(step)) else []

    def _prompt(self, step: ModelStep, change: PromptChange) -> Iterator[Line]:
        base, messages = change.base, step.messages
        if base and not (change.added or change.dropped) and len(messages) == len(base.messages):
            yield [(f"= the same messages as step {base.n}", "dim")]
        for name, (old, new) in change.params.items():
            yield [("~ ", "yellow"), (f"{name} ", "dim"), f"{labels.brief(old)[:40]} → {labels.brief(new)}"]
        yield from _messages(("- ", "red"), change.dropped, "dropped")
        added, passed_on = [messages[place] for place in change.added], []
        for tool in self._tools.get(base.n, []) if base else []:
            if same := next((item for item in added if _is_result(item, tool)), None):
                added.remove(same)
                passed_on.append(str(tool.n))
        if passed_on:
            yield [("+ ", "green"), (f"result{'s' * (len(passed_on) > 1)} of {', '.join(passed_on)}", "dim")]
        yield from _messages(("+ ", "green"), added, "new")
        for sign, names in zip((("+ ", "green"), ("- ", "red")), change.tools, strict=True):
            if names:
                yield [sign, ("tools   ", "dim"), (", ".join(names), "dim")]

    def _reply(self, step: ModelStep) -> Iterator[Line]:
        arrow = ("← ", "magenta")
        if step.reasoning.strip():
            yield [arrow, (f"thinks  {labels.brief(step.reasoning)}", "dim")]
        if step.text.strip():
            yield [arrow, ("says    ", "dim"), labels.brief(step.text)]
        if step.tool_calls:
            yield [arrow, ("calls   ", "dim"), (", ".join(call["name"] for call in step.tool_calls), "cyan")]
        if step.calls_not_made:
            yield [(f"! never run: {', '.join(call['name'] for call in step.calls_not_made)}", "yellow")]
        if step.finish_reason and step.finish_reason.lower() not in _ORDINARY_ENDS:
            yield [(f"! stopped: {step.finish_reason}", "yellow")]


def _is_result(message: Json, tool: ToolStep) -> bool:
    """Whether the model got just what the tool's own row shows."""
    if message.get("role") != "tool" or not tool.answered:
        return False
    content, result = message.get("content"), tool.result
    if isinstance(result, dict) and content == labels.result(tool):
        return True
    return content in (result, str(result)) or arguments(content) in (result, {"result": result})


def _messages(sign: tuple[str, str], messages: list[Json], adjective: str) -> Iterator[Line]:
    hidden = len(messages) - _MESSAGES + 1 if len(messages) > _MESSAGES else 0
    for place, message in enumerate(messages):
        if not 2 <= place < 2 + hidden:
            yield [sign, (f"{message.get('role')!s:7} ", "dim"), labels.message(message)]
        elif place == 2:
            yield [sign, (f"… {hidden} more {adjective} messages", "dim")]
