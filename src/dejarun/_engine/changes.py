"""The CHANGES of a replay: what is edited, what goes live, and what is tolerated."""

from __future__ import annotations

from fnmatch import fnmatch
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from dejarun._engine.seam import Call
from dejarun._providers.endpoints import host_of
from dejarun._providers.model_calls import counts_tokens, is_model_call
from dejarun._redaction import http
from dejarun._values import Data

# A key of a request's `extra`: whether the tape's replies from its endpoint are a model's.
REPLIES_AS_MODEL = "replies_as_model"


class Changes(NamedTuple):
    """Checked against a tape by `requested.resolve`. Every field is JSON, so that it can travel to the program.

    Attributes:
        steps: The answer to give, by the id of a crossing, as text.
        tools: The answer to every call of a tool, by its name.
        defaults: The same, for the calls that the tape lacks.
        start: Steps before this one must replay.
        snapshots: The snapshot that answered each model name.
        env: The variables that the program is given in place of the recorded ones. None unsets one.
        max_calls: The most live model calls.
        new_run: It is a fork although nothing is set or live, so that edited code may end as it likes.
    """

    steps: dict[str, Data] = {}  # noqa: RUF012
    tools: dict[str, Data] = {}  # noqa: RUF012
    defaults: dict[str, Data] = {}  # noqa: RUF012
    live: list[str] = []  # noqa: RUF012
    allow: list[str] = []  # noqa: RUF012
    start: int = 0
    model: str | None = None
    params: dict[str, Any] = {}  # noqa: RUF012
    snapshots: dict[str, str] = {}  # noqa: RUF012
    loose: bool = False
    reorder: int | None = None
    max_calls: int | None = None
    new_run: bool = False
    env: dict[str, str | None] = {}  # noqa: RUF012

    @property
    def goes_live(self) -> bool:
        return bool(self.live or self.allow)

    @property
    def is_fork(self) -> bool:
        """Whether the replay is a new run."""
        return bool(self.steps or self.tools or self.defaults or self.goes_live or self.new_run or self.env)

    @property
    def may_write(self) -> bool:
        """Whether something that is named may change files, so that the kernel cannot forbid it."""
        return any(what != "model" and not what.startswith(("http:", "socket:")) for what in (*self.live, *self.allow))


def is_model(kind: str, request: dict[str, Data]) -> bool:
    if kind != "http" or request.get("method") != "POST":
        return False
    known = request.get("extra", {}).get(REPLIES_AS_MODEL)
    return is_model_call(urlsplit(request["url"]).path, http.decode_body(request["headers"], request["body"]), known)


def hosted_in(body: Data) -> list[list[str]]:
    """The WHATs that name each tool which acts, and which a model request lets the provider run."""
    import json

    from dejarun._providers import hosted_tools

    try:
        body = json.loads(body) if isinstance(body, bytes) else body
    except ValueError:
        return []
    return [[f"tool:{name}" for name in each] for each in hosted_tools.acting(body if isinstance(body, dict) else {})]


def what_is(call: Call) -> str:
    """The WHAT that names a call."""
    if call.kind == "tool":
        return f"tool:{call.name}"
    if call.kind == "http":
        return "model" if is_model("http", call.request) else f"http:{urlsplit(call.request['url']).hostname}"
    if call.kind == "socket" and "address" in call.request:
        what = call.request.get("extra", {}).get("what")
        return what if what in ("db", "model") else f"socket:{call.request['address']}"
    return call.kind if call.kind in ("db", "file", "process") else "all"


def names(whats: list[str], call: Call) -> bool:
    """Whether any of `whats` covers a call."""
    what = what_is(call)
    if "all" in whats or what in whats:
        return True
    if call.kind == "socket" and "address" in call.request and what != "model":
        address = call.request["address"]
        places = (f"socket:{address}", f"socket:{address.rpartition(':')[0] or address}")
        return any(fnmatch(place, each) for each in whats if each.startswith("socket:") for place in places)
    if not what.startswith("http:"):
        return False
    if "model" in whats and counts_tokens(urlsplit(call.request["url"]).path):
        return True
    with_port = "http:" + host_of(call.request["url"])
    return any(fnmatch(name, each) for each in whats if each.startswith("http:") for name in (what, with_port))
