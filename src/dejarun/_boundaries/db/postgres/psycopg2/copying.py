"""psycopg2's COPY. The program's file is read before the crossing and written after it, so both are part of the run."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from typing import Any

from dejarun._boundaries.db.postgres import columns
from dejarun._boundaries.db.postgres.operations import Answer, Session, perform, statement
from dejarun._boundaries.db.postgres.psycopg2.preexisting import is_earlier
from dejarun.ext import here
from dejarun.ext._internal import run_sync

_reads_a_file = re.compile(r"\bFROM\s+STDIN\b", re.IGNORECASE).search


def _read_all(file: Any) -> Any:
    pieces = []
    while piece := file.read(8192):
        pieces.append(piece)
    return pieces[0][:0].join(pieces) if pieces else b""


def copying(
    name: str,
    real: Callable[..., Any],
    locate: Callable[[Any], tuple[Session, Any]],
    dump_head: Callable[[Any], Answer],
    load_head: Callable[[Any, Answer], None],
) -> Callable[..., Any]:
    order = ("sql", "file") if name == "copy_expert" else ("file", "table")

    def copy(self: Any, *args: Any, **kwargs: Any) -> Any:
        session, connection = locate(self)
        given = dict(zip(order, args, strict=False)) | {key: kwargs[key] for key in order if key in kwargs}
        if (lane := here()) is None or len(given) < len(order) or self.closed or is_earlier(session):
            if session.hollow:
                run_sync(session.make_real(connection))
            return real(self, *args, **kwargs)
        file, options = given["file"], {key: value for key, value in kwargs.items() if key not in order}
        sql = columns.text(given["sql"]) if name == "copy_expert" else ""
        is_in = name == "copy_from" or bool(_reads_a_file(sql))
        sent = _read_all(file) if is_in else None
        is_text = isinstance(sent, str) if is_in else isinstance(file, io.TextIOBase)
        held: Any = io.StringIO(sent, newline="") if is_text else io.BytesIO(sent or b"")

        async def live() -> Any:
            real(self, *[held if key == "file" else given[key] for key in order], *args[2:], **options)
            return None if is_in else held.getvalue()

        def load(answer: Answer) -> Any:
            load_head(self, answer)
            return answer["data"]

        operation = statement(
            "copy",
            sql or f"COPY {given['table']} {'FROM STDIN' if is_in else 'TO STDOUT'}",
            {"data": sent, "options": columns.parameter([args[2:], options])},
            dump=lambda data: dump_head(self) | {"data": data},
            load=load,
        )
        data = run_sync(perform(lane, session, connection, operation, live, False))
        for line in io.StringIO(data or "", newline="\n") if is_text else io.BytesIO(data or b""):
            file.write(line)
        return None

    copy.__name__, copy.__doc__ = name, real.__doc__
    return copy
