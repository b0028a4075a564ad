"""Reads a call as an access to a store, so that a fork can tell bookkeeping, and the reads that depend on it."""

import posixpath
from contextlib import suppress

from dejarun._kinds.http.kind import is_model
from dejarun._kinds.kind import ADAPTER, WRITES, Answers, Request, first_result
from dejarun._kinds.stores import keyed, sql, web
from dejarun._kinds.stores.access import ANYWHERE, Access, text_of
from dejarun._values import Data

_ANYWHERE = frozenset([ANYWHERE])
_OF_A_PIPELINE = ("pipeline", "end the pipeline", "sync the pipeline", "fetch results")  # psycopg's


def access_of(kind: str, name: str, request: Request) -> Access | None:
    """What a call does, or None if it uses no store that is understood."""
    with suppress(LookupError, TypeError, ValueError, AttributeError, StopIteration):  # a tape may hold anything
        if ADAPTER in request or kind == "db":
            return _of_a_driver(name, request)
        if kind == "http" and not is_model(kind, request):
            return web.access(request)
        if kind == "socket":
            return _of_a_socket(name, request)
        if kind == "file":
            return _of_a_file(request)
    return None


def as_answered(kind: str, access: Access, answers: Answers) -> Access:
    """A recorded call's access, now that its answer is known."""
    if kind == "http" and access.effect == "write" and not web.is_acknowledged(access, answers):
        return access._replace(effect="both", reads=access.writes)
    if kind == "db" and access.shape.startswith("pipeline:") and _brings_rows(answers):
        return access._replace(effect="both", reads=_ANYWHERE)
    return access


def _brings_rows(answers: Answers) -> bool:
    """Whether a pipeline's answer holds the result of a query that was sent before it."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        return any(result.get("columns") for _, result in first_result(answers)["connection"].get("results", ()))
    return False


def _of_a_driver(name: str, request: Request) -> Access | None:
    store, op = f"{request.get(ADAPTER, '')} {request.get('database', '')}".strip(), request.get("op")
    if "commands" in request:
        return keyed.redis(store, request["commands"]) if op != "receive" else None
    if "sql" in request:
        access = sql.access(store, request["sql"], request.get("parameters"))
        return access._replace(rows=len(request["parameters"])) if op == "executemany" else access
    if op in ("commit", "rollback"):
        return Access(store, "steer", op)
    if op in _OF_A_PIPELINE:
        return Access(store, "steer", f"pipeline: {op}")
    values = {key: value for key, value in request.items() if key != "extra"}
    shape = " ".join([name.partition(" ")[0], *sorted(values)])
    if request.get("extra", {}).get(WRITES) is False:
        return Access(store, "read", shape, values, _ANYWHERE)
    if ADAPTER in request:
        return Access(store, "write", shape, values, writes=_ANYWHERE)
    return Access(store, "both", shape, values, _ANYWHERE, _ANYWHERE)  # a copy of the whole database


def _of_a_socket(name: str, request: Request) -> Access | None:
    protocol, address, sent = request["protocol"], request["address"], request["send"]
    writes = request["extra"].get(WRITES)
    if protocol in ("mysql", "postgresql"):
        return _of_sql_messages(f"{address}/{request.get('database', '')}", sent, protocol == "mysql")
    if protocol == "mongodb":
        return keyed.mongodb(address, sent, writes)
    if protocol == "resp" and isinstance(sent, list):
        return keyed.redis(address, sent)
    if protocol == "memcached":
        return keyed.memcached(address, sent, writes)
    if protocol == "smtp" and writes:
        return Access(address, "write", name, sent, writes=_ANYWHERE)
    return None


def _of_sql_messages(store: str, sent: Data, backslashes: bool) -> Access:
    parts = [part if isinstance(part, dict) else {"sql": part} for part in (sent if isinstance(sent, list) else [sent])]
    if not (statements := [part for part in parts if "sql" in part]):
        return Access(store, "steer", repr(sent))  # it only prepares one
    text = "; ".join(text_of(part["sql"]) for part in statements)
    return sql.access(store, text, [each for part in statements for each in part.get("parameters", ())], backslashes)


def _of_a_file(request: Request) -> Access | None:
    """Only a file's name counts here. Its content is sent after the call."""
    if request["op"] in ("chmod", "chown"):  # it changes no content, and goes with the write that made the file
        given = {name: request[name] for name in ("path", "mode", "uid", "gid") if name in request}
        return Access("files", "write", f"{request['op']} {_like(request['path'])}", given)
    if request["op"] not in ("write", "rename", "remove"):
        return None
    paths = [request[key] for key in ("path", "to") if key in request]
    shape = " ".join([request["op"], *map(_like, paths), *request.get("flags", ())])
    return Access("files", "write", shape, paths, writes=frozenset(paths))


def _like(path: str) -> str:
    return f"{posixpath.dirname(path)}/*{posixpath.splitext(path)[1]}"
