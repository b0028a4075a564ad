"""Advisory locks on a store's files. Windows has none, and needs none: tapes are only read there."""

import sys

if sys.platform == "win32":
    LOCK_SH = LOCK_EX = LOCK_NB = LOCK_UN = 0

    def flock(file: object, operation: int) -> None:
        """Do nothing."""

else:
    from fcntl import LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN, flock

__all__ = ["LOCK_EX", "LOCK_NB", "LOCK_SH", "LOCK_UN", "flock"]
