"""Every error that dejarun raises, and how it speaks to people.

Exception
    DejarunError        dejarun could not do the job; the message names the cause and the next step
        TapeError       a tape is missing, foreign, too new or damaged
BaseException
    Divergence          a replay left its tape
"""

import os

DIVERGED = 123
TROUBLE = 125


class DejarunError(Exception):
    """dejarun could not do the job."""


class TapeError(DejarunError):
    """A tape cannot be read or written."""


class Divergence(BaseException):
    """A replay left its tape.

    It is no `Exception`, so that the retry loops of SDKs and agents let it pass. One that is swallowed anyway
    is raised again when the replay ends. docs/reference.md describes its attributes, with those of a report.
    """

    FIELDS = ("message", "step", "site", "reason", "subject", "differences")

    def __init__(
        self,
        message: str,
        step: int | None = None,
        site: str | None = None,
        reason: str = "refused",
        subject: str = "",
        differences: list[dict[str, object]] | None = None,
    ) -> None:
        super().__init__(message)
        self.message, self.step, self.site = message, step, site
        self.reason, self.subject, self.differences = reason, subject, differences or []


class BoundaryCure(str):
    """Advice for what is not captured, where a boundary would cure it. A report names the function, if it can."""


class OuterBoundaryCure(BoundaryCure):
    """The same, where the function at fault is a boundary already, so that its caller is the one to name."""


USE_A_BOUNDARY = BoundaryCure("put `@dejarun.boundary` on the function that does this")


def or_a_boundary(cure: str) -> BoundaryCure:
    return BoundaryCure(f"{cure}, or {USE_A_BOUNDARY}")


def say(text: str, prefix: bool = True) -> None:
    """Tell the user something on standard error, if there is one."""
    try:  # noqa: SIM105
        os.write(2, f"{'dejarun: ' if prefix else ''}{text}\n".encode(errors="backslashreplace"))
    except OSError:
        pass
