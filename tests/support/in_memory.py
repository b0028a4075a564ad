"""Replays of tapes that are made in memory, for tests that call the engine itself. Nothing is patched."""

import json

from dejarun import _settings
from dejarun._engine.changes import Changes
from dejarun._engine.paths import Paths
from dejarun._engine.record.recorder import Recorder
from dejarun._engine.replay.player import Player
from dejarun._engine.replay.policy import Policy
from dejarun._engine.seam import PLAIN, Call
from dejarun._fork.policy import Fork
from dejarun._redaction.redactor import Redactor
from dejarun._tape.reader import Recording
from dejarun._tape.records import Answer, Begin, End


def tool(name, **arguments):
    return Call("tool", name, {"name": name, "arguments": arguments})


def query(sql, *parameters):
    return Call("db", sql, {"database": "shop.db", "op": "execute", "sql": sql, "parameters": list(parameters)})


def post(url, body, **headers):
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    pairs = [[name.replace("_", "-"), value] for name, value in headers.items()]
    return Call("http", f"POST {url}", {"method": "POST", "url": url, "headers": pairs, "body": content, "extra": {}})


def replay_of(folder, calls, lanes=None, **changes):
    """A player of a tape on which call `n`, counted from 1, was answered with `n`."""
    records = []
    for n, call in enumerate(calls, 1):
        records.append(Begin(n, lanes[n - 1] if lanes else 0, call.kind, call.name, call.request, None, n, True))
        records.append(Answer(n, "result", n, None, n, None, True))
    recording = Recording("run.tape", {"format": 1, "id": "run", "rules": 2}, [*records, End(0, len(calls))])
    settings, paths, wanted = _settings.load(str(folder)), Paths(str(folder)), Changes(**changes)
    redactor = Redactor(settings)
    player = Player(recording, paths, settings, redactor, str(folder), wanted, Fork if wanted.is_fork else Policy)
    if wanted.is_fork:
        player.write_to(Recorder(None, paths, settings, redactor))
    return player


def answer(player, call):
    """Make a call. Returns where its answer came from, and that answer."""
    crossing = player.root.begin(call)
    return crossing.origin, crossing.answer("result", lambda: "from the world", PLAIN, last=True)
