"""Chooses runs by what they did: in the store, where the index answers, or among files."""

from typing import NamedTuple

from dejarun._errors import TapeError
from dejarun._store import index
from dejarun._store.archive import Archive


class Filter(NamedTuple):
    """`text` is looked for in a run's summary and on its tape. A filter that keeps every run is false."""

    query: index.Query = index.Query()
    text: str | None = None

    def __bool__(self) -> bool:
        return self.query != index.Query() or bool(self.text)

    def runs(self, archive: Archive, unreadable: index.OnUnreadable = index.say_not_listed) -> list[index.Row]:
        """The store's runs that it keeps, oldest first."""
        tapes = archive.tapes()
        rows = index.runs(archive, self.query, tapes, unreadable)
        if not self.text:
            return rows
        from dejarun._store import grepping

        return grepping.holding(self.text, rows, tapes)

    def keeps(self, path: str) -> bool:
        """Whether it keeps the tape in a file. One that cannot be read is kept, so that its damage is reported."""
        from dejarun._analysis import Tape
        from dejarun._analysis.summary import row_of
        from dejarun._store import grepping

        try:
            row = row_of(tape := Tape(path))
        except TapeError:
            return True
        return index.matches(row, self.query) and (not self.text or grepping.holds(self.text, row, tape._recording))
