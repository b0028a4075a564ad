"""What a tape says of the code that made it: a commit, and the edits that were not in it."""

import re
from collections.abc import Mapping

from dejarun._values import Data

# A fact table: by path from the project's folder, [digest, redacted text or None], or None for a file that was deleted.
UNCOMMITTED = "source.uncommitted"


def as_commit(text: object) -> str | None:
    """`text`, if it is a commit's hash or the start of one. Nothing else from a tape may reach git."""
    return text.lower() if isinstance(text, str) and re.fullmatch(r"[0-9a-fA-F]{7,64}", text) else None


def describe(header: Mapping[str, object], facts: Mapping[str, Mapping[str, Data]]) -> str | None:
    """The commit's short hash, and whether there were uncommitted edits."""
    if (commit := as_commit(header.get("commit"))) is None:
        return None
    return commit[:7] + ", with uncommitted edits" * bool(header.get("dirty") or facts.get(UNCOMMITTED))
