"""Python objects as `Data`, and back, without pickle.

What is not plain data becomes a dict whose key `$` names its form. Loading imports nothing that a tape names and runs
no constructor of a class that it names: the type is found among those already loaded, and its state is set directly.
"""

from typing import Any

from dejarun._values import Data, dumping, loading
from dejarun._values.forms import SCALARS, TAG, Refs, Unloadable, Unstorable
from dejarun._values.plain import simplify, written_out

__all__ = ["SCALARS", "TAG", "Refs", "Unloadable", "Unstorable", "dump", "dump_error", "load", "load_error", "plain"]


def dump(obj: Any, refs: Refs = None) -> Data:
    """A snapshot of `obj`. The objects in `refs` are stored by name.

    Raises:
        Unstorable: Some part of it cannot be stored.
    """
    if type(obj) in SCALARS:
        return obj
    try:
        return dumping.Dumper(refs).dump(obj)
    except Unstorable:
        raise
    except Exception as error:
        raise Unstorable(f"a {type(obj).__qualname__} cannot be stored: {error!r}") from error


def load(data: Data, refs: Refs = None) -> Any:
    """Rebuild what `dump` stored.

    Raises:
        Unloadable: Some part of it cannot be rebuilt.
    """
    if type(data) in SCALARS:
        return data
    try:
        return loading.Loader(refs).load(data)
    except Unloadable:
        raise
    except Exception as error:
        raise Unloadable(f"a stored value does not fit its type: {error!r}") from error


def dump_error(exc: BaseException, refs: Refs = None) -> dict[str, Data]:
    """An exception as `{type, message, data}`. It never fails: what cannot be stored gets a stand-in."""
    try:
        data = dumping.Dumper(refs).exception(exc)
    except Exception:
        data = None
    return {"type": type(exc).__name__, "message": dumping.text_of(exc, str), "data": data}


def load_error(stored: dict[str, Data], refs: Refs = None) -> BaseException:
    """Rebuild an exception. Where its type is not loaded, it gets a namesake derived from the nearest base that is."""
    try:
        error = load(stored.get("data"), refs)
    except Unloadable:
        error = None
    if isinstance(error, BaseException):
        return error
    message = str(stored.get("message", ""))
    return loading.namesake("builtins", str(stored.get("type")), Exception, message)(message)


def plain(data: Data) -> Data:
    """Stored data as a person would write it in JSON, with no type looked up. Bytes stay bytes."""
    try:
        return simplify(written_out(data))
    except (LookupError, TypeError, ValueError, AttributeError):
        return data  # not made by `dump`: it only happens to have the key
