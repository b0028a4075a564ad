"""`dejarun resample`: how often each recorded decision holds."""

import argparse
import json
import os
import sys
from collections import Counter
from collections.abc import Iterator
from itertools import groupby

from dejarun import _settings
from dejarun._analysis.labels import counted
from dejarun._cli.render.progress import progress
from dejarun._cli.render.terminal import Line, Terminal, inert
from dejarun._errors import DejarunError, say
from dejarun._experiments.resample.questions import Options
from dejarun._experiments.resample.routes import check_base
from dejarun._experiments.resample.sampling import Resampling, Tally
from dejarun._experiments.tape_paths import find_tapes

_MOST_SHOWN = 5


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if every decision held, 1 if one did not, and 2 if that is unknown or on trouble."
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a tape, a folder of tapes, a run id or `last`")
    parser.add_argument("--model", metavar="M", help="ask this model (default: the snapshot that answered)")
    parser.add_argument("--trials", metavar="K", type=_positive, default=1, help="ask each prompt K times (default: 1)")
    parser.add_argument("--base-url", metavar="URL", help="send the calls here, as in http://localhost:8080/v1")
    parser.add_argument("--max-calls", metavar="N", type=_positive, help="make at most N calls, retries included")
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.model is not None and not args.model.strip():
        raise DejarunError("--model is empty. Name a model, or leave it out to ask the recorded one.")
    if args.base_url is not None:
        check_base("--base-url", args.base_url)
    project = _settings.find_project()
    options, volatile = Options(args.model, args.base_url, os.environ), _settings.load(project).volatile
    work = Resampling(find_tapes(args.paths, project), options, args.trials, args.max_calls, volatile)
    _announce(work, args.trials)
    interrupted = False
    try:
        with progress() as show:
            work.run(lambda over: show(f"{over:,} of {work.planned:,} trials"))
    except KeyboardInterrupt:
        interrupted = True
    if args.json:
        print(json.dumps(work.to_json(), indent=2))
    else:
        terminal = Terminal(sys.stdout)
        for line in _report(work):
            terminal.write(line)
        sys.stdout.flush()
    for why in dict.fromkeys(list(work.sender.given_up.values())):
        say(inert(f"gave up: {why}"))
    if interrupted:
        return 130
    if any(tally.instead for tally in work.tallies):
        return 1
    return 0 if all(tally.trials for tally in work.tallies) and not (work.sender.given_up or work.unjudged) else 2


def _announce(work: Resampling, trials: int) -> None:
    steps = len(work.tallies)
    tokens_in, tokens_out = (sum(tally.tokens[side] * tally.planned for tally in work.tallies) for side in (0, 1))
    say(
        f"expect {counted(work.planned, 'call')} for {counted(steps, 'step')}, with about {tokens_in:,} input "
        f"and {tokens_out:,} output tokens, to {inert(', '.join(work.targets))}"
    )
    if work.planned < steps * trials:
        say(f"--max-calls leaves out {steps * trials - work.planned:,} of the {steps * trials:,} trials")


def _report(work: Resampling) -> Iterator[Line]:
    for tape, tallies in groupby(work.tallies, lambda tally: tally.tape):
        yield [(tape, "bold")]
        for tally in tallies:
            yield from _step(tally)
    answered = [tally for tally in work.tallies if tally.trials]
    same, trials = sum(tally.same for tally in answered), sum(tally.trials for tally in answered)
    summary = f"The decision held in {same:,} of {counted(trials, 'trial')}."
    if changed := sum(bool(tally.instead) for tally in answered):
        summary += f" It changed at {changed:,} of {counted(len(answered), 'step')}."
    if failed := sum(tally.failures.total() for tally in work.tallies):
        summary += f" {counted(failed, 'trial')} failed, and did not count."
    if unanswered := len(work.tallies) - len(answered):
        summary += f" {counted(unanswered, 'step')} got no answer."
    yield []
    yield [(summary, "bold")]
    for tape in work.unjudged:
        yield [(f"Unknown for {tape}: free text is all that the model gave, and it differs.", "yellow")]
    if any(tally.recorded.item.minor for tally in answered):
        yield ["Any answer in plain text counts as the same decision: wording is not compared."]
    for reason, count in Counter(each["reason"] for each in work.skipped).items():
        first = next(each for each in work.skipped if each["reason"] == reason)
        more = f" and {count - 1:,} more" if count > 1 else ""
        yield [f"Left out step {first['n']} of {first['tape']}{more}: {reason}."]
    yield from ([note] for note in work.notes)


def _step(tally: Tally) -> Iterator[Line]:
    held = f"{tally.same}/{tally.trials}" if tally.trials else "-"
    style = "red" if tally.instead else "green" if tally.trials else "yellow"
    yield [f"  step {tally.step.n:<3} ", (f"{held:>7}", style), f"  {tally.recorded}"]
    for label, counts in (("instead", tally.instead), ("failed", tally.failures)):
        for words, count in counts.most_common(_MOST_SHOWN):
            yield [(f"{count:>17}x  {label}: ", "dim"), words[:400]]
        if len(counts) > _MOST_SHOWN:
            yield [(f"{'':20}and {len(counts) - _MOST_SHOWN} more: see --json", "dim")]
