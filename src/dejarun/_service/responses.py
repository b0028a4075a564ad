"""What a replayed request answered: shown to the user, and compared with the tape as standard output is."""

import json
import sys
from typing import Any

from dejarun._engine.replay import messages
from dejarun._engine.replay.findings import Observed
from dejarun._engine.replay.player import Player
from dejarun._kinds.comparing import differences
from dejarun._service.request import Handling
from dejarun._tape.records import RESPONSE_HEAD
from dejarun._values import Data, values


def _gather(pieces: list[tuple[str, Data]]) -> dict[str, Any]:
    head: dict[str, Data] = next((value for op, value in reversed(pieces) if op == RESPONSE_HEAD), {})
    rest = [value for op, value in pieces if op != RESPONSE_HEAD]
    if head:
        body = b"".join(each for each in rest if isinstance(each, bytes)).decode(errors="backslashreplace")
        return {**head, "body": body}
    return {"result": values.plain(rest[0] if len(rest) == 1 else rest)} if rest else {}


def show(handling: Handling) -> None:
    response = _gather(handling.responded or [])
    if "status" in response:
        print(f"{handling.name} -> {response['status']}", flush=True)
        print(messages.printable(response["body"]).rstrip("\n"))
    elif response:
        print(f"{handling.name} -> {json.dumps(response['result'], default=repr, ensure_ascii=False)}")
    sys.stdout.flush()


def compare(player: Player, handling: Handling, error: BaseException | None) -> None:
    """Compare the response with the tape. Another status is another ending. Exceptions are compared elsewhere."""
    if handling.status is not None:
        player.declare("outcome", "status", handling.status)
    if player.changes.is_fork or player.findings.divergence is not None or not player.recording.complete:
        return
    if (error is None) != (player.facts("outcome").get("exception") is None):
        return
    entry = player.index.steps[0]
    both = _gather([(sent.op, sent.value) for sent in entry.sent]), _gather(handling.responded or [])
    then, now = (player.comparer.redacted(side, addresses=True) for side in both)
    seen = Observed("stdout", "The response differs:", "the response", differences=[*differences(then, now)])
    if then.get("status") != now.get("status"):
        summary = f"The recording answered with {then.get('status')}; the replay with {now.get('status')}."
        raise player.findings.diverge(seen._replace(reason="ending", summary=summary))
    if seen.differences and not player.is_edited():
        raise player.findings.diverge(seen)
    if seen.differences:
        player.findings.drift(seen._replace(summary="the response differs from the recording"))
