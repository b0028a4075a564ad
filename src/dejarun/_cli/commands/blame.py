"""`dejarun blame`."""

import argparse
import json
import math
import os
import shlex
import tempfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from dejarun._analysis import ModelStep, Step, Tape
from dejarun._analysis.labels import money
from dejarun._cli import change_flags
from dejarun._cli.render.progress import progress
from dejarun._cli.render.terminal import inert
from dejarun._errors import DejarunError, say
from dejarun._experiments import blame, budget
from dejarun._experiments.suite import checks, trial, verdicts
from dejarun._fork import validate
from dejarun._providers import prices
from dejarun._store.archive import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = (
        "%(prog)s TAPE [CHANGES] [--check FILE.py:FUNC] [--trials K] [--max-calls N] [--max-usd DOLLARS] [--json] "
        "[-- CMD]\n       %(prog)s TAPE --step N [--model M] [--param K=JSON] [--base-url URL] [--trials K] "
        "[--max-calls N] [--max-usd DOLLARS] [--json]"
    )
    parser.epilog = (
        "The model is always live, and --live adds to it. Exits with 0 if a cause is named, and else with 1."
    )
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or its prefix, or `last`")
    parser.add_argument("--check", metavar="FILE.py:FUNC", help="(recorded, new) -> bool (default: it did not fail)")
    parser.add_argument(
        "--trials",
        metavar="K",
        type=int,
        default=10,
        help="runs from each step that is tried, or with --step asks of each prompt that is counted (default: 10)",
    )
    parser.add_argument("--step", metavar="N", type=int, help="find the part of this step's prompt that decided it")
    parser.add_argument("--base-url", metavar="URL", help="with --step, send the calls here")
    budget.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    change_flags.add_arguments(parser)
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    if args.trials < 1:
        raise DejarunError("--trials must be at least 1.")
    caps, tape = budget.Budget.of(args), Tape(resolve(args.tape))
    if args.step is not None:
        from dejarun._cli import blame_step

        return blame_step.run(args, tape, caps)
    if args.base_url is not None:
        raise DejarunError("--base-url goes with --step. Without that, the program chooses where its calls go.")
    check = checks.load(args.check) if args.check else checks.not_failed
    changes = change_flags.keywords(args)
    changes["live"] = list(dict.fromkeys(["model", *args.live]))
    validate.resolve(tape, **changes, max_usd=caps.max_usd)
    steps = [
        step.n for step in tape.steps if step.n and step.n >= (args.from_ or 0) and _is_live(step, changes["live"])
    ]
    hints: Counter[str] = Counter()
    more = "More --trials"
    if check(tape, tape):
        finding = blame.Finding("passes", None, [])
    elif not steps:
        raise DejarunError("the tape has no model step to go live from. Name what else may be live, with --live.")
    else:
        _announce(tape, steps, args, caps)
        with (
            tempfile.TemporaryDirectory(prefix="dejarun-blame-") as folder,
            closing(_Prober(tape, changes, check, args, folder, caps)) as prober,
        ):
            finding, hints = blame.search(steps, prober.probe), prober.hints
            more = f"A higher {caps.flags}" if prober.is_spent else more
    if args.json:
        tallies = [each._asdict() | {"interval": each.interval} for each in finding.tallies]
        print(json.dumps({"step": finding.step, "verdict": finding.verdict, "steps": tallies}, indent=2))
    else:
        lines = _report(tape, finding, hints, args.tape, more) + _offer(tape, finding, args.tape)
        print("\n".join(map(inert, lines)))
    return 0 if finding.verdict in ("blamed", "passes") else 1


def _is_live(step: Step, live: list[str]) -> bool:
    if step.id is None or step.in_child or step.retry_of:
        return False
    what = f"tool:{step.name}" if step.kind == "tool" else step.kind
    if step.kind == "http":
        url = urlsplit(step.request["url"])
        return "all" in live or f"http:{url.hostname}" in live or f"http:{url.netloc}" in live
    return what in live or ("all" in live and step.inside is None and step.kind != "note")


def _announce(tape: Tape, steps: list[int], args: argparse.Namespace, caps: budget.Budget) -> None:
    probes = min(len(steps), math.ceil(math.log2(len(steps) + 1)) + 1)
    middle = steps[(len(steps) - 1) // 2]
    live = [step for step in tape.steps[middle - 1 :] if isinstance(step, ModelStep)]
    runs = probes * args.trials
    tokens = sum((step.usage.get(kind) or 0) for step in live for kind in ("input_tokens", "output_tokens"))
    size = f" and {runs * tokens:,} tokens" if tokens else ""
    if live and (usd := prices.total(_expected_usd(step, args.model) for step in live if not step.error)) is not None:
        size += f" ({money(runs * usd)})"
    plan = f"{args.trials} runs from each of about {probes} steps"
    say(f"expect about {runs * len(live):,} live model calls{size}: {plan}.{caps}")


def _expected_usd(step: ModelStep, model: str | None) -> float | None:
    if model is None or step.name == "embeddings":
        return step.price(step.expected_usage)
    rates = prices.of_this_project().rates(step.provider, model, step.expected_usage["input_tokens"])
    return None if rates is None else rates.usd(step.expected_usage)


class _Prober:
    def __init__(
        self,
        tape: Tape,
        changes: dict[str, Any],
        check: checks.Check,
        args: argparse.Namespace,
        folder: str,
        caps: budget.Budget,
    ) -> None:
        self._tape, self._changes, self._check, self._args, self._folder = tape, changes, check, args, folder
        self._caps, self.is_spent = caps, False
        self.hints: Counter[str] = Counter()  # why runs stopped
        # Runs that share a budget, or that act on the world, take turns.
        alone = caps.is_capped or {*changes["live"], *changes.get("allow", ())} != {"model"}
        self._pool = ThreadPoolExecutor(1 if alone else min(4, os.cpu_count() or 1))
        self._runners: dict[int, trial.Runner] = {}  # by thread

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        for runner in self._runners.values():
            runner.close()

    def _trial(self, n: int, index: int) -> trial.Trial | None:
        calls, usd = self._caps.left
        if calls == 0 or self.is_spent:
            self.is_spent = True
            return None
        changes = self._changes | {"from_": n, "max_calls": calls, "max_usd": usd, "dearest_usd": self._caps.dearest}
        output = os.path.join(self._folder, f"{n}-{index}.tape")
        runner = self._runners.setdefault(threading.get_ident(), trial.Runner())
        done = runner.run(self._tape.path, self._args.command, changes, output)
        if usd is not None and done.model_calls:
            self._caps.spend(done.model_calls, verdicts.spent(new := Tape(output)), verdicts.dearest(new))
        else:
            self._caps.spend(done.model_calls, None)
        if (finding := done.report["divergence"]) and finding["reason"] == "budget":
            self.is_spent = True
            return None  # cut short by the cap, which says nothing of the run
        return done

    def probe(self, n: int) -> blame.Tally | None:
        trials = passed = stopped = 0
        with progress() as show:
            for done in filter(None, self._pool.map(partial(self._trial, n), range(self._args.trials))):
                trials, stopped = trials + 1, stopped + done.stopped
                if finding := done.report["divergence"]:
                    self.hints.update(finding["ways_on"][:1] or finding["message"].splitlines()[:1])
                else:
                    assert done.tape is not None
                    passed += self._check(self._tape, Tape(done.tape))
                show(f"live from step {n}: run {trials} of {self._args.trials}")
        if not trials:
            say(f"the calls that {self._caps.flags} allows are used up")
            return None
        say(f"live from step {n}: {passed} of {trials} runs passed" + (f", {stopped} stopped" if stopped else ""))
        return blame.Tally(n, trials, passed, stopped)


def _describe(step: Step) -> str:
    if isinstance(step, ModelStep):
        calls = (f"{call['name']}({json.dumps(call['arguments'], ensure_ascii=False)})" for call in step.tool_calls)
        text = f"the model called {', '.join(calls)}" if step.tool_calls else f"the model said {step.text!r}"
    else:
        text = f"{step.kind} {step.name} gave {json.dumps(step.response, ensure_ascii=False)}"
    return text if len(text) <= 200 else text[:199] + "…"


def _report(tape: Tape, finding: blame.Finding, hints: Counter[str], name: str, more: str) -> list[str]:
    if finding.verdict == "passes":
        return ["Nothing to blame: the recorded run passes the check. If it is a bad run, say why with --check."]
    if finding.step is not None:
        lines = [f"Step {finding.step} doomed the run: {_describe(tape.steps[finding.step - 1])}"]
        lines.append("It is the last step from which the run can still be rescued.")
    elif finding.verdict == "no step":
        lines = ["No step is at fault: the run fails even when it is live from its start."]
        lines.append("Look at the code and the prompts, let a tool be live with --live, or try --reorder for a race.")
    else:
        lines = [f"Cannot tell: the evidence is too thin. {more} may settle it."]
    lines += ["", "  live from   runs   passed   failed   stopped   pass rate (95% interval)"]
    for each in finding.tallies:
        low, high = each.interval
        counts = f"{each.trials:>4}   {each.passed:>6}   {each.failed:>6}   {each.stopped:>7}"
        lines.append(f"  step {each.n:<6} {counts}   {low:.0%} to {high:.0%}" + "   <-" * (each.n == finding.step))
    if hints:
        lines += ["", "A stopped run asked for something that the tape cannot answer, and counts neither way."]
        lines += [f"  {count} times: {hint}" for hint, count in hints.most_common(3)]
    if finding.step is not None:
        lines += ["", f"  Inspect it:    dejarun show {shlex.quote(name)} --step {finding.step}"]
    return lines


def _offer(tape: Tape, finding: blame.Finding, name: str) -> list[str]:
    """The command that asks why, of the first decision from the guilty step on, or else of the last that acted."""
    decisions = [each for each in tape.decisions if finding.step and (each.step.n or 0) >= finding.step][:1]
    decisions = decisions or [each for each in tape.decisions if each.tool_calls] or tape.decisions
    if not decisions:
        return []
    command = shlex.join(["dejarun", "blame", name, "--step", str(decisions[-1].step.n)])
    lead = [] if finding.step else ["", "--step finds the part of a step's prompt that caused its decision."]
    return [*lead, f"  Ask why:       {command}"]
