"""One request to a model, ready to be sent, and what it costs."""

from dataclasses import replace
from typing import NamedTuple
from urllib.parse import urlsplit

from dejarun._providers import prices, reading
from dejarun._providers.forecast import Forecast
from dejarun._providers.parts import Json, Reply, Unreadable
from dejarun._providers.translation import Translated
from dejarun._providers.translation.aws import Signer


class Question(NamedTuple):
    """One request.

    Attributes:
        notes: How it departs from the recorded one.
        is_pinned: Whether `model` is the recorded snapshot, and not the caller's choice.
        provider, alias: Whose price list it is charged by, and a name to look for there if `model` is not on it.
        answers_as: The model that answered under this name, which for a deployment or a gateway's alias is another.
        reply_tokens: How long its reply is expected to be.
        prompt_tokens: How long it is, if a provider has counted that.
        signer: Signs each attempt for AWS.
        translated: What it was made from, if it was first written for another provider.
    """

    url: str
    headers: dict[str, str]
    body: bytes
    key: str
    model: str
    is_pinned: bool = False
    notes: tuple[str, ...] = ()
    provider: str = ""
    alias: str | None = None
    reply_tokens: int = 0
    prompt_tokens: int | None = None
    signer: Signer | None = None
    translated: Translated | None = None
    answers_as: str | None = None

    @staticmethod
    def of_translated(asking: Translated, reply_tokens: int) -> "Question":
        target = asking.target
        notes = tuple(f"For {target}, {loss}." for loss in asking.losses)
        return Question(
            asking.url, {}, asking.body, asking.key, target.model,
            notes=notes, provider=target.provider, reply_tokens=reply_tokens, translated=asking,
        )  # fmt: skip

    def headers_now(self) -> dict[str, str]:
        """For one attempt. A signature covers the body, and soon expires."""
        if self.translated:
            return replace(self.translated, body=self.body).headers
        return self.headers | (self.signer.headers(self.url, self.body) if self.signer else {})

    def read(self, status: int, body: bytes) -> Reply:
        """What came back. Its `error` is set if that is no model's reply."""
        if self.translated:
            return self.translated.read(status, [], body)
        problem = "the reply is no model's"
        try:
            if answered := reading.read_reply(self.url, lambda: self.body, status, [], body):
                return answered.reply
        except Unreadable as error:
            problem = str(error)
        return Reply(error={"type": f"HTTP {status}", "message": problem})

    def without_key(self, text: str) -> str:
        """A text of the provider's, fit for a report. A very short key is a stand-in, and may be a word."""
        return text.replace(self.key, "[key]") if len(self.key) > 7 else text

    @property
    def tokens(self) -> tuple[int, int]:
        """How many are expected, in and out."""
        return self.prompt_tokens or len(self.body) // prices.BYTES_PER_TOKEN, self.reply_tokens

    @property
    def target(self) -> str:
        return f"{self.model or 'the model'} at {urlsplit(self.url).netloc}"

    def usd(self, reply: Reply | None = None) -> float | None:
        """What its reply cost, or without one what it is expected to cost. None if the price is not known."""
        usage: Json = dict(zip(("input_tokens", "output_tokens"), self.tokens, strict=True))
        if reply is not None:
            usage = prices.counted_or_guessed(reply.usage, len(self.body), len(f"{reply.text}{reply.tool_calls}"))
        answered = (reply and reply.model) or self.answers_as or self.model
        return prices.of_this_project().usd(self.provider, answered, self.alias or self.model, usage)

    def most_usd(self, seen: Forecast) -> float | None:
        """The most that it may cost, after the calls that have been `seen`."""
        recorded = {"input_tokens": self.prompt_tokens, "output_tokens": self.reply_tokens}
        params = {"max_tokens": None} if self.translated and self.translated.has_a_limit_of_ours else {}
        usage, model = seen.after(self.body, recorded).usage(self.body, params), self.answers_as or self.model
        return prices.of_this_project().usd(self.provider, model, self.alias or self.model, usage)

    def check_price(self) -> None:
        """Raises `UnknownPrice` if it cannot be counted against `--max-usd`."""
        if self.usd() is None:
            raise prices.UnknownPrice(self.alias or self.model)
