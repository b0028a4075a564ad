"""A foreign file as plain data, whatever its compression, encoding and syntax."""

import io
import json
import re
from contextlib import suppress

from dejarun._analysis.jsonable import fits
from dejarun._formats.read import archives
from dejarun._formats.read.errors import BadSource, NotData, too_deep
from dejarun._values import Data

_SPACE = re.compile(r"[\s\ufeff\x1e]*")
_PRINTED = re.compile(r'^\{\r?\n    "(?:name|body)": ', re.MULTILINE)
_FENCE = re.compile(r"^(?:```|~~~)", re.MULTILINE)


def load(raw: io.BufferedIOBase) -> Data:
    """The file's one document, or a list of its documents if it has several, as JSON Lines has.

    Raises:
        BadSource: It is empty, over a limit, or neither JSON nor YAML.
    """
    content = archives.decompressed(archives.bounded(raw))
    return _archived(archives.members(content)) if archives.is_zip(content) else _document(content)


def _archived(files: dict[str, bytes]) -> Data:
    """An Inspect `.eval` log in the layout of its JSON form, or the one file of any other archive."""
    header = next((name for name in ("header.json", "_journal/start.json") if name in files), None)
    if header is None and len(files) != 1:
        raise NotData(
            f"it is a ZIP archive of {len(files)} files, and no Inspect log. Unpack it, and import each file."
        )
    samples = [name for name in files if name.startswith("samples/") and name.endswith(".json")] if header else []
    samples.sort(key=lambda name: [piece.zfill(20) for piece in re.split(r"(\d+)", name)])
    documents = []
    for name in [header, *samples] if header else files:
        try:
            documents.append(_document(files[name]))
        except BadSource as error:
            raise BadSource(f"{name[:80]!a} in its ZIP archive: {error}") from None
    return documents[0] | {"samples": documents[1:]} if header else documents[0]


def _document(content: bytes) -> Data:
    text = _decode(content)
    start = _skip(text, 0)
    if start == len(text):
        raise BadSource("it is empty.")
    documents = _printed(text) or (_json(text, start) if text[start] in "[{" else _yaml(text))
    if not all(map(fits, documents)):
        raise too_deep()
    return documents[0] if len(documents) == 1 else documents


def _decode(content: bytes) -> str:
    if content.startswith(b"PAR1"):
        raise NotData("it is a Parquet file. Save its rows as JSON Lines.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise NotData(
            f"it is not UTF-8 or UTF-16 text: line {line} has the byte 0x{content[error.start]:02x}. "
            "If it is JSON or YAML in another encoding, save it as UTF-8."
        ) from None


def _skip(text: str, at: int) -> int:
    space = _SPACE.match(text, at)
    return space.end() if space else at


def _printed(text: str) -> list[Data]:
    """The records of OpenTelemetry's console exporters, without what the program printed between them."""
    if '"trace_id": "0x' not in text:
        return []
    return [_json(text, start.start(), once=True)[0] for start in _PRINTED.finditer(text)]


def _json(text: str, at: int, once: bool = False) -> list[Data]:
    decoder = json.JSONDecoder()
    documents: list[Data] = []
    try:
        while at < len(text) and not (once and documents):
            document, at = decoder.raw_decode(text, at)
            documents.append(document)
            at = _skip(text, at)
    except RecursionError:
        raise too_deep() from None
    except json.JSONDecodeError as error:
        if not (documents or once) and re.match(r"\s*[\[{\s]+[A-Za-z_]+:\s", text):  # YAML's flow style
            return _yaml(text)
        ends = error.pos >= len(text.rstrip()) or error.msg.startswith("Unterminated")
        raise BadSource(
            f"its JSON is {'cut short' if ends else 'not valid'} at line {error.lineno}, column {error.colno}: "
            f"{error.msg.removesuffix(' at').removesuffix(' starting')}."
        ) from None
    except ValueError:
        raise BadSource("it holds a number with too many digits.") from None
    return documents


def _yaml(text: str) -> list[Data]:
    from dejarun._formats.read import safe_yaml

    if not (fence := _FENCE.search(text)):
        return safe_yaml.load(text)
    with suppress(BadSource):  # a string in a cassette may hold a fence too
        documents = safe_yaml.load(text)
        if any(isinstance(document, dict | list) for document in documents):
            return documents
    line = text.count("\n", 0, fence.start()) + 1
    raise BadSource(f"line {line} opens a Markdown fence ({fence[0]}). Keep only what is inside the fence.")
