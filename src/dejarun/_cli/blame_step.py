"""`dejarun blame --step`: which part of a step's prompt caused its decision."""

import argparse
import json
import os
import sys

from dejarun import _settings
from dejarun._analysis import Tape
from dejarun._analysis.labels import counted, money
from dejarun._cli import change_flags
from dejarun._cli.render import causes_report
from dejarun._cli.render.progress import progress
from dejarun._cli.render.terminal import Terminal, inert
from dejarun._errors import DejarunError, say
from dejarun._experiments.budget import Budget
from dejarun._experiments.causes.inquiry import Inquiry, deciding_step
from dejarun._experiments.resample.questions import Options
from dejarun._providers.translation.targets import check_base


def run(args: argparse.Namespace, tape: Tape, budget: Budget) -> int:
    options, step = _options(args), deciding_step(tape, args.step)
    inquiry = Inquiry(tape, step, options, args.trials, budget, _settings.load(_settings.find_project()).volatile)
    _announce(inquiry, budget)
    if step.n != args.step:
        say(f"step {args.step} is a tool's call, and the model asked for it at step {step.n}")
    is_interrupted = False
    try:
        with progress() as show:
            inquiry.run(lambda calls: show(f"{counted(calls, 'call')} so far"))
    except KeyboardInterrupt:
        is_interrupted = True
    result = inquiry.to_json()
    if args.json:
        print(json.dumps(result, indent=2))
    else:
        terminal = Terminal(sys.stdout)
        for line in causes_report.lines(result, args.tape, terminal):
            terminal.write(line)
    return 130 if is_interrupted else 0 if result["causes"] else 2 if inquiry.trouble else 1


def _options(args: argparse.Namespace) -> Options:
    changes = change_flags.keywords(args)
    model, params = changes.pop("model", None), changes.pop("param", {})
    unused = [f"--{name.rstrip('_')}" for name in changes] + ["--check"] * bool(args.check)
    if unused := unused + ["-- CMD"] * bool(args.command):
        raise DejarunError(f"--step only asks the model, and runs no code. Leave out {', '.join(unused)}, or --step.")
    if model is not None and not model.strip():
        raise DejarunError("--model is empty. Name a model, or leave it out to ask the recorded one.")
    if args.base_url is not None:
        check_base("--base-url", args.base_url)
    return Options(model, args.base_url, os.environ, params)


def _announce(inquiry: Inquiry, budget: Budget) -> None:
    calls, question = inquiry.expected_calls, inquiry.question
    price = "" if (usd := question.usd()) is None else f" ({money(calls * usd)})"
    say(
        f"expect about {calls:,} calls and {calls * sum(question.tokens):,} tokens{price} to find one cause among "
        f"{counted(len(inquiry.prompt.passages), 'passage')}, to {inert(question.target)}.{budget}"
    )
