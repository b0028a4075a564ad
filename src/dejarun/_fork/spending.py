"""`--max-usd` in a fork. The launcher looks the prices up, so that the program's process need not load them."""

from __future__ import annotations

from _thread import allocate_lock
from typing import TYPE_CHECKING

from dejarun._analysis import ModelStep, Tape
from dejarun._analysis.labels import money
from dejarun._engine.changes import Changes
from dejarun._engine.replay.findings import Observed
from dejarun._providers import prices, rewrite
from dejarun._providers.forecast import Forecast
from dejarun._providers.parts import Json, Reply
from dejarun._redaction import http
from dejarun._settings import Rates

if TYPE_CHECKING:
    from dejarun._engine.replay.findings import Findings


def with_cap(changes: Changes, tape: Tape, max_usd: float) -> Changes:
    """The changes, with the prices of the models that they may ask. Raises `UnknownPrice`."""
    known, rates = prices.of_this_project(), {}
    steps = [step for step in tape.steps[max(changes.start, 1) - 1 :] if isinstance(step, ModelStep)]
    usages = [step.expected_usage for step in steps]
    largest = max((usage["input_tokens"] for usage in usages), default=0)
    for step in {(each.provider, each.name, each.model): each for each in steps}.values():
        is_replaced = changes.model is not None and step.name != "embeddings"
        names = [changes.model] if is_replaced else [step.model, step.requested_model]
        if (found := next(filter(None, (known.rates(step.provider, name, largest) for name in names)), None)) is None:
            raise prices.UnknownPrice(names[-1] or names[0])
        rates[str(names[-1])] = list(found)
    forecast = Forecast()
    for step, usage in zip(steps, usages, strict=True):
        forecast = forecast.after(step._posted(), usage)
    return changes._replace(max_usd=max_usd, rates=rates, forecast=list(forecast))


class Spending:
    """Stops a fork before a live model call that could take it past its cap, with the calls that are under way."""

    def __init__(self, changes: Changes, findings: Findings) -> None:
        self._changes, self._findings = changes, findings
        self._held: dict[int, tuple[Rates, float]] = {}  # for the calls under way, by the ids of their bodies
        self._spent, self._dearest, self._forecast = 0.0, changes.dearest_usd, Forecast(*changes.forecast)
        self._lock = allocate_lock()

    def take(self, request: Json, is_embedding: bool) -> None:
        changes = self._changes
        model = rewrite.requested_model(request) if is_embedding or not changes.model else changes.model
        if str(model) not in changes.rates:
            raise self._findings.give_up(
                f"--max-usd has no price for {model}, which the recording did not ask. Name it with --model."
            )
        rates = Rates(*changes.rates[str(model)])
        usage = self._forecast.usage(_body(request), {} if is_embedding else changes.params)
        held = rates.usd(usage | {"output_tokens": 0}) if is_embedding else max(rates.usd(usage), self._dearest)
        with self._lock:
            if held <= (left := (changes.max_usd or 0) - self._spent):
                self._held[id(request["body"])], self._spent = (rates, held), self._spent + held
                return
        summary = "Stopped: this live model call could cost more than --max-usd allows."
        advice = [
            f"It may cost {money(held)}, with a reply of {usage['output_tokens']:,} tokens, and {money(max(left, 0))} "
            "is left. Raise the cap, or lower the request's limit of tokens with --param."
        ]
        raise self._findings.diverge(Observed("budget", summary, "--max-usd", advice=advice))

    def settle(self, request: Json, reply: Reply) -> None:
        """Put what a call has cost in place of what was set aside."""
        if (taken := self._held.pop(id(request["body"]), None)) is not None:
            usage = prices.counted_or_guessed(reply.usage, len(request["body"]), len(f"{reply.text}{reply.tool_calls}"))
            cost = 0.0 if reply.error else taken[0].usd(usage)
            with self._lock:
                self._spent, self._dearest = self._spent + cost - taken[1], max(self._dearest, cost)
                self._forecast = self._forecast.after(_body(request), usage)


def _body(request: Json) -> bytes:
    return http.decode_body(request["headers"], request["body"])
