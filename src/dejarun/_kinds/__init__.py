"""What is particular to each kind of step. The engine asks here, and knows no kind itself."""

from dejarun._kinds.database import Database
from dejarun._kinds.http.kind import Http
from dejarun._kinds.kind import Kind
from dejarun._kinds.local import File, Function, Input, Note, Process, Socket, Tool


class _Kinds(dict[str, Kind]):
    def __missing__(self, step: str) -> Kind:
        """Housekeeping, such as `connect` and `wait`, has nothing particular."""
        return self.setdefault(step, Kind())


FILE = File()
# By the word that a tape has for the kind. A call's own kind is `call.adapter or KINDS[call.kind]`.
KINDS = _Kinds(
    (kind.step, kind) for kind in (Database(), FILE, Function(), Http(), Input(), Note(), Process(), Socket(), Tool())
)
