"""Adds a suite's runs up to the JSON that every report is made from. docs/testing.md describes it."""

import os
import shlex
from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import UTC, datetime

from dejarun._analysis import labels
from dejarun._engine.replay import messages
from dejarun._experiments.suite import candidates, statistics
from dejarun._experiments.suite.folder import old_copy
from dejarun._experiments.suite.jobs import BASELINE_ARM, CHANGED_ARM, Job
from dejarun._experiments.suite.planning import Plan, Request
from dejarun._experiments.suite.running import Run, Running
from dejarun._experiments.suite.verdicts import CHANGED, ERROR, SAME, UNKNOWN
from dejarun._providers import prices
from dejarun._providers.parts import Json

VERDICTS = (SAME, CHANGED, UNKNOWN, ERROR)
_SIDES = ("before", "after")
_NOT_RUN = "the suite stopped before all its runs were made"


def gather(request: Request, plan: Plan, running: Running, flags: list[str]) -> Json:
    """`flags` are the CHANGES, as they were typed."""
    results = _gather(request, plan, running, flags, None)
    alone = (
        [results] if len(request.models) < 2 else [_gather(request, plan, running, flags, m) for m in request.models]
    )
    results["candidates"] = [candidates.candidate(*each) for each in zip(request.models, alone, strict=False)]
    if request.baseline:
        counts = (tape["baseline"] for tape in results["tapes"] if tape["verdict"] != ERROR)
        costs = _costs([run for run in running.runs.values() if run.job.arm == BASELINE_ARM])
        results["unchanged"] = candidates.pass_rate(counts) | {"cost": costs}
    if len(alone) > 1:  # it makes no sense to add their figures up
        named = ((each["model"], group) for each in results["candidates"] for group in each["groups"])
        results["groups"] = [group | {"message": f"with {model}, {group['message']}"} for model, group in named]
        results |= {"baseline": None, "cost": None, "exit_code": max(each["exit_code"] for each in alone)}
    return results


def _gather(request: Request, plan: Plan, running: Running, flags: list[str], model: str | None) -> Json:
    """The results of one candidate model, or with None of all the runs."""

    def counts_here(job: Job) -> bool:
        return model is None or job.arm == BASELINE_ARM or job.changes.get("model") == model

    runs: defaultdict[tuple[str, str], list[Run]] = defaultdict(list)
    for _, run in sorted(running.runs.items()):
        if counts_here(run.job):
            runs[run.job.tape, run.job.arm].append(run)
    unfinished = {job.tape for job in plan.jobs if job.number not in running.runs and counts_here(job)}
    changed = [run for (_, arm), found in runs.items() for run in found if arm == CHANGED_ARM]
    tapes, members = [], defaultdict(list)
    for path in request.tapes:
        tape, example = _tape(path, runs[path, CHANGED_ARM], runs[path, BASELINE_ARM], path in unfinished)
        if path in plan.broken:
            tape |= {"verdict": ERROR, "summary": plan.broken[path].partition("\n")[0], "message": plan.broken[path]}
        tape |= {"updated": False, "successor": None, "other_prompts": 0, "kept": plan.kept.get(path)}
        judgements = (run.result.verdict.judgement for run in runs[path, CHANGED_ARM])
        tape["judgements"] = [each._asdict() for each in judgements if each]
        is_other = any(run.result.verdict.other_bookkeeping for run in runs[path, CHANGED_ARM])
        tape["note"] = messages.OTHER_BOOKKEEPING if is_other else None
        if request.baseline:
            tape["baseline"] = _counts(runs[path, BASELINE_ARM])
        if example is not None and tape["verdict"] != ERROR:
            tape["open"] = _command(example, flags)
            members[tape["verdict"], tape["summary"]].append((tape, example))
        tapes.append(tape)
    groups = sorted(map(_group, members.values()), key=lambda group: (-len(group["tapes"]), group["message"]))
    counts = Counter(tape["verdict"] for tape in tapes)
    results = {
        "tapes": tapes,
        "groups": groups,
        "counts": {name: counts[name] for name in VERDICTS},
        "level": request.level,
        "check": request.check,
        "changes": flags,
        "update": request.update,
        "updated": [],
        "next": [],
        "trials": request.trials,
        "baseline": _baseline(tapes) if request.baseline else None,
        "cost": _costs(changed),
        "unchanged": None,
        "judge": {"criteria": list(request.judge), "model": request.judge_model} if request.judge else None,
        "calls": running.budget.calls,
        "usd": running.budget.known_usd,
        "resumed": running.resumed,
        "not_run": len(plan.jobs) - len(running.runs),
        "notes": [*plan.notes, *_notes(tapes, running)],
        "folder": os.getcwd(),
        "finished": datetime.now(UTC).isoformat(timespec="seconds"),
    }
    return results | {"exit_code": _exit_code(results, changed)}


def _notes(tapes: list[Json], running: Running) -> Iterator[str]:
    """What the runs have shown beside their verdicts."""
    if count := sum(tape["note"] is not None for tape in tapes):
        yield (
            f"On {labels.counted(count, 'tape')}, an upgraded library's own bookkeeping differs from the recording. "
            "That was absorbed, and is no decision."
        )
    losses = dict.fromkeys(loss for run in running.runs.values() for loss in run.result.verdict.losses)
    yield from (f"{loss[:1].upper()}{loss[1:]}." for loss in losses)
    unmatched = [run.result.verdict.unmatched for run in running.runs.values()]
    for rule in unmatched[0] or () if unmatched else ():
        if all(rule in (each or ()) for each in unmatched):
            yield messages.of_unmatched_rule(rule)


def _counts(runs: list[Run]) -> Json:
    passed = sum(run.result.verdict.name == SAME for run in runs)
    return {"trials": len(runs), "passed": passed, "interval": statistics.interval(passed, len(runs))}


def _tape(path: str, runs: list[Run], baseline: list[Run], unfinished: bool) -> tuple[Json, Run | None]:
    """A tape has its worst verdict, and the commonest reason for that."""
    tape = {"tape": path, "verdict": SAME, **_counts(runs), "summary": None, "message": None, "step": None}
    tape |= {"new_tape": None, "open": None, "seconds": round(sum(run.result.seconds for run in runs), 3)}
    for name, among in ((ERROR, runs + baseline), (CHANGED, runs), (UNKNOWN, runs)):
        if bad := [run for run in among if run.result.verdict.name == name]:
            summary = Counter(run.result.verdict.summary for run in bad).most_common(1)[0][0]
            example = next(run for run in bad if run.result.verdict.summary == summary)
            verdict, where = example.result.verdict, "in the baseline, " * (example.job.arm == BASELINE_ARM)
            tape |= {"verdict": name, "summary": where + summary, "message": where + verdict.message}
            tape |= {"step": verdict.step, "new_tape": example.new_tape and labels.path(example.new_tape)}
            return tape, example
    return tape | ({"verdict": UNKNOWN, "summary": _NOT_RUN, "message": _NOT_RUN} if unfinished else {}), None


def _command(run: Run, flags: list[str]) -> str:
    """What shows how a run changed. It never goes live."""
    job, verdict = run.job, run.result.verdict
    flags = flags if job.changes else []
    if run.result.successor and run.new_tape:
        name = "exact" if verdict.reason in ("drift", "ending") else job.level
        tapes = [labels.path(old_copy(run.new_tape)), labels.path(run.new_tape)]
        return shlex.join(["dejarun", "diff", *tapes, *["--level", name] * (name != "decision")])
    if run.new_tape is None or (not job.may_be_live and (verdict.stopped or verdict.reason == "drift")):
        if job.may_be_live:
            return shlex.join(["dejarun", "show", job.tape])
        return shlex.join(["dejarun", "replay", job.tape, *flags, *(["--", *job.command] if job.command else [])])
    if verdict.reason in ("check", "left"):
        return shlex.join(["dejarun", "show", labels.path(run.new_tape)])
    level = [] if job.level == "decision" else ["--level", job.level]
    return shlex.join(["dejarun", "diff", job.tape, labels.path(run.new_tape), *level])


def _group(members: list[tuple[Json, Run]]) -> Json:
    first, run = members[0]
    brief = {"brief": run.result.verdict.brief or first["message"]}
    return {
        "message": first["summary"],
        "tapes": [tape["tape"] for tape, _ in members],
        "verdict": first["verdict"],
        "cost": _costs([run for _, run in members]),
        "example": {name: first[name] for name in ("tape", "new_tape", "step", "message", "open")} | brief,
    }


def _costs(runs: list[Run]) -> Json | None:
    """Means over the runs that reached their end: one that stopped would look cheap."""
    whole = (run.result for run in runs if not run.result.verdict.stopped and run.result.verdict.name != ERROR)
    pairs = [(each.before, each.after) for each in whole if each.before and each.after]
    if not any(any(cost) for pair in pairs for cost in pair):
        return None

    def mean(figures: list[float | None], digits: int) -> float | None:
        return None if (whole := prices.total(figures)) is None else round(whole / len(figures), digits)

    return {
        name: {side: mean([getattr(pair[at], name) for pair in pairs], digits) for at, side in enumerate(_SIDES)}
        for name, digits in (("tokens", 3), ("seconds", 3), ("usd", 10))
    }


def _baseline(tapes: list[Json]) -> Json | None:
    sound = [tape for tape in tapes if tape["verdict"] != ERROR and tape["trials"] and tape["baseline"]["trials"]]
    if not sound:
        return None
    before = [(tape["baseline"]["passed"], tape["baseline"]["trials"]) for tape in sound]
    after = [(tape["passed"], tape["trials"]) for tape in sound]
    return statistics.paired(before, after)._asdict() | {"tapes": len(sound)}


def _exit_code(results: Json, changed: list[Run]) -> int:
    if results["counts"][ERROR]:
        return 2
    if results["baseline"] is None:
        return int(results["counts"][SAME] < len(results["tapes"]))
    verdicts = {run.result.verdict.name for run in changed}
    is_cleared = results["baseline"]["verdict"] == statistics.NO_REGRESSION
    return int(not is_cleared or results["not_run"] > 0 or verdicts == {UNKNOWN})
