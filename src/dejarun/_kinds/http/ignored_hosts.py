"""The `ignore_hosts` setting: a library's own traffic, which a replay may make or leave out."""

from fnmatch import fnmatch
from urllib.parse import urlsplit

from dejarun._providers.endpoints import host_of, is_model_endpoint
from dejarun._values import Data


def is_ignored(url: str, patterns: tuple[str, ...]) -> bool:
    if not patterns:
        return False
    names = (urlsplit(url).hostname or "", host_of(url))
    return any(fnmatch(name, pattern) for name in names for pattern in patterns)


def advice(request: dict[str, Data], library: str | None, nearest: dict[str, Data] | None = None) -> list[str]:
    """What to do about a request that only one of the two runs made, and that goes elsewhere than the `nearest`."""
    is_edited = nearest is not None and nearest["url"].partition("?")[0] == request["url"].partition("?")[0]
    if is_edited or is_model_endpoint(urlsplit(request["url"]).path, request["body"]):
        return []
    through = f" (it came through {library})" if library else ""
    return [
        f"If this is a library's own traffic{through}, leave it out in pyproject.toml:",
        f'  [tool.dejarun] ignore_hosts = ["{host_of(request["url"])}"]',
    ]
