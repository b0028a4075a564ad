"""Deterministic record and replay for LLM agents. Importing this package patches nothing.

PYTEST_DONT_REWRITE
"""

from dejarun._errors import DejarunError, Divergence, TapeError

__version__ = "0.1.0"
__all__ = [
    "DejarunError", "Divergence", "TapeError", "boundary", "diff", "flag", "install", "label", "note", "open",
    "record", "replay", "run_id", "tool",
]  # fmt: skip

TYPE_CHECKING = False  # importing `typing` would take longer than all the rest
if TYPE_CHECKING:
    from dejarun._api import boundary, diff, flag, install, label, note, open, record, replay, run_id, tool
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'dejarun' has no attribute {name!r}")
        import dejarun._api

        value = globals()[name] = getattr(dejarun._api, name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


del TYPE_CHECKING
