"""The caps of a command that asks models: `--max-calls` and `--max-usd`."""

import argparse
import math
import threading

from dejarun._analysis.labels import counted, money
from dejarun._errors import DejarunError


class Budget:
    """Any thread may use it.

    A call's cost is known only afterwards. So one is made only if the most that it may cost still fits, and that is
    never less than the dearest so far.

    Attributes:
        calls, usd: What has been spent, with the calls that are under way.
        dearest: The most that one call has cost.
        under_way: How many calls have been taken and not yet settled.
    """

    def __init__(self, max_calls: int | None = None, max_usd: float | None = None) -> None:
        self.max_calls, self.max_usd = max_calls, max_usd
        self.calls, self.usd, self.under_way = 0, 0.0, 0
        self.dearest, self._is_known = 0.0, True
        self._lock = threading.Lock()

    @classmethod
    def of(cls, args: argparse.Namespace) -> "Budget":
        """From the flags of `add_arguments`."""
        for flag, value in (("--max-calls", args.max_calls), ("--max-usd", args.max_usd)):
            if value is not None:
                checked(flag, value)
        return cls(args.max_calls, args.max_usd)

    @property
    def is_capped(self) -> bool:
        return self.max_calls is not None or self.max_usd is not None

    @property
    def left(self) -> tuple[int | None, float | None]:
        """The calls and the dollars, each None if it has no cap."""
        calls = None if self.max_calls is None else max(self.max_calls - self.calls, 0)
        return calls, None if self.max_usd is None else max(self.max_usd - self.usd, 0.0)

    def take(self, expected_usd: float | None = None) -> float | None:
        """Count a call that is about to be made, and give what is set aside for it. None if it must not be made."""
        with self._lock:
            (calls, usd), held = self.left, max(expected_usd or 0.0, self.dearest)
            if calls == 0 or (usd is not None and held > usd):
                return None
            self.calls, self.usd = self.calls + 1, self.usd + held
            self.under_way += 1
            return held

    def settle(self, held: float, usd: float | None) -> None:
        """Put what a call has cost, if that is known, in place of what `take` set aside."""
        with self._lock:
            self._is_known &= usd is not None
            self.under_way -= 1
            if usd is not None:
                self.usd, self.dearest = self.usd + usd - held, max(self.dearest, usd)

    def spend(self, calls: int, usd: float | None, dearest: float = 0.0) -> None:
        """Count what another process has spent of `left`."""
        with self._lock:
            self.calls, self.usd = self.calls + calls, self.usd + (usd or 0.0)
            self.dearest = max(self.dearest, dearest)
            self._is_known &= usd is not None

    @property
    def known_usd(self) -> float | None:
        """What has been spent, or None if some call had no price."""
        return self.usd if self._is_known else None

    @property
    def flags(self) -> str:
        """The caps that were given, by name."""
        given = (("--max-calls", self.max_calls), ("--max-usd", self.max_usd))
        return " or ".join(flag for flag, cap in given if cap is not None)

    def __str__(self) -> str:
        """A sentence for an estimate to end with, or nothing."""
        caps = [] if self.max_calls is None else [counted(self.max_calls, "call")]
        caps += [] if self.max_usd is None else [money(self.max_usd)]
        return f" It stops at {' or '.join(caps)}." if caps else ""


def checked(flag: str, cap: float) -> float:
    """The value of a cap's flag. Raises `DejarunError` if it is no cap."""
    if not 0 <= cap < math.inf:
        raise DejarunError(f"{flag} must be a number of at least 0.")
    return cap


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--max-calls", metavar="N", type=int, help="the most live model calls in all")
    parser.add_argument("--max-usd", metavar="DOLLARS", type=float, help="the most to spend on them")
