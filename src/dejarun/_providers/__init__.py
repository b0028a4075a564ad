"""The wire formats of model providers. Pure functions.

The readers load on first use, as a replay needs only `endpoints`.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dejarun._providers.parts import Reading, Unreadable
    from dejarun._providers.reading import read

__all__ = ["Reading", "Unreadable", "read"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    from dejarun._providers import parts, reading

    return reading.read if name == "read" else getattr(parts, name)
