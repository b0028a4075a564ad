"""The CHANGES of a replay: what is edited, what goes live, and what is tolerated."""

from typing import Any, NamedTuple

from dejarun._values import Data


class Changes(NamedTuple):
    """Checked against a tape by `validate.resolve`. Every field is JSON, so that it can travel to the program.

    Attributes:
        steps: The answer to give, by the id of a crossing, as text.
        tools: The answer to every call of a tool, by its name.
        defaults: The same, for the calls that the tape lacks.
        other_defaults: The same for calls of any other kind, by their WHAT.
        start: Steps before this one must replay.
        snapshots: The snapshot that answered each model name.
        env: The variables that the program is given in place of the recorded ones. None unsets one.
        max_calls: The most live model calls.
        max_usd: The most to spend on them, by `rates`: for each model's name, the fields of `Rates`.
        forecast: The fields of the `Forecast` that the recorded calls give.
        dearest_usd: The most that one call of this command has cost so far.
        new_run: It is a fork although nothing is set or live, so that edited code may end as it likes.
        entry: The app or function that handles a request, in place of the recorded one.
        typed: The flags that asked for all this, for people to read on the fork's tape.
    """

    steps: dict[str, Data] = {}  # noqa: RUF012
    tools: dict[str, Data] = {}  # noqa: RUF012
    defaults: dict[str, Data] = {}  # noqa: RUF012
    live: list[str] = []  # noqa: RUF012
    allow: list[str] = []  # noqa: RUF012
    start: int = 0
    model: str | None = None
    params: dict[str, Any] = {}  # noqa: RUF012
    snapshots: dict[str, str] = {}  # noqa: RUF012
    loose: bool = False
    reorder: int | None = None
    max_calls: int | None = None
    new_run: bool = False
    env: dict[str, str | None] = {}  # noqa: RUF012
    other_defaults: dict[str, Data] = {}  # noqa: RUF012
    max_usd: float | None = None
    rates: dict[str, list[float]] = {}  # noqa: RUF012
    forecast: list[int] = []  # noqa: RUF012
    dearest_usd: float = 0.0
    entry: str | None = None
    typed: list[str] = []  # noqa: RUF012

    @property
    def goes_live(self) -> bool:
        return bool(self.live or self.allow)

    @property
    def named(self) -> list[str]:
        """Every WHAT that may go live."""
        return [*self.live, *self.allow]

    @property
    def is_fork(self) -> bool:
        """Whether the replay is a new run."""
        has_answers = self.steps or self.tools or self.defaults or self.other_defaults
        return bool(has_answers or self.goes_live or self.new_run or self.env)

    @property
    def may_write(self) -> bool:
        """Whether something that is named may change files, so that the kernel cannot forbid it."""
        return any(what != "model" and not what.startswith(("http:", "socket:")) for what in self.named)
