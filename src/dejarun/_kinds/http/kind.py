"""The kind of HTTP requests, model calls among them."""

from __future__ import annotations

from collections.abc import Sequence
from fnmatch import fnmatch
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from dejarun._kinds.http import cookies, ignored_hosts, matching
from dejarun._kinds.kind import Answers, AnyRun, AnyTape, Call, Kind, Request, as_bytes
from dejarun._patterns import lazy
from dejarun._providers import endpoints
from dejarun._providers.endpoints import compacts, counts_tokens
from dejarun._providers.model_calls import is_model_call
from dejarun._redaction import http
from dejarun._values import Data

if TYPE_CHECKING:
    from dejarun._kinds.comparing import Comparer, Difference
    from dejarun._settings import Settings
    from dejarun._tape.reader import Recording
    from dejarun._tape.records import Begin

_REPLIES_AS_MODEL = "replies_as_model"  # a key of `extra`: whether the tape's replies from its endpoint are a model's
_LABELS_A_PROMPT = lazy(r"(\w*metadata|labels|user|safety_identifier|prompt_cache_key|\w*trace\w*|\w*session\w*)\b")
_INDEX = lazy(r"\[\d+\]")
_CHECKSUM_HEADER = lazy(r"(?i)etag|x-goog-hash|(.*-)?(digest|md5|sha(1|256|512)|crc(32c?|64nvme))")


def is_model(kind: str, request: Request) -> bool:
    """Whether a call asks a model to generate or embed."""
    if kind != "http" or request.get("method") != "POST":
        return False
    if _path_settles_it(path := urlsplit(request["url"]).path):
        return True
    known = request.get("extra", {}).get(_REPLIES_AS_MODEL)
    return is_model_call(path, http.decode_body(request["headers"], request["body"]), known)


def _path_settles_it(path: str) -> bool:
    """`:predict` may be any model on Vertex."""
    return endpoints.names_model(path) and not path.endswith(":predict") and not counts_tokens(path)


def _headers_of(op: str, value: Data) -> list[list[str]]:
    return (value.get("headers") or []) if op.endswith("head") and isinstance(value, dict) else []


class Http(Kind):
    step = "http"
    opening_op = "head"
    takes_any_value = True

    # Matching

    essence = staticmethod(matching.essence)
    matched_parts = staticmethod(matching.matched_parts)
    hidden_edits = staticmethod(matching.hidden_edits)
    advice = staticmethod(ignored_hosts.advice)

    def is_plainly_same(self, comparer: Comparer, recording: Recording, begin: Begin, now: Request) -> bool:
        if not recording.has_body(begin, now["body"]):  # this spares parsing the history at each turn
            return False
        if now == (then := begin.request | {"body": now["body"]}):
            return True
        return matching.head(comparer, now) == matching.head(comparer, then)

    def differences(self, recorded: Any, now: Any) -> list[Difference]:
        """The body is the root of its own paths."""
        found = super().differences(recorded, now)
        for each in found:
            each["path"] = "$" + each["path"][6:] if each["path"].startswith("$.body") else each["path"][2:]
        return found

    def rules_to_ignore(self, request: Request, found: Sequence[Difference], in_a_tool: bool) -> list[str]:
        """Of a request to a model, only what labels it is offered. The rest is the prompt and its parameters."""
        rules = []
        for path, now in ((each["path"], each.get("now")) for each in found):
            part, _, name = path.partition(".")
            if part in ("headers", "query"):
                rules.append(f"{part.removesuffix('s')}:{name.partition('[')[0]}")
            elif in_a_tool and isinstance(now, int | float) and path.count(".") == 1:
                return []  # an amount, most likely, which is the tool's work
            elif part == "$" and name and (_LABELS_A_PROMPT.match(name) or not is_model("http", request)):
                rules.append(_INDEX.sub("[*]", path))
            else:
                return []
        return rules

    def has_same_target(self, begin: Begin, call: Call) -> bool:
        then, now = ((side["method"], urlsplit(side["url"]).path) for side in (begin.request, call.request))
        return then == now

    def is_required(self, begin: Begin, settings: Settings) -> bool:
        return not ignored_hosts.is_ignored(begin.request["url"], settings.ignore_hosts)

    # Forks

    def informed(self, call: Call, tape: AnyTape) -> Call:
        """Add what the tape knows of the call's endpoint, where its path alone does not tell a model's."""
        if call.request["method"] != "POST" or _path_settles_it(path := urlsplit(call.request["url"]).path):
            return call
        if path not in (known := tape.model_endpoints):
            return call
        extra = call.request.get("extra", {}) | {_REPLIES_AS_MODEL: known[path]}
        return call._replace(request=call.request | {"extra": extra})

    def what(self, call: Call) -> str:
        return "model" if is_model("http", call.request) else f"http:{urlsplit(call.request['url']).hostname}"

    def is_named(self, whats: list[str], call: Call) -> bool:
        if "all" in whats or (what := self.what(call)) in whats:
            return True
        if what == "model":
            return False
        if "model" in whats and (counts_tokens(path := urlsplit(call.request["url"]).path) or compacts(path)):
            return True
        places = (what, "http:" + endpoints.host_of(call.request["url"]))
        return any(fnmatch(place, each) for each in whats if each.startswith("http:") for place in places)

    def writes(self, request: Request) -> bool:
        return str(request.get("method")).upper() not in ("GET", "HEAD", "OPTIONS")

    def only_reads(self, request: Request) -> bool:
        return request.get("method") in ("GET", "HEAD")

    def edited_answers(self, request: Request, value: Any, recorded: Answers) -> Answers:
        if is_model("http", request):
            from dejarun._providers import write_reply

            body = http.decode_body(request["headers"], request["body"])
            content_type, pieces = write_reply.reply(request["url"], body, value)
        else:
            content_type, pieces = "text/plain" if isinstance(value, str) else "application/json", [as_bytes(value)]
        headers = [["content-type", content_type], ["content-length", str(sum(map(len, pieces)))]]
        head = {"status": 200, "reason": "OK", "version": "HTTP/1.1", "headers": headers}
        # Each client takes a reply in the ops that docs/tape-format.md gives for it.
        client = request["extra"].get("client", "")
        pushed = "response." if client in ("aiohttp", "websocket on a loop") else ""
        sent: Answers = [("sent", None)] if client == "http.client" else []
        end = [] if client.startswith("websocket") else [None]  # there a reply's last message ends it
        return [*sent, (f"{pushed}head", head), *((f"{pushed}body", piece) for piece in (*pieces, *end))]

    # Replies that redaction changed

    def note_answer(self, run: AnyRun, op: str, value: Data) -> None:
        if found := [header for name, header in _headers_of(op, value) if name.lower() == "set-cookie"]:
            run.state(cookies.Cookies).received(found)

    def restored_answer(self, run: AnyRun, op: str, value: Data) -> Data:
        if not _headers_of(op, value) or not run.facts(cookies.TABLE):
            return value
        return value | {"headers": cookies.restored(run, value["headers"])}

    def refitted(self, answers: list[Any], recording: Recording) -> list[Any]:
        heads = (each.value for each in answers if each.op.endswith("head") and isinstance(each.value, dict))
        final = next((head for head in heads if head.get("status", 0) >= 200), {})
        if not any(_CHECKSUM_HEADER.fullmatch(name) for name, _ in final.get("headers") or ()):
            return answers
        from dejarun._kinds.http import checksums

        return checksums.fitted_to_body(answers, recording)
