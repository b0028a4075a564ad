"""LangGraph's SQLite savers make their tables in whichever request comes first. That is no step of any request."""

from types import ModuleType
from typing import Any

from dejarun._engine import context
from dejarun._service.shared import waits
from dejarun.ext import Lane, patch_method


def patch_saver(module: ModuleType) -> None:
    @patch_method(module.SqliteSaver, "setup")
    def _(lane: Lane, real: Any, self: Any) -> None:
        if not (lane.run.is_request and lane.run.replaying):  # a request's tape has nothing of it to answer with
            with context.passthrough(lane.run.is_request):
                real(self)


def patch_async_saver(module: ModuleType) -> None:
    @patch_method(module.AsyncSqliteSaver, "setup")
    async def _(lane: Lane, real: Any, self: Any) -> None:
        if not lane.run.is_request:
            await real(self)
        elif (crossing := waits.begin_wait(lane, "tables")) is not None:
            await crossing.answer_async("result", lambda: real(self), waits.NOTHING, last=True)
