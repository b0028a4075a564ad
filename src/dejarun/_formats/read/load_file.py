"""A foreign file as plain data, whatever its compression, encoding and syntax."""

import gzip
import io
import json
import re
import zlib
from contextlib import suppress

from dejarun._analysis.jsonable import fits
from dejarun._formats.read.errors import BadSource, too_deep
from dejarun._values import Data

MAX_BYTES = 256 << 20
_SPACE = re.compile(r"[\s\ufeff\x1e]*")
_PRINTED = re.compile(r'^\{\r?\n    "(?:name|body)": ', re.MULTILINE)
_FENCE = re.compile(r"^(?:```|~~~)", re.MULTILINE)


def load(raw: io.BufferedIOBase) -> Data:
    """The file's one document, or a list of its documents if it has several, as JSON Lines has.

    Raises:
        BadSource: It is empty, over a limit, or neither JSON nor YAML.
    """
    text = _decode(_unpack(raw))
    start = _skip(text, 0)
    if start == len(text):
        raise BadSource("it is empty.")
    documents = _printed(text) or (_json(text, start) if text[start] in "[{" else _yaml(text))
    if not all(map(fits, documents)):
        raise too_deep()
    return documents[0] if len(documents) == 1 else documents


def _bounded(file: io.BufferedIOBase) -> bytes:
    if len(content := file.read(MAX_BYTES + 1)) > MAX_BYTES:
        raise BadSource(f"it holds more than {MAX_BYTES >> 20} MiB, which is the limit. Split it.")
    return content


def _unpack(raw: io.BufferedIOBase) -> bytes:
    content = _bounded(raw)
    if not content.startswith(b"\x1f\x8b"):
        return content
    try:
        return _bounded(gzip.GzipFile(fileobj=io.BytesIO(content)))
    except (OSError, EOFError, zlib.error) as error:
        raise BadSource(f"its gzip data is damaged or cut short: {error}.") from None


def _decode(content: bytes) -> str:
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise BadSource(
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
