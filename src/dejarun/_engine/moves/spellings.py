"""How a piece of code may have read before a move: `actions.refund()` was `tools.refund()`, or `refund()`.

A tape holds only a digest of the earlier text, so each possible spelling is tried against that.
"""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import product

from dejarun._engine.project_files import module_names

_SPOT = re.compile(
    r"\bfrom (?P<package>[\w.]+) import (?P<taken>\w+)|\bimport (?P<module>[\w.]+)|\b(?:def|class|as) \w+"
    r"""|(?<![\w./'"])(?P<name>[^\W\d][\w.]*)(?![\w.=])"""
)


def respelled(text: str, files: Iterable[str], earlier_files: Callable[[str], Collection[str]]) -> Iterator[str]:
    """Each text that differs only in the modules that it reaches the project's names through, the likeliest first.

    Args:
        files: Those of the project that the text may name now.
        earlier_files: Gives the files that a name may have moved from. Given "", it gives all that any name has.
    """
    modules = {name for file in files for name in module_names(file)}

    def earlier(name: str) -> list[str]:
        return list(dict.fromkeys(each for file in earlier_files(name) for each in module_names(file)))

    def choices(spot: re.Match[str]) -> list[str]:
        if name := spot["name"]:
            parts = name.split(".")
            at = max((n for n in range(1, len(parts)) if ".".join(parts[:n]) in modules), default=0)
            rest = ".".join(parts[at:])
            others = [f"{module}.{rest}" for module in earlier(parts[at])]
            return [*others, rest, name] if at and others else [name, *others]
        package = (spot["package"] or "").lstrip(".")
        if (spot["module"] or f"{package}.{spot['taken']}".lstrip(".")) in modules:
            return [*(each for module in earlier("") for each in imports_of(module)), spot[0]]
        if package in modules:
            return [*(each for module in earlier(spot["taken"]) for each in imports_of(module, spot["taken"])), spot[0]]
        return [spot[0]]

    def filled(chosen: dict[str, str]) -> str:
        return _SPOT.sub(lambda spot: chosen[spot[0]], text)

    spots = {spot[0]: list(dict.fromkeys(choices(spot))) for spot in _SPOT.finditer(text)}
    order = sorted(spots, key=lambda spot: spots[spot][0] != spot)  # those that seem unchanged vary last
    return (filled(dict(zip(order, chosen, strict=True))) for chosen in product(*map(spots.__getitem__, order)))


def imports_of(module: str, name: str | None = None) -> Iterator[str]:
    """The statements that import a module, or a name from it."""
    package, _, last = module.rpartition(".")
    if name is None:
        yield f"import {module}"
    source = package if name is None else module
    yield from (f"from {dots}{source} import {name or last}" for dots in ("", ".", "..", "...") if dots or source)
