"""The patches that a service's recording and a request's replay both need."""

from dejarun import _session
from dejarun._boundaries import sharing
from dejarun._engine.run import Run
from dejarun._service import cold


def prepare(run: Run) -> None:
    _session.prepare(run)
    sharing.install()
    cold.install()
