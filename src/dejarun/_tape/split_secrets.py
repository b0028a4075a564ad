"""Takes off a tape the secrets that are spread over several records, a few characters in each."""

from functools import reduce
from operator import getitem
from typing import Any

from dejarun._redaction import http
from dejarun._redaction.fragments import recut, redact_body, texts_by_path, with_leaf, without_secrets
from dejarun._redaction.redactor import Redactor
from dejarun._tape.encoding import has_items
from dejarun._tape.records import Answer, Begin, Output, Sent


def redact_fragments(records: list[Any], redactor: Redactor, unfinished: set[int], final: bool) -> None:
    """Replaces them in these records. The compressed bodies of the `unfinished` crossings are left alone.

    Args:
        final: No stream will be continued.
    """
    ended = {record.id for record in records if type(record) is Answer and record.last}
    streams: dict[tuple[Any, ...], list[int]] = {}
    items: dict[tuple[Any, ...], list[tuple[int, bytes]]] = {}
    heads, yielding = {}, set()
    for n, record in enumerate(records):
        if type(record) is Answer and record.id in yielding:
            for path, text in texts_by_path(record.value):
                items.setdefault((record.id, record.op, *path), []).append((n, text))
        if type(record) is Begin and has_items(record):
            yielding.add(record.id)
        elif type(record) is Output:
            streams.setdefault((Output, None, ""), []).append(n)
        elif type(record) in (Answer, Sent) and type(record.value) is bytes:
            if record.value:
                streams.setdefault((type(record), record.id, record.op), []).append(n)
        elif type(record) is Answer and http.is_op(record.op, "head") and isinstance(record.value, dict):
            heads[record.id] = n
    for (id, _, *way), found in items.items():
        fragments = [text for _, text in found]
        if len(set(fragments)) > 1:
            redacted = without_secrets(redactor, fragments, False, final or id in ended)
            for (n, old), new in zip(found, redacted, strict=True):
                if new != old:
                    leaf = reduce(getitem, way, records[n].value)
                    leaf = new + leaf[len(new) :] if isinstance(leaf, bytes) else new.decode(errors="replace")
                    records[n] = records[n]._replace(value=with_leaf(records[n].value, way, leaf))
    for (kind, id, _), places in streams.items():
        field = "data" if kind is Output else "value"
        pieces = [getattr(records[n], field) for n in places]
        head = records[heads[id]] if kind is Answer and id in heads else None
        headers = head and head.value.get("headers")
        plain = http.decode_body(headers, raw := b"".join(pieces))
        if plain is not raw and id in unfinished:
            continue
        if (hidden := redact_body(redactor, plain, final or id in ended)) == plain:
            continue
        if plain is raw or head is None:
            pieces = recut(hidden, pieces)
        else:
            size = -(-len(hidden) // len(pieces))
            pieces = http.encode(http.encodings(headers), [hidden[n * size :][:size] for n in range(len(pieces))])
            mended = head.value | {"headers": http.with_length(headers, sum(map(len, pieces)))}
            records[heads[id]] = head._replace(value=mended)
        for n, piece in zip(places, pieces, strict=True):
            records[n] = records[n]._replace(**{field: piece})
