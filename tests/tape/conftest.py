import itertools

import pytest

from dejarun._redaction.redactor import Redactor
from dejarun._settings import Settings
from dejarun._tape.writer import Writer


@pytest.fixture
def redactor():
    return Redactor(Settings())


@pytest.fixture
def write(tmp_path, redactor):
    """Write records to a new tape, and give its path."""
    names = itertools.count()

    def write(records, header=None, flush=True, redactor=redactor):
        path = tmp_path / f"{next(names)}.tape"
        writer = Writer.create(path, header or {"id": "run"}, redactor)
        for record in records:
            writer.append(record, flush)
        writer.close()
        return path

    return write
