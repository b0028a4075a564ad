"""What storing and loading values have in common: the key that names a form, and their errors."""

Refs = dict[str, object] | None
TAG = "$"
SCALARS = frozenset({type(None), bool, int, float, str, bytes})


class Unstorable(Exception):
    """An object cannot be put on a tape: it is a function, an open resource, or has state that Python cannot see."""


class Unloadable(Exception):
    """A stored object cannot be rebuilt: its type is not loaded, has changed, or is not safe to build."""


class StandIn:
    """What a replayed exception holds in place of an attribute that could not be stored."""

    __slots__ = ("_repr", "_str")

    def __init__(self, as_repr: str, as_str: str) -> None:
        self._repr = as_repr
        self._str = as_str

    def __repr__(self) -> str:
        return self._repr

    def __str__(self) -> str:
        return self._str
