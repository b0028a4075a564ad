"""Turns what `dejarun test` was asked into jobs, and says what they will cost."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dejarun import _settings
from dejarun._analysis import ModelStep, Tape
from dejarun._engine.changes import Changes
from dejarun._errors import DejarunError
from dejarun._experiments.suite import judging, sources
from dejarun._experiments.suite.jobs import BASELINE_ARM, Job
from dejarun._fork import spending, validate
from dejarun._launch import entries, vouching
from dejarun._providers import prices, rewrite
from dejarun._redaction.known_secrets import has_placeholder
from dejarun._store.replacing import Replacer
from dejarun._tape.header import is_request
from dejarun._tape.records import TOOLS

PASSED, ALL = "passed", "all"  # the runs that an update accepts


class Request(NamedTuple):
    tapes: list[str]
    command: list[str]
    changes: dict[str, Any]
    level: str
    check: str | None
    trials: int
    baseline: bool
    update: str | None = None
    models: Sequence[str] = ()  # each takes its turn as the `model` of the changes
    judge: Sequence[str] = ()
    judge_model: str | None = None

    def job(self, tape: str = "") -> Job:
        job = Job(0, tape, self.command, self.changes, self.level, self.check, update=bool(self.update))
        return job._replace(judge=self.judge, judge_model=self.judge_model)


class Estimate(NamedTuple):
    calls: int = 0
    tokens: int = 0
    usd: float | None = 0.0


@dataclass
class Plan:
    """A suite's jobs.

    Attributes:
        broken: Why a tape has no job.
        kept: Why a tape may not be updated. It is only replayed, so that nothing is paid for in vain.
        estimates: What each job is expected to ask of models.
    """

    jobs: list[Job] = field(default_factory=list)
    broken: dict[str, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    estimates: list[Estimate] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)


class _Arm(NamedTuple):
    job: Job
    trials: int
    estimate: Estimate = Estimate()


def make(request: Request, project: str, has_keys: bool, max_usd: float | None = None) -> Plan:
    """Every tape has its first trial before any has its second, so that a suite that is cut short is still fair.

    Args:
        has_keys: The jobs run here, so what they need can be checked before anything is paid for.
        max_usd: If it is given, a model whose price is not known is refused.
    """
    entry = request.changes.get("entry")
    moving = set() if entry is None else entries.tapes_to_move(request.tapes, entry, project)
    plan, arms = Plan(), []
    anywhere = _tools_anywhere(request)
    replacer = Replacer(project) if request.update else None
    for path in request.tapes:
        moved = {"entry": entry} if path in moving else {}
        job = request.job(path)._replace(changes={k: v for k, v in request.changes.items() if k != "entry"} | moved)
        try:
            if replacer and (why := replacer.obstacle(path)):
                plan.kept[path], job = why, job._replace(changes=moved, update=False)
            if not job.changes and not job.judge:
                arms.append(_Arm(job, request.trials))
                continue
            tape = Tape(path)
            if job.update and "model" in job.changes:
                _check_own_model(tape, job.changes["model"])
            job = job._replace(changes=_without(job.changes, anywhere - _tools(tape)))
            each_model = [job._replace(changes=job.changes | {"model": name}) for name in request.models[1:]]
            for each in [job, *each_model] if has_keys else ():
                validate.resolve(tape, **each.changes, max_usd=max_usd)
            if job.judge and has_keys:
                from dejarun._experiments.suite import judges  # it loads an HTTP client

                judges.check(tape, job.judge_model, max_usd)
        except DejarunError as error:
            if isinstance(error, prices.UnknownPrice):
                raise
            plan.broken[path] = str(error)
            continue
        changed = [_Arm(each, request.trials, _estimate(tape, each)) for each in (job, *each_model)]
        arms += changed
        if request.baseline:
            arms.append(unchanged := _baseline(changed[0], tape, project, plan.notes))
            arms[-1] = unchanged._replace(estimate=_estimate(tape, unchanged.job))
            if max_usd is not None and arms[-1].estimate.usd is None:
                spending.with_cap(Changes(), tape, max_usd)  # it names the model
    for trial in range(1, request.trials + 1):
        for arm in arms:
            if trial <= arm.trials:
                plan.jobs.append(arm.job._replace(number=len(plan.jobs), trial=trial))
                plan.estimates.append(arm.estimate)
    return plan


def _check_own_model(tape: Tape, model: str) -> None:
    """An update takes `--model` only as the way past a retired snapshot, where it names what the program asks for."""
    asked = (tape._recording.request(step._begin) for step in tape.steps if isinstance(step, ModelStep))
    if {rewrite.requested_model(request) for request in asked if "url" in request} - {model}:
        raise DejarunError(
            f"--model {model} is not the model that the program asks for, so its replies would falsify the tape. "
            "Change the model in the code or with --env, and update with --allow model."
        )


def _tools(tape: Tape) -> set[str]:
    return {f"tool:{name}" for name in (*tape.facts.get(TOOLS, {}), *(s.name for s in tape.steps if s.kind == "tool"))}


def _tools_anywhere(request: Request) -> set[str]:
    """The tools that the CHANGES name and some tape has. A name that no tape has is a mistake."""
    flags = ("set", "default", "allow", "live")
    named = {what for flag in flags for what in request.changes.get(flag, ()) if what.startswith("tool:")}
    found: set[str] = set()
    for path in request.tapes:
        if found == named:
            break
        with suppress(DejarunError):
            found |= named & _tools(Tape(path))
    return found


def _without(changes: dict[str, Any], tools: set[str]) -> dict[str, Any]:
    """The CHANGES for a tape that lacks some tools. No WHAT is dropped where that would imply `--live model`."""
    kept = dict(changes)
    for flag in {"set", "default"} & kept.keys():
        kept[flag] = {name: value for name, value in kept[flag].items() if name not in tools}
    for flag in {"live", "allow"} & kept.keys():
        left = [what for what in kept[flag] if what not in tools]
        would_imply = flag == "live" and not left and {"from_", "model", "param"} & kept.keys()
        kept[flag] = kept[flag] if would_imply else left
    return kept


def _estimate(tape: Tape, job: Job) -> Estimate:
    """It takes the new run to be as long as the recorded one."""
    later = tape.steps[max(job.changes.get("from_", 1), 1) - 1 :]
    is_live = {"model", "all"} & job.may_be_live and not (job.as_recorded and job.check)
    steps = [step for step in later if is_live and isinstance(step, ModelStep) and not step.retry_of]
    asked = [(step, job.changes.get("model") if step.name != "embeddings" else None) for step in steps]
    if job.judge and (reply := judging.last_reply(tape)):  # a judge reads about as much as that step did
        asked.append((reply, job.judge_model))
    tokens, costs = 0, []
    for step, model in asked:
        usage = step.expected_usage
        tokens += usage["input_tokens"] + usage["output_tokens"]
        rates = prices.of_this_project().rates(step.provider, model, usage["input_tokens"]) if model else None
        costs.append(step.price(usage) if model is None else rates and rates.usd(usage))
    return Estimate(len(asked), tokens, prices.total(costs))


def _baseline(changed: _Arm, tape: Tape, project: str, notes: dict[str, None]) -> _Arm:
    """The unchanged set-up: without the flags that change it, or where there are none, without the change of code."""
    job = changed.job._replace(arm=BASELINE_ARM)
    # Beside a live tool, --set may be all that keeps it from running.
    flags = [flag for flag in ("model", "param", "env", *["set"] * (not job.acts)) if flag in job.changes]
    if flags:
        notes[f"The baseline runs the same code without {' and '.join(f'--{flag}' for flag in flags)}."] = None
        changes = {name: value for name, value in job.changes.items() if name not in flags}
        if "env" in flags:  # else a caller who has also set the variable would be asked which is meant
            taped = tape.facts.get("env", {})
            known = (name for name in job.changes["env"] if name in taped)
            changes["env"] = {name: taped[name] for name in known if not has_placeholder(str(taped[name]))}
        return changed._replace(job=job._replace(changes=changes | {"live": sorted(job.live)}))
    if not (edited := sources.edited(tape, project)):
        if job.command and _has_own_command(tape, project):
            notes["The baseline runs each tape's recorded command."] = None
            return changed._replace(job=job._replace(command=[]))
        notes["Nothing was changed since the recording, so the baseline is the same set-up again."] = None
        return changed._replace(job=job)
    job, why = job._replace(as_recorded=True), f"{edited[0]} was edited since the recording"
    if job.check:
        notes[f"{why}, so the baseline is the check's verdict on each recording."] = None
        return _Arm(job, 1)
    if job.level != "decision" or not {"model", "all"} & job.may_be_live:
        raise DejarunError(
            f"--baseline cannot rerun the unchanged set-up: {why}. Judge with --check, or with a live model at "
            "--level decision; or keep the recorded code, and name the new code after --."
        )
    notes[f"{why}, so the baseline asks the recorded prompts again."] = None
    return changed._replace(job=job)


def _has_own_command(tape: Tape, project: str) -> bool:
    try:
        if is_request(tape._recording.header):
            return bool(entries.locate(tape.path, tape._recording.header, project, None, is_trusted=False))
        vouching.start_of(tape._recording.header, project, _settings.load(project))
    except DejarunError:
        return False
    return True
