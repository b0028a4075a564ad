"""Finds the CHANGES that had no chance to act in a fork, which therefore shows nothing about them."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._engine.replay import messages
from dejarun._engine.replay.findings import Observed
from dejarun._engine.variable_reads import Reads
from dejarun._fork import variables
from dejarun._providers.endpoints import counts_tokens
from dejarun._providers.model_calls import looks_like_a_prompt

if TYPE_CHECKING:
    from dejarun._analysis import Step
    from dejarun._fork.policy import Fork

_OF_ONE_KIND = ("http:", "socket:", "db")


def check(fork: Fork) -> None:
    """At a fork's end, diverge if one of its changes had no chance to act. Call it in `passthrough`."""
    changes = fork.changes
    named = [what for what in changes.live if what.startswith(_OF_ONE_KIND)]
    if unread := sorted(changes.env.keys() - fork.player.state(Reads).by_anyone):
        _report(fork, f"--env {unread[0]}", "the program never read that variable. Check its name.")
    elif changes.goes_live and (ignored := fork.live_calls.ignored_variables()):
        _report(fork, f"Your {' and '.join(ignored)}", "the program read the recording's.", variables.ways_out(ignored))
    elif (changes.model or changes.params) and not fork.http.models.has_generated:
        _report(fork, "--model" if changes.model else "--param", "no model was asked.", *_why_no_model(fork))
    elif "model" in changes.live and not fork.departed:
        _report(fork, "--live model", "no model was asked.", *_why_no_model(fork))
    elif named and not fork.departed:
        advice = "Check the host. For model steps, use --live model." if ":" in named[0] else "Leave that flag out."
        _report(fork, f"--live {messages.pasteable(named[0])}", "no request went live.", advice)
    elif "model" in changes.live and (steps := _unread_model_calls(fork)):
        summary = "looks like a model call that dejarun cannot read, so it was replayed"
        sentence = f"step {steps[0].n} {summary}"
        fork.findings.drift(Observed("unused", summary, "--live model", sentence=sentence))


def _report(fork: Fork, change: str, why: str, *advice: str) -> None:
    summary = f"{change} had no chance to act"
    fork.findings.diverge(
        Observed("unused", summary, change, advice=advice, sentence=f"{summary}: {why}", untried=True)
    )


def _why_no_model(fork: Fork) -> list[str]:
    if steps := _unread_model_calls(fork):
        host = messages.pasteable(f"http:{urlsplit(steps[0].request['url']).netloc}")
        return [
            f"Step {steps[0].n} looks like a model call, in a format that dejarun cannot read or rewrite.",
            f"If it is one, set the model in the code or with --env, and use --live {host}",
        ]
    if "model" not in fork.changes.live:
        return ["--allow model asks only what the tape cannot answer. To ask everything, use --live model."]
    return [f"The run makes no model call from step {fork.changes.start} on."] * (fork.changes.start > 1)


def _unread_model_calls(fork: Fork) -> list[Step]:
    """The steps that may have asked a model, and were replayed because dejarun cannot read them as that."""
    index, first = fork.player.index, max(fork.changes.start, 1) - 1
    plain = (step for step in index.tape.steps[first:] if step.kind == "http" and not step.in_child)
    taped = {entry.begin.id for entry in index.steps if entry.used} - fork.replaced
    replayed = ((step, urlsplit(step._begin.request.get("url", "")).path) for step in plain if step.id in taped)
    return [step for step, path in replayed if not counts_tokens(path) and looks_like_a_prompt(step._posted())]
