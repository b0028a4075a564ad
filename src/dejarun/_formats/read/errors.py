"""Why a file cannot be imported."""

from dejarun._analysis.jsonable import MAX_DEPTH
from dejarun._errors import DejarunError


class BadSource(DejarunError):
    """A file cannot be imported. The message is a sentence that leaves the file's name to the caller."""


class NotData(BadSource):
    """A file is neither JSON nor YAML, so it may be of a kind that is not read at all."""


def too_deep() -> BadSource:
    return BadSource(f"its data is nested more than {MAX_DEPTH} levels deep, which is the limit.")


def no_reply() -> BadSource:
    return BadSource("its messages hold no reply from the assistant, so there is no model call to import.")
