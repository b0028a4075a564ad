"""`ls --grep`"""

from typing import Any

from dejarun._errors import TapeError, say
from dejarun._store.backends import Place
from dejarun._store.index import Row
from dejarun._store.search import Search
from dejarun._tape import reader, store


def searched(row: Row) -> list[Any]:
    """The fields of a summary that hold the run's own words."""
    return [row.get(key) for key in ("id", "name", "labels", "exception", "flags", "problem", "models", "tools")]


def holds(text: str, row: Row, recording: reader.Recording) -> bool:
    search = Search(text)
    return search.in_data(searched(row)) or search.in_tape(recording)


def holding(text: str, rows: list[Row], tapes: dict[str, Place]) -> list[Row]:
    search = Search(text)

    def is_on_tape(run_id: str) -> bool:
        try:
            return run_id in tapes and search.in_tape(reader.read(tapes[run_id].file(run_id + store.SUFFIX)))
        except (TapeError, FileNotFoundError) as error:
            say(f"could not be searched: {error}")
            return False

    return [row for row in rows if search.in_data(searched(row)) or is_on_tape(row["id"])]
