"""Keeps a table's indexes in order. SQLAlchemy 1.4 to 2.1 keep them in a set, which follows their addresses."""

from types import ModuleType
from typing import Any

from dejarun.ext import Lane, patch_method


def install(schema: ModuleType) -> None:
    @patch_method(schema.Index, "_set_parent")
    def _(lane: Lane, real: Any, self: Any, parent: Any, **options: Any) -> None:
        if type(getattr(parent, "indexes", None)) is set:
            parent.indexes = schema.util.OrderedSet(parent.indexes)
        real(self, parent, **options)
