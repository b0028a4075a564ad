"""One module for each library, patched when that library is imported.

A boundary module has `install(module)`, which is called once for each of its registry lines, with the imported
library. Patches stay for the life of the process, and pass through wherever `here()` is None.
"""

from dejarun._boundaries import _importing

# The library's module -> the boundary that patches it.
REGISTRY: list[tuple[str, str]] = [
    # Clocks, randomness and order
    # HTTP
    # Files and databases
    # Processes, environment and standard streams
]


def install() -> None:
    """Patch the libraries that are loaded, and the others when they are. Safe to repeat."""
    _importing.watch(REGISTRY)
