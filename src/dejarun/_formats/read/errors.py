"""Why a file cannot be imported."""

from dejarun._analysis.jsonable import MAX_DEPTH
from dejarun._errors import DejarunError


class BadSource(DejarunError):
    """A file cannot be imported. The message is a sentence that leaves the file's name to the caller."""


def too_deep() -> BadSource:
    return BadSource(f"its data is nested more than {MAX_DEPTH} levels deep, which is the limit.")
