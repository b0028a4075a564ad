"""Notes which variables a fork reads, so that it can tell whether a changed one had a chance to act."""

from dejarun._engine.run import Run


class Reads:
    """Which variables a fork has read: `by_anyone`, and `by_the_project`, whose own code asked for them."""

    def __init__(self, run: Run) -> None:
        self.by_anyone: set[str] = set()
        self.by_the_project: set[str] = set()


def reads_of(run: Run) -> Reads | None:
    """Those of the fork that `run` is, or sets up: a service reads most of its variables as it is imported."""
    whole = run.set_up()
    return whole.state(Reads) if whole.is_fork else None
