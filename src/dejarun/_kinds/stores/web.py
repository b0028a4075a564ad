"""What an HTTP request does to its host. A POST may well be a query, so only its reply shows it to be a write."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any
from urllib.parse import parse_qsl, urlsplit

from dejarun._kinds.kind import Answers, Request
from dejarun._kinds.stores.access import ANYWHERE, Access, text_of, without_ids
from dejarun._providers.endpoints import host_of
from dejarun._redaction import http

_QUERY = re.compile(r"(?i)search|query|graphql|retriev|rerank|moderat|embed|lookup|classif|predict|token|login|auth\b")
_COMMON_PREFIX = re.compile(r"api|rest|v\d+(\.\d+|[a-z]+\d*)?|")
# The fields of a receipt, and the words with which it says that all went well.
_RECEIPT = re.compile(
    r"ok|success(es|ful)?|saved|stored|written|logged|recorded|accepted|acknowledged|received|queued|sent|done|n|count"
    r"|(created|updated|inserted|upserted|deleted|saved)(_?(at|count|rows))?|(.*_)?(id|uuid|key|rev)s?|etag|version|seq"
    r"|ts|time(stamp)?|took|object|type|url|self|location|errors?|rows|size|bytes"
)
_SAYS_WELL = re.compile(
    r"(?i).*\b(ok|success\w*|saved|stored|written|logged|recorded|accepted|acknowledged|received|queued|sent|done"
    r"|created|updated|inserted|deleted|completed|thanks|20\d)\b.*|"
)
# The words with which a field or a path says that it measures texts, or that it counts or adds up.
_OF_TEXTS = re.compile(r"char(acter)?s?|words?|tokens?|lines|len(gth)?|size|bytes|hash|digest|checksum")
_OF_AMOUNTS = re.compile(r"n|num|counts?|totals?|sum|summary|stat(istic)?s|metrics|usage|used|spen[dt]|costs?|usd"
                         r"|balance|quota|budget|credits?|remaining|average|avg|mean")  # fmt: skip
_LONGEST_RECEIPT = 60  # of one that is a sentence


def access(request: Request) -> Access | None:
    """None for a message of JSON-RPC, which posts whether it reads or writes."""
    url, method = urlsplit(request["url"]), str(request["method"]).upper()
    body = _parsed(http.decode_body(request["headers"], request["body"]), request["headers"])
    if isinstance(body, dict) and "jsonrpc" in body:
        return None
    parts = url.path.split("/")
    root = next((part for part in parts if not _COMMON_PREFIX.fullmatch(part)), ANYWHERE)
    places = frozenset([root.partition(".")[0].removesuffix("s") or ANYWHERE])
    path = without_ids("/".join(parts[:-1]) if method == "PUT" and len(parts) > 2 else url.path)
    query = dict(parse_qsl(url.query))
    shape = " ".join(
        [method, path, *sorted(query), *(sorted(map(without_ids, body)) if isinstance(body, dict) else ())]
    )
    store, values = host_of(request["url"]), {"path": parts, "query": query, "body": body}
    if method in ("GET", "HEAD", "OPTIONS"):
        return Access(store, "read", shape, values, places)
    if method == "POST" and _QUERY.search(url.path):
        return Access(store, "both", shape, values, places, places)
    return Access(store, "write", shape, values, writes=places)


def is_acknowledged(sent: Access, answers: Answers) -> bool:
    """Whether a reply only says that a write was taken. Any other may be an answer to what was asked."""
    heads = [value for op, value in answers if http.is_op(op, "head") and isinstance(value, dict)]
    if not heads or not 200 <= heads[-1].get("status", 0) < 300:
        return False
    if heads[-1]["status"] in (201, 204) or not sent.shape.startswith("POST"):
        return True
    pieces = (value for op, value in answers if http.is_op(op, "body") and isinstance(value, bytes))
    reply = _parsed(http.decode_body(heads[-1].get("headers"), b"".join(pieces)), [])
    if reply == []:  # nothing was found
        return False
    echoes = [value for _, value in _fields(sent.values["body"], "") if isinstance(value, str)]
    return all(_is_of_a_receipt(name, value) or value in echoes for name, value in _fields(reply, ""))


def shows(reply: Any, write: Access) -> bool:
    """Whether a reply holds every text that a write sent, so that it is a view of what that wrote."""
    sent = {value for _, value in _fields(write.values["body"], "") if isinstance(value, str) and value}
    held = (each for _, value in _fields(reply, "") for each in (value if isinstance(value, list) else [value]))
    return bool(sent) and sent <= {value for value in held if isinstance(value, str)}


def may_be_a_total(read: Access, reply: Any, changed: Collection[str], is_in_a_tool: bool) -> bool:
    """Whether a host may work a reply out from writes to its other paths, in which these sorts of value have changed.

    Anything may follow from a plain value. A conversation's size is of no concern to a tool, and its wording to
    anything, unless the names say so.
    """
    if "plain" in changed or "packed" in changed or ("measure" in changed and not is_in_a_tool):
        return True
    if "measure" not in changed and "wording" not in changed:
        return False
    fields = _words(name for name, _ in _fields(reply, ""))
    path = _words([*read.values["path"], *read.values["query"]])
    counting = path + fields if "measure" in changed else path
    return any(map(_OF_TEXTS.fullmatch, path + fields)) or any(map(_OF_AMOUNTS.fullmatch, counting))


def _words(names: Iterable[str]) -> list[str]:
    return [word.lower() for name in names for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)]


def _is_of_a_receipt(name: str, value: Any) -> bool:
    if name in ("", "status", "result", "message", "detail", "code"):
        return value in (None, True) or (len(str(value)) <= _LONGEST_RECEIPT and bool(_SAYS_WELL.fullmatch(str(value))))
    return bool(_RECEIPT.fullmatch(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()))


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """Each innermost value with its field's name. A list that holds no object counts as one value."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _fields(item, key)
    elif isinstance(value, list) and any(isinstance(item, dict) for item in value):
        if name in ("results", "hits", "matches", "items", "data", "documents"):
            yield name, value  # the ids of what was found are no receipt
        for item in value:
            yield from _fields(item, name)
    else:
        yield name, value


def _parsed(body: bytes, headers: list[list[str]]) -> Any:
    if any(name.lower() == "content-type" and "x-www-form-urlencoded" in value for name, value in headers):
        return dict(parse_qsl(text_of(body)))
    try:
        return json.loads(body)
    except (ValueError, RecursionError):
        return text_of(body).strip()
