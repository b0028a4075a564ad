"""Code that the run wrote is state, like any file that it wrote. The import system would look for it on the disk."""

import io
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import spec_from_file_location
from typing import Any

from dejarun._boundaries.files.patching import files_of
from dejarun._engine.context import here
from dejarun._patching.patch import replace, wrap


def is_generated(path: object) -> bool:
    """Whether the current run has written this very path."""
    lane = here()
    return lane is not None and isinstance(path, str) and files_of(lane.run).has_written(path)


def install() -> None:
    get_code, open_code, find_spec = SourceFileLoader.get_code, io.open_code, PathFinder.find_spec

    @wrap(SourceFileLoader, "get_code")
    def _(self: Any, name: str) -> Any:
        if not is_generated(self.path):
            return get_code(self, name)
        with open(self.path, "rb") as file:
            return self.source_to_code(file.read(), self.path)

    def find(_: type, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        folders, portions = sys.path if path is None else path, []
        if (lane := here()) is not None and files_of(lane.run).written:
            for index, folder in enumerate(folders):
                if not isinstance(folder, str):
                    continue
                base = os.path.join(folder, name.rpartition(".")[2])
                for file in (os.path.join(base, "__init__.py"), f"{base}.py"):
                    if is_generated(file) and os.path.isfile(file):
                        earlier = find_spec(name, list(folders)[:index], target)
                        return earlier if earlier and earlier.origin else spec_from_file_location(name, file)
                if is_generated(base) and os.path.isdir(base):
                    portions.append(os.path.abspath(base))
        if (spec := find_spec(name, path, target)) is None and portions:
            spec = ModuleSpec(name, None, is_package=True)  # a folder with no `__init__.py`
            spec.submodule_search_locations = portions
        return spec

    PathFinder.find_spec = classmethod(find)  # type: ignore[method-assign,assignment]
    replace(io, "open_code", lambda path: open(path, "rb") if is_generated(path) else open_code(path))  # noqa: SIM115
