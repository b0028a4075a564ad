"""A Celery task has a second input beside its arguments: `task.request`, with its id and its count of retries."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from dejarun._values import Data, values


def _is_task(found: object) -> bool:
    return (module := sys.modules.get("celery.app.task")) is not None and isinstance(found, module.Task)


def describer(found: Any) -> Callable[[], dict[str, Data]]:
    """What gives the further fields of each call's request."""

    def describe() -> dict[str, Data]:
        fields = {}
        for name, value in vars(found.request).items():
            with suppress(values.Unstorable):
                if name[0] != "_":
                    fields[name] = values.dump(value, {})
        return {"celery": fields}

    return describe if "celery" in sys.modules and _is_task(found) else dict


def restore(found: Any, fields: dict[str, Data] | None) -> None:
    if fields is not None and _is_task(found):
        found.push_request({name: values.load(value, {}) for name, value in fields.items()})
        sys.modules["celery._state"]._task_stack.push(found)
