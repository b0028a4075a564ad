"""A model request in no provider's format. `sources.py` reads one, and the writers take it."""

import json
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dejarun._errors import DejarunError
from dejarun._providers.parts import Json


class Untranslatable(DejarunError):
    """A request holds something that another provider cannot be given, and that matters.

    Attributes:
        what: Its name, as a phrase.
        param: The parameter of the request that holds it, if it can be left out.
    """

    def __init__(self, what: str, param: str = "") -> None:
        super().__init__(f"{what} cannot be translated")
        self.what, self.param = what, param


class Media(NamedTuple):
    """An image or a PDF, given either in base64 or by its URL."""

    type: str
    data: str = ""
    url: str = ""

    @property
    def is_image(self) -> bool:
        return self.type.startswith("image/")

    @property
    def as_url(self) -> str:
        return self.url or f"data:{self.type};base64,{self.data}"


class Signed(NamedTuple):
    """What a provider gave with a tool call, wants back in later turns, and the program's format has no place for.

    Attributes:
        id: The provider's own id of the call.
        fields: Further fields of the call, such as a signature.
        reasoning: What stood before the turn's first call, in the provider's format.
    """

    id: str | None
    fields: Json
    reasoning: list[Json]


class Memory:
    """What the target gave with each tool call so far. One is shared by all the requests of a run."""

    def __init__(self) -> None:
        self._calls: dict[tuple[str | None, str], Signed] = {}

    def keep(self, call: Json, signed: Signed) -> None:
        self._calls[call["id"], _content(call)] = self._calls[None, _content(call)] = signed

    def recall(self, call: Json) -> Signed | None:
        """Some formats have no ids, so there the name and the arguments must do."""
        return self._calls.get((call.get("id") or None, _content(call)))


def _content(call: Json) -> str:
    return json.dumps([call.get("name"), call.get("arguments")], sort_keys=True)


class Call(NamedTuple):
    id: str
    name: str
    arguments: Any
    signed: Signed | None = None

    @property
    def fields(self) -> Json:
        return self.signed.fields if self.signed else {}

    @property
    def as_text(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else json.dumps(self.arguments, ensure_ascii=False)


@dataclass
class Message:
    """Attributes: `answers`, the call whose result a message of the role `tool` holds."""

    role: str
    parts: list[str | Media] = field(default_factory=list)
    calls: list[Call] = field(default_factory=list)
    answers: Call = field(default_factory=lambda: Call("", "", {}))
    is_error: bool = False

    @property
    def text(self) -> str:
        return "\n".join(part for part in self.parts if isinstance(part, str))

    @property
    def media(self) -> list[Media]:
        return [part for part in self.parts if isinstance(part, Media)]

    @property
    def reasoning(self) -> list[Json]:
        return [block for call in self.calls if call.signed for block in call.signed.reasoning]


@dataclass
class Question:
    """All that is asked.

    Attributes:
        tools: Each has `name`, `description`, `parameters` as JSON Schema, and `strict`.
        choice: `auto`, `none` or `required`, if the request says.
        forced: The tool that must be called.
        schema: Of the reply, if that must be JSON. An empty one allows any.
        settings: Those of `options.SETTINGS`, under OpenAI's names.
        origins: The request's own name for each setting, and for `choice`.
        losses: What is left out or changed, and is harmless.
        renamed: The program's name of each tool that the target knows by another.
        cut_at: The stop sequences that the target cannot be given.
    """

    messages: list[Message] = field(default_factory=list)
    tools: list[Json] = field(default_factory=list)
    choice: str | None = None
    forced: str | None = None
    one_call: bool = False
    schema: Json | None = None
    schema_name: str = "reply"
    settings: Json = field(default_factory=dict)
    origins: dict[str, str] = field(default_factory=dict)
    losses: list[str] = field(default_factory=list)
    renamed: dict[str, str] = field(default_factory=dict)
    cut_at: list[str] = field(default_factory=list)

    def lose(self, sentence: str) -> None:
        if sentence not in self.losses:
            self.losses.append(sentence)

    def leave_out(self, param: str) -> None:
        self.lose(f"the parameter {param} is left out")

    def settings_as(self, **names: str) -> Json:
        """The settings that a format has, under its names. The others are lost."""
        for name in self.settings:
            if name not in names:
                self.leave_out(self.origins[name])
        return {names[name]: value for name, value in self.settings.items() if name in names}
