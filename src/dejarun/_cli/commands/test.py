"""`dejarun test`."""

import argparse
import json
import math
import os
import sys
from collections import Counter
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any

from dejarun import _settings
from dejarun._analysis.diff import LEVELS
from dejarun._analysis.labels import counted
from dejarun._cli import change_flags
from dejarun._cli.render import test_reports
from dejarun._cli.render.progress import progress
from dejarun._cli.render.terminal import Terminal, inert
from dejarun._errors import DejarunError, say
from dejarun._experiments.suite import jobs, local, planning, totals
from dejarun._experiments.suite.folder import Folder
from dejarun._experiments.suite.running import Running, Scheduler
from dejarun._experiments.tape_paths import find_tapes
from dejarun._session.output_paths import check_report
from dejarun._tape import store

_TIMEOUT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PATH... [CHANGES] [options] [-- CMD]"
    parser.epilog = (
        "CMD replaces the recorded commands. Exits with 0 if every tape is the same, or with --baseline if there is no "
        "regression; with 1 if not; and with 2 if a tape could not be tested."
    )
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", help="a tape, a folder of tapes, a run id or `last` (default: the store)")
    add("--level", choices=LEVELS, default="decision", help="what must stay the same (default: decision)")
    add("--check", metavar="FILE.py:FUNC", help="(recorded, new) -> bool, which alone judges a run that ends")
    add("--trials", metavar="K", type=int, default=1, help="runs of each tape")
    add("--baseline", action="store_true", help="run the unchanged set-up too, and fail only beyond chance")
    add("--max-calls", metavar="N", type=int, help="the most live model calls in all")
    add(
        "--timeout", metavar="SECONDS", type=float, default=_TIMEOUT, help=f"for one run (default: {_TIMEOUT}; 0: none)"
    )
    add("--jobs", metavar="N", type=int, help="runs at once (default: one for each processor)")
    add("--cluster", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    add("--junit", metavar="FILE", help="write the results here as JUnit XML")
    add("--markdown", metavar="FILE", help="write a summary for a pull request here")
    add("--json", action="store_true", help="print the results as JSON")
    change_flags.add_arguments(parser)
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    project = _settings.find_project()
    _settings.load(project)
    request = _request(args, project)
    with redirect_stdout(sys.stderr):  # what a check prints must not end up amid the JSON
        if args.check:
            jobs.load_check(args.check)
        plan = planning.make(request, project, has_keys=args.cluster is None)
        folder = Folder(project, args.paths, request)
        running = Running(plan, folder, args.max_calls)
        _announce(request, plan, running, folder, args.max_calls)
        interrupted = False
        try:
            with progress() as show:
                advance = partial(show, partial(_done_so_far, running, len(plan.jobs)))
                advance()
                running.run(_scheduler(args, request.job()), advance)
        except KeyboardInterrupt:
            interrupted = True
    results = totals.gather(request, plan, running, change_flags.as_words(args))
    folder.close(results, running.is_over)
    for path, render in ((args.junit, test_reports.junit), (args.markdown, test_reports.markdown)):
        if path:
            with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(render(results))
    if results["not_run"] and args.max_calls is not None and not interrupted:
        say("the calls that --max-calls allows are used up")
    _print(results, args.json)
    return 130 if interrupted else int(results["exit_code"])


def _check_arguments(args: argparse.Namespace) -> None:
    for flag, least in (("trials", 1), ("jobs", 1), ("max_calls", 0), ("timeout", 0)):
        if (value := getattr(args, flag)) is not None and not least <= value < math.inf:
            raise DejarunError(f"--{flag.replace('_', '-')} must be a number of at least {least}.")
    for flag in ("check", "cluster", "model", "junit", "markdown"):
        if (value := getattr(args, flag)) is not None and not value.strip():
            raise DejarunError(f"--{flag} is empty. Give it a value, or leave it out.")
    for flag in ("junit", "markdown"):
        if path := getattr(args, flag):
            if not os.path.lexists(parent := os.path.dirname(os.path.abspath(path))):
                os.makedirs(parent)
            check_report(path, f"--{flag}")


def _request(args: argparse.Namespace, project: str) -> planning.Request:
    if not args.paths and not store.url() and not os.path.isdir(store.location(project)):
        raise DejarunError("no tapes were named, and the store has none. Name some, or make one with `dejarun record`.")
    tapes = find_tapes(args.paths or [store.url() or os.path.relpath(store.location(project))], project)
    changes = change_flags.keywords(args)
    request = planning.Request(tapes, args.command, changes, args.level, args.check, args.trials, args.baseline)
    if args.baseline and not request.job().may_be_live:
        say("nothing is live, so no change is chance, and no baseline is run")
        return request._replace(baseline=False)
    return request


def _scheduler(args: argparse.Namespace, job: jobs.Job) -> Scheduler:
    """Runs that share a budget take turns, and so do those that act on the world, unless --jobs says otherwise."""
    shares_budget = args.max_calls is not None and bool({"model", "all"} & job.may_be_live)
    at_once = 1 if shares_budget else args.jobs
    if args.cluster is not None:
        cluster = import_module("dejarun._experiments.cluster.scheduler")
        return partial(cluster.run, args.cluster, at_once=at_once, timeout=args.timeout or None)
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return partial(local.run, at_once=at_once or (1 if job.acts else processors), timeout=args.timeout or None)


def _announce(
    request: planning.Request, plan: planning.Plan, running: Running, folder: Folder, max_calls: int | None
) -> None:
    job = request.job()
    if running.todo and {"model", "all"} & job.may_be_live:
        calls, tokens = (sum(plan.estimates[each.number][at] for each in running.todo) for at in (0, 1))
        about = "about" if {"model", "all"} & job.live else "up to about"
        cap = "" if max_calls is None else f" It stops at {counted(max_calls, 'call')}."
        size = f"{counted(len(running.todo), 'run')} of {counted(len({each.tape for each in running.todo}), 'tape')}"
        say(f"expect {about} {counted(calls, 'live model call')} and {counted(tokens, 'token')}, in {size}.{cap}")
    if running.todo and job.acts:
        say(inert(f"each run may really use {', '.join(sorted(job.may_be_live - {'model'}))}"))
    if running.resumed:
        say(f"resuming, with {counted(running.resumed, 'run')} already made. To start over, delete {folder.journal}")
    for note in plan.notes:
        say(inert(note))


def _done_so_far(running: Running, total: int) -> str:
    counts = Counter(run.result.verdict.name for run in running.runs.values())
    parts = [f"{counts[name]:,} {name}" for name in totals.VERDICTS if counts[name]]
    parts += [counted(running.calls, "live call")] * bool(running.calls)
    return ", ".join([f"{len(running.runs):,} of {counted(total, 'run')}", *parts])


def _print(results: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=2))
    else:
        terminal = Terminal(sys.stdout)
        for line in test_reports.text(results, terminal):
            terminal.write(line)
    sys.stdout.flush()
    if errors := [tape for tape in results["tapes"] if tape["verdict"] == "error"]:
        say(inert(f"{counted(len(errors), 'tape')} could not be tested. {errors[0]['tape']}: {errors[0]['summary']}"))
