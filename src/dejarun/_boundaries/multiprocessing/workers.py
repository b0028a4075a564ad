"""The processes behind a pool or a manager, as one step that lasts as long as they do."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dejarun._boundaries.multiprocessing import jobs
from dejarun._boundaries.subprocess.output import Output, Relay
from dejarun._engine.run import Lane
from dejarun._engine.seam import TYPED, Call


class Workers:
    def __init__(self, lane: Lane, kind: str, settings: dict[str, Any]) -> None:
        self.run = run = lane.run
        sharing = run.state(jobs.Sharing)
        sharing.note(child=True)
        self._name = sharing.name(lane, kind)
        self._crossing = lane.begin(Call("process", kind, jobs.describe(run, {"start": kind, **settings})))
        self.only_live = self._crossing.only_live
        self._relay = Relay(run.state(Output))
        self._ended = False

    def start(self, live: Callable[[], Any]) -> Any:
        try:
            result = self._crossing.answer("start", live, TYPED, last=lambda _: False)
        except BaseException:
            self._relay.close()
            raise
        self._relay.start(self._name)
        return result

    def redirecting(self, context: Any) -> jobs.Redirecting:
        """On the live side, as it starts."""
        return jobs.Redirecting(context, self._relay)

    def end(self, live: Callable[[], object]) -> None:
        """`live` returns when the processes have ended."""
        if self._ended or self.run.finished:
            return self.only_live(live)
        self._ended = True
        self._crossing.answer("end", lambda: live() and None, last=True)
        self._relay.close()
        self._relay.catch_up()
