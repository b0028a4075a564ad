"""What an adapter for a library is written with. Provisional: a minor release may change it. See docs/adapters.md.

An adapter is a module with `install(module)`, which patches the library. Importing this package patches nothing.
"""

from dejarun._engine.context import collecting as in_finalizer
from dejarun._engine.context import here, passthrough
from dejarun._engine.seam import PLAIN, TYPED, Codec, Crossing, Lane, NotOnTape
from dejarun._engine.startup import setting_up
from dejarun._errors import Divergence
from dejarun._kinds.database import Database
from dejarun._kinds.kind import Call, Kind
from dejarun._patching.drivers import announce_statement, check_hook, is_users_code, learn_password, require_password
from dejarun._patching.patch import patch_method, with_subclass
from dejarun._patching.twins import Twin, patch_twin
from dejarun._values import Data, values

__all__ = [
    "PLAIN", "TYPED", "Call", "Codec", "Crossing", "Data", "Database", "Divergence", "Kind", "Lane", "NotOnTape",
    "Twin", "announce_statement", "check_hook", "here", "in_finalizer", "is_users_code", "learn_password",
    "passthrough", "patch_method", "patch_twin", "require_password", "setting_up", "values", "with_subclass",
]  # fmt: skip
