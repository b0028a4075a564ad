"""Checks, before anything runs, that a tape's model requests can go to the provider that `--model` names."""

import os

from dejarun import _settings
from dejarun._analysis import ModelStep, Tape
from dejarun._engine import source_digests
from dejarun._engine.changes import Changes
from dejarun._errors import DejarunError
from dejarun._fork.other_provider import refusal
from dejarun._providers import stored_conversations, translation
from dejarun._providers.catalog import PROVIDERS
from dejarun._providers.parts import objects, string, without
from dejarun._providers.translation import Target, Untranslatable

_MOST_CHECKED = 100  # of a longer run a sample is enough, since each request repeats the turns before it


def check(tape: Tape, steps: list[ModelStep], changes: Changes, target: Target) -> list[ModelStep]:
    """Returns those of the steps that still go to their own provider. Raises `DejarunError`."""
    replies = [step for step in steps if step.name != "embeddings"]
    own = [step for step in replies if _goes_there(tape, string(step._begin.request.get("url")), target)]
    others = [step for step in replies if step not in own and "url" in step._begin.request]
    if others or not replies:
        target.route(os.environ)
    if others and not (
        changes.env or _is_edited(tape)
    ):  # or else the requests may be others, which are checked as they come
        for step in others[:: -1 - len(others) // _MOST_CHECKED][::-1]:
            if str(step.id) not in changes.steps:
                _check_step(step, changes, target)
    return own


def _goes_there(tape: Tape, url: str, target: Target) -> bool:
    """A program that took its address from the provider's variable will now take the caller's."""
    follows = any(tape.facts.get("env", {}).get(name) for name in PROVIDERS[target.provider].bases)
    return target.is_spoken_in(url) if follows else target.serves(url, os.environ)


def _is_edited(tape: Tape) -> bool:
    project, sources = _settings.find_project(), tape.facts.get("source", {})
    contents = ((source_digests.read(os.path.join(project, path)), was) for path, was in sources.items())
    return any(content is not None and source_digests.digest(content) != was for content, was in contents)


def _check_step(step: ModelStep, changes: Changes, target: Target) -> None:
    request, stored = step.request, (*stored_conversations.PREVIOUS.values(), "conversation")
    try:
        if isinstance(body := request.get("body"), dict) and "input" in body:  # the fork writes stored turns out
            if step.messages and step.warning:
                raise Untranslatable("a conversation that began before this run")
            request["body"] = body = without(body, *stored)
            if isinstance(body["input"], list):
                body["input"] = [item for item in objects(body["input"]) if item.get("type") != "item_reference"]
        translation.check(request, target, changes.params)
    except Untranslatable as error:
        raise DejarunError(refusal(target, error, f"step {step.n}")) from None
