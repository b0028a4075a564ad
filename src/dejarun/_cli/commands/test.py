"""`dejarun test`."""

import argparse
import json
import math
import os
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from importlib import import_module
from typing import Any, TextIO

from dejarun import _settings
from dejarun._analysis.diff import LEVELS
from dejarun._analysis.labels import counted, money
from dejarun._cli import change_flags, filter_flags, upload
from dejarun._cli.render import test_reports
from dejarun._cli.render.progress import progress
from dejarun._cli.render.terminal import Line, Terminal, inert
from dejarun._errors import DejarunError, say
from dejarun._experiments import budget
from dejarun._experiments.suite import acceptance, jobs, local, planning, totals, updating
from dejarun._experiments.suite.folder import Folder
from dejarun._experiments.suite.running import Running, Scheduler
from dejarun._experiments.tape_paths import find_tapes
from dejarun._providers import prices
from dejarun._session.output_paths import check_report
from dejarun._tape import store

_TIMEOUT = 300


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s PATH... [--update[=all]] [FILTERS] [CHANGES] [options] [-- CMD]"
    parser.epilog = (
        "CMD replaces the recorded commands. Exits with 0 if every tape is the same or was updated, or with --baseline "
        "if there is no regression; with 1 if not; and with 2 if a tape could not be tested or written."
    )
    add = parser.add_argument
    add("paths", metavar="PATH", nargs="*", help="a tape, a folder of tapes, a run id or `last` (default: the store)")
    add("--level", choices=LEVELS, default="decision", help="what must stay the same (default: decision)")
    add("--check", metavar="FILE.py:FUNC", help="(recorded, new) -> bool, which alone judges a run that ends")
    add("--trials", metavar="K", type=int, default=1, help="runs of each tape")
    add("--baseline", action="store_true", help="run the unchanged set-up too, and fail only beyond chance")
    add("--judge", metavar="TEXT", action="append", default=[], help="have a model judge if this is true of the reply")
    add("--judge-model", metavar="M", help="the model that judges, or PROVIDER:NAME (default: the recorded one)")
    budget.add_arguments(parser)
    add(
        "--timeout", metavar="SECONDS", type=float, default=_TIMEOUT, help=f"for one run (default: {_TIMEOUT}; 0: none)"
    )
    add("--jobs", metavar="N", type=int, help="runs at once (default: one for each processor)")
    add("--cluster", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    add("--junit", metavar="FILE", help="write the results here as JUnit XML")
    add("--markdown", metavar="FILE", help="write a summary for a pull request here")
    add("--json", action="store_true", help="print the results as JSON")
    change_flags.add_arguments(parser, compares_models=True)
    # Two flags, since one with an optional value would take the PATH that follows it.
    update = partial(add, dest="update", action="store_const")
    update("--update", const=planning.PASSED, help="replace each tape whose new run passes with that run")
    update("--update=all", const=planning.ALL, help="accept the changed runs too, after showing them")
    filter_flags.add_arguments(parser)
    parser.set_defaults(command=[])


def run(args: argparse.Namespace) -> int:
    _check_arguments(args)
    project, caps = _settings.find_project(), budget.Budget.of(args)
    _settings.load(project)
    request = _request(args, project)
    with redirect_stdout(sys.stderr):  # what a check prints must not end up amid the JSON
        if args.check:
            jobs.load_check(args.check)
        plan = planning.make(request, project, has_keys=args.cluster is None, max_usd=caps.max_usd)
        folder = Folder(project, [*args.paths, *filter_flags.as_words(args)], request)
        running = Running(plan, folder, caps)
        _announce(request, plan, running, folder)
        interrupted = False
        try:
            with progress() as show:
                advance = partial(show, partial(_done_so_far, running, len(plan.jobs)))
                advance()
                running.run(_scheduler(args, request.job(), caps), advance)
        except KeyboardInterrupt:
            interrupted = True
    results = totals.gather(request, plan, running, change_flags.as_words(args))
    runs, is_over = [run for _, run in sorted(running.runs.items())], running.is_over
    has_shown = False
    if request.update and interrupted:
        say("interrupted, so no tape was updated")
        is_over, results["update"] = False, None
    elif request.update:
        accepts_changes = False
        if has_shown := request.update == planning.ALL and bool(changed := updating.changed_runs(runs)):
            _write(test_reports.groups, results, sys.stderr if args.json else sys.stdout)
            accepts_changes = _is_agreed(len(changed))
        is_over &= updating.carry_out(results, runs, project, accepts_changes)
    if not interrupted and (request.update or not _why_no_update(args)):
        results["next"] = updating.advice(results, runs, request, _typed(args))
    is_waiting = any(run.job.tape not in results["updated"] for run in updating.changed_runs(runs))
    folder.close(results, is_over, is_waiting)
    for path, render in ((args.junit, test_reports.junit), (args.markdown, test_reports.markdown)):
        if path:
            with open(path, "w", encoding="utf-8", errors="backslashreplace") as file:
                file.write(render(results))
    if results["not_run"] and caps.is_capped and not interrupted:
        say(f"the calls that {caps.flags} allows are used up")
    for note in results["notes"][len(plan.notes) :]:  # the plan's were announced
        say(inert(note))
    _print(results, args.json, has_shown)
    if results["updated"]:
        upload()
    return 130 if interrupted else int(results["exit_code"])


def _is_agreed(changed: int) -> bool:
    """Ask whether to accept the changed runs, if someone is there to answer."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return True
    print(f"Accept {counted(changed, 'changed run')}? [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _why_no_update(args: argparse.Namespace) -> str | None:
    """Why these flags cannot be those of an update, if so."""
    for name, why in acceptance.FALSIFYING.items():
        if getattr(args, name) not in (None, []):
            return f"--{name} would falsify the tapes, since {why}. To keep such a run, use `dejarun replay -o FILE`."
    if args.trials > 1 or args.baseline or len(args.models) > 1:
        return "--trials, --baseline and several models make many runs, and a tape holds one. Judge first, then update."
    if args.cluster is not None:
        return "--cluster would give the tapes a worker's folder and packages, and no commit. Update on this machine."
    return None


def _typed(args: argparse.Namespace) -> updating.Typed:
    words = [*args.paths, *filter_flags.as_words(args)]
    for name, default in (
        ("level", "decision"),
        ("check", None),
        ("max_calls", None),
        ("max_usd", None),
        ("timeout", _TIMEOUT),
    ):
        if (value := getattr(args, name)) != default:
            words += [f"--{name.replace('_', '-')}", str(value)]
    return updating.Typed(words, change_flags.as_words(args), args.command)


def _check_arguments(args: argparse.Namespace) -> None:
    if args.update and (why := _why_no_update(args)):
        raise DejarunError(f"nothing was updated: {why}")
    if args.update and "all" in args.paths and not os.path.exists("all"):
        raise DejarunError("there is no folder `all`. To accept changed runs, write --update=all.")
    for flag, least in (("trials", 1), ("jobs", 1), ("timeout", 0)):
        if (value := getattr(args, flag)) is not None and not least <= value < math.inf:
            raise DejarunError(f"--{flag.replace('_', '-')} must be a number of at least {least}.")
    for flag in ("check", "cluster", "model", "junit", "markdown"):
        if (value := getattr(args, flag)) is not None and not value.strip():
            raise DejarunError(f"--{flag} is empty. Give it a value, or leave it out.")
    if not all(text.strip() for text in (*args.judge, *args.models, args.judge_model or "a name")):
        raise DejarunError("--judge, --judge-model or --model is empty. Give it a value, or leave it out.")
    if args.judge_model is not None and not args.judge:
        raise DejarunError('--judge-model has nothing to judge. Add, say, --judge "is polite and states the amount".')
    for flag in ("junit", "markdown"):
        if path := getattr(args, flag):
            if not os.path.lexists(parent := os.path.dirname(os.path.abspath(path))):
                os.makedirs(parent)
            check_report(path, f"--{flag}")


def _request(args: argparse.Namespace, project: str) -> planning.Request:
    if not args.paths and not store.url() and not os.path.isdir(store.location(project)):
        raise DejarunError("no tapes were named, and the store has none. Name some, or make one with `dejarun record`.")
    names = args.paths or [store.url() or os.path.relpath(store.location(project))]
    if not (tapes := find_tapes(names, project, filter_flags.chosen(args))):
        filters = shlex.join(filter_flags.as_words(args))
        raise DejarunError(inert(f"no tape in {', '.join(names)} matches {filters}, so nothing was tested."))
    changes = change_flags.keywords(args)
    request = planning.Request(
        tapes, args.command, changes, args.level, args.check, args.trials, args.baseline, args.update
    )._replace(models=args.models, judge=args.judge, judge_model=args.judge_model)
    if args.baseline and not request.job().may_be_live:
        say("nothing is live, so no change is chance, and no baseline is run")
        return request._replace(baseline=False)
    return request


def _scheduler(args: argparse.Namespace, job: jobs.Job, caps: budget.Budget) -> Scheduler:
    """Runs that share a budget take turns, and so do those that act on the world, unless --jobs says otherwise."""
    at_once = 1 if caps.is_capped and job.asks_a_model else args.jobs
    if args.cluster is not None:
        cluster = import_module("dejarun._experiments.cluster.scheduler")
        return partial(cluster.run, args.cluster, at_once=at_once, timeout=args.timeout or None)
    processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return partial(local.run, at_once=at_once or (1 if job.acts else processors), timeout=args.timeout or None)


def _announce(request: planning.Request, plan: planning.Plan, running: Running, folder: Folder) -> None:
    job = request.job()
    if running.todo and job.asks_a_model:
        estimates = [plan.estimates[each.number] for each in running.todo]
        calls, tokens = sum(each.calls for each in estimates), sum(each.tokens for each in estimates)
        about = "about" if {"model", "all"} & job.live else "up to about"
        usd = prices.total(each.usd for each in estimates)
        cap = ("" if usd is None else f" That is {about} {money(usd)}.") + str(running.budget)
        size = f"{counted(len(running.todo), 'run')} of {counted(len({each.tape for each in running.todo}), 'tape')}"
        say(f"expect {about} {counted(calls, 'live model call')} and {counted(tokens, 'token')}, in {size}.{cap}")
    if running.todo and job.asks_a_model and plan.broken:  # so that nobody pays for the rest unawares
        path, why = next(iter(plan.broken.items()))
        say(inert(f"{counted(len(plan.broken), 'tape')} will be left out. {path}: {why.splitlines()[0]}"))
    if running.todo and job.acts:
        say(inert(f"each run may really use {', '.join(sorted(job.may_be_live - {'model'}))}"))
    if running.resumed:
        say(f"resuming, with {counted(running.resumed, 'run')} already made. To start over, delete {folder.journal}")
    for note in plan.notes:
        say(inert(note))


def _done_so_far(running: Running, total: int) -> str:
    counts = Counter(run.result.verdict.name for run in running.runs.values())
    parts = [f"{counts[name]:,} {name}" for name in totals.VERDICTS if counts[name]]
    parts += [counted(running.budget.calls, "live call")] * bool(running.budget.calls)
    return ", ".join([f"{len(running.runs):,} of {counted(total, 'run')}", *parts])


def _write(lines: Callable[[dict[str, Any], Terminal], Iterator[Line]], results: dict[str, Any], to: TextIO) -> None:
    terminal = Terminal(to)
    for line in lines(results, terminal):
        terminal.write(line)
    to.flush()


def _print(results: dict[str, Any], as_json: bool, has_shown_groups: bool) -> None:
    if as_json:
        print(json.dumps(results, indent=2), flush=True)
    else:
        if not has_shown_groups:
            _write(test_reports.groups, results, sys.stdout)
        _write(test_reports.summary, results, sys.stdout)
    if errors := [tape for tape in results["tapes"] if tape["verdict"] == "error"]:
        say(inert(f"{counted(len(errors), 'tape')} could not be tested. {errors[0]['tape']}: {errors[0]['summary']}"))
