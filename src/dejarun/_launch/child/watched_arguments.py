"""What a warm parent's libraries ask of `sys.argv` as they are imported. Each tape has arguments of its own."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

_QUESTIONS = ("__add__", "__contains__", "__getitem__", "__iter__", "__len__", "__repr__", "copy", "count", "index")


def _answer(method: str, arguments: list[str], given: tuple[Any, ...]) -> object:
    with suppress(LookupError, ValueError):
        return list.copy(arguments) if method == "__iter__" else getattr(list, method)(arguments, *given)
    return None


def _noted(method: str) -> Callable[..., Any]:
    def ask(self: "WatchedArguments", *given: Any) -> Any:
        self.questions.append((method, given, _answer(method, self, given)))
        return getattr(list, method)(self, *given)

    return ask


class WatchedArguments(list[str]):
    """Stands in for `sys.argv`, and notes each question with its answer."""

    def __init__(self) -> None:
        super().__init__(sys.argv)
        self.questions: list[tuple[str, tuple[Any, ...], object]] = []

    @contextmanager
    def in_place(self) -> Iterator[None]:
        real, sys.argv = sys.argv, self
        try:
            yield
        finally:
            sys.argv = real

    def take_those_of_the_run(self) -> bool:
        """Returns whether they answer each question as the parent's did. A library may have kept this list."""
        self[:] = sys.argv
        return all(_answer(method, sys.argv, given) == answer for method, given, answer in self.questions)


for _method in _QUESTIONS:
    setattr(WatchedArguments, _method, _noted(_method))
