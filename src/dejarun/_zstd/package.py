"""The `zstandard` package, also in an interpreter that it was not built for.

dejarun may be installed apart from the program, as pipx and `uv tool` do it, and then lends its dependencies to the
program's Python. If that is another version, the package's extension does not import, but its C library still works.
"""

from typing import TYPE_CHECKING

__all__ = ["zstandard"]

try:
    import zstandard
except ImportError:
    if not TYPE_CHECKING:
        from dejarun._zstd import library as zstandard
