"""What a few of dejarun's own adapters need beyond `dejarun.ext`. It is not public."""

from dejarun._engine.context import PASSTHROUGH, PassingThrough, call_through, process_lane
from dejarun._patching.drivers import announce_connection, is_defined_in_project, record_as_set_up
from dejarun._patching.patch import live_objects, note_replacement, replace
from dejarun._patching.twins import run_sync
from dejarun._providers.endpoints import names_model
from dejarun._tape.records import SET_UP

__all__ = [
    "PASSTHROUGH", "SET_UP", "PassingThrough", "announce_connection", "call_through", "is_defined_in_project",
    "live_objects", "names_model", "note_replacement", "process_lane", "record_as_set_up", "replace", "run_sync",
]  # fmt: skip
