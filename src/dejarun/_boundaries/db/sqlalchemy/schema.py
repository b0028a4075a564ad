"""SQLAlchemy creates a table's indexes in the order of a set, which follows their addresses in memory."""

from types import ModuleType
from typing import Any

from dejarun._engine.context import here
from dejarun._patching.patch import wrap


def install(schema: ModuleType) -> None:
    attach = schema.Index._set_parent

    @wrap(schema.Index, "_set_parent")
    def _(self: Any, parent: Any, **options: Any) -> None:
        if here() is not None and type(getattr(parent, "indexes", None)) is set:
            parent.indexes = schema.util.OrderedSet(parent.indexes)
        attach(self, parent, **options)
