"""Asks the model that `--judge-model` names about a run's reply."""

import os
from contextlib import closing

from dejarun._analysis import ModelStep, Tape
from dejarun._errors import DejarunError
from dejarun._experiments.budget import Budget
from dejarun._experiments.resample.client import Failed, Sender
from dejarun._experiments.resample.questions import Question
from dejarun._experiments.suite import judging, verdicts
from dejarun._experiments.suite.verdicts import CUT, ERROR, UNKNOWN, Verdict
from dejarun._providers import rewrite, translation

_REPLY_TOKENS = 100  # that a judgement is expected to take


def check(recorded: Tape, model: str | None, max_usd: float | None) -> None:
    """Raise `DejarunError` now if the judge could not be asked, or its calls could not be priced."""
    if (step := judging.last_reply(recorded)) is not None:
        question = _question([], step, _target(step, model))
        if max_usd is not None:
            question.check_price()


def verdict_on(new: Tape, recorded: Tape, criteria: list[str], model: str | None, budget: Budget) -> Verdict:
    """The verdict on a run that passes in all else. Without a model's name, the recording's model judges."""
    if (step := judging.last_reply(new)) is None:
        return Verdict(UNKNOWN, "has no reply to judge", "No model of this run gave a reply in words.", reason="check")
    question = _question(criteria, step, _target(judging.last_reply(recorded) or step, model))
    with closing(Sender(budget)) as sender:
        reply = sender.ask(question)
    if reply is None:
        return Verdict(CUT)
    if isinstance(reply, Failed):
        return Verdict(ERROR, "the judge could not be asked", f"the judge: {reply.message}", is_transient=True)
    return verdicts.judged(judging.read(question.without_key(reply.text), question.model))._replace(step=step.n)


def _target(recorded: ModelStep, model: str | None) -> translation.Target:
    """A plain name is asked where the recording was made, so that a tape's text goes to nobody new unasked."""
    if model is not None and (named := translation.parse(model, recorded.provider == "ollama")) is not None:
        return named
    if (translated := translation.parse(recorded.translated_to or "")) is not None:
        return translated._replace(model=model or translated.model)
    name, url = model or recorded.requested_model or recorded.model, str(recorded.request.get("url"))
    own = translation.parse(f"{recorded.provider}:{name}") if url.startswith("http") else None
    if own is None or not own.serves(url, os.environ):
        raise DejarunError(
            "--judge needs to know where to ask its model. Set the variable that holds the recording's base URL, or "
            f"name the provider too, as in --judge-model {rewrite.family_of(name) or 'openai'}:{name or 'NAME'}."
        )
    return own


def _question(criteria: list[str], step: ModelStep, target: translation.Target) -> Question:
    asking = translation.translate_prompt(judging.prompt(criteria, step), [], {}, target, os.environ)
    sent = asking.url, asking.headers, asking.body, asking.key
    return Question(*sent, model=target.model, provider=target.provider, reply_tokens=_REPLY_TOKENS)
