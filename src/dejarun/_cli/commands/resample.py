"""`dejarun resample`: how often each recorded decision holds."""

import argparse
import json
import os
import sys

from dejarun import _settings
from dejarun._analysis.labels import counted, money
from dejarun._cli.render import resample_report
from dejarun._cli.render.progress import progress
from dejarun._cli.render.terminal import Terminal, inert
from dejarun._errors import DejarunError, say
from dejarun._experiments import budget
from dejarun._experiments.resample.questions import Options
from dejarun._experiments.resample.sampling import Resampling
from dejarun._experiments.tape_paths import find_tapes
from dejarun._providers.translation.targets import check_base


def _positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 up")
    return int(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if every decision held, 1 if one did not, and 2 if that is unknown or on trouble."
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a tape, a folder of tapes, a run id or `last`")
    parser.add_argument("--model", metavar="M", help="NAME or PROVIDER:NAME (default: the snapshot that answered)")
    parser.add_argument("--trials", metavar="K", type=_positive, default=1, help="ask each prompt K times (default: 1)")
    parser.add_argument("--base-url", metavar="URL", help="send the calls here, as in http://localhost:8080/v1")
    budget.add_arguments(parser)
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(args: argparse.Namespace) -> int:
    if args.model is not None and not args.model.strip():
        raise DejarunError("--model is empty. Name a model, or leave it out to ask the recorded one.")
    if args.base_url is not None:
        check_base("--base-url", args.base_url)
    caps, project = budget.Budget.of(args), _settings.find_project()
    options, volatile = Options(args.model, args.base_url, os.environ), _settings.load(project).volatile
    work = Resampling(find_tapes(args.paths, project), options, args.trials, caps.max_calls, volatile, caps.max_usd)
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
        for line in resample_report.lines(work, terminal):
            terminal.write(line)
        sys.stdout.flush()
    for why in dict.fromkeys(list(work.sender.given_up.values())):
        say(inert(f"gave up: {why}"))
    if work.sender.too_dear and (left := work.sender.budget.left[1]) is not None:
        say(f"--max-usd has {money(left)} left, and one more call could cost {money(work.sender.too_dear)}")
    if interrupted:
        return 130
    if any(tally.instead for tally in work.tallies):
        return 1
    return 0 if all(tally.trials for tally in work.tallies) and not (work.sender.given_up or work.unjudged) else 2


def _announce(work: Resampling, trials: int) -> None:
    steps = len(work.tallies)
    tokens_in, tokens_out = (sum(tally.tokens[side] * tally.planned for tally in work.tallies) for side in (0, 1))
    price = "" if (usd := work.expected_usd) is None else f" ({money(usd)})"
    say(
        f"expect {counted(work.planned, 'call')} for {counted(steps, 'step')}, with about {tokens_in:,} input "
        f"and {tokens_out:,} output tokens{price}, to {inert(', '.join(work.targets))}"
    )
    if left_out := steps * trials - work.planned:
        say(f"{work.sender.budget.flags} leaves out {left_out:,} of the {steps * trials:,} trials")
