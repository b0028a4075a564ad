"""Finds the CHANGES that had no chance to act in a fork, which therefore shows nothing about them."""

from __future__ import annotations

from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from dejarun._engine.replay import messages
from dejarun._fork import variables
from dejarun._providers.model_calls import looks_like_a_prompt

if TYPE_CHECKING:
    from dejarun._analysis import Step
    from dejarun._fork.policy import Fork

_OF_ONE_KIND = ("http:", "socket:", "db")


def unread_model_calls(fork: Fork) -> list[Step]:
    """The steps that may have asked a model, and were replayed because dejarun cannot read them as that."""
    first = max(fork.changes.start, 1) - 1
    plain = (step for step in fork.tape.steps[first:] if step.kind == "http" and not step.in_child)
    taped = {entry.begin.id for entry in fork.index.steps if entry.used} - fork.replaced
    return [step for step in plain if step.id in taped and looks_like_a_prompt(step._posted())]


def complaint(fork: Fork) -> list[str]:
    """The lines that name the first such change, if there is one. Call it in `passthrough`."""
    changes = fork.changes
    if unread := sorted(changes.env.keys() - fork.state(variables.Reads).by_anyone):
        return [f"--env {unread[0]} had no chance to act: the program never read that variable. Check its name."]
    if fork.goes_live and (ignored := fork.ignored_variables()):
        why = f"Your {' and '.join(ignored)} had no chance to act: the program read the recording's."
        return [why, variables.ways_out(ignored)]
    if (changes.model or changes.params) and not fork.has_generated:
        flag = "--model" if changes.model else "--param"
    elif "model" in changes.live and not fork.departed:
        flag = "--live model"
    elif (named := [what for what in changes.live if what.startswith(_OF_ONE_KIND)]) and not fork.departed:
        advice = "Check the host. For model steps, use --live model." if ":" in named[0] else "Leave that flag out."
        return [f"--live {messages.pasteable(named[0])} had no chance to act: no request went live.", advice]
    else:
        return []
    lines = [f"{flag} had no chance to act: no model was asked."]
    if unknown := unread_model_calls(fork):
        host = messages.pasteable(f"http:{urlsplit(unknown[0].request['url']).netloc}")
        lines.append(f"Step {unknown[0].n} looks like a model call, in a format that dejarun cannot read or rewrite.")
        lines.append(f"If it is one, set the model in the code or with --env, and use --live {host}")
    elif "model" not in changes.live:
        lines.append("--allow model asks only what the tape cannot answer. To ask everything, use --live model.")
    elif changes.start > 1:
        lines.append(f"The run makes no model call from step {changes.start} on.")
    return lines
