"""The patches that a service's recording and a request's replay both need."""

from dejarun._engine.run import Run
from dejarun._service import first_use, shared
from dejarun._session import lifecycle


def prepare(run: Run) -> None:
    lifecycle.prepare(run)
    shared.install()
    first_use.install()
