"""What the adapter of an HTTP client is written with, so that its requests are matched and forked as any other."""

from dejarun._boundaries.http.common import begin, connecting, fail_to_connect, unreachable

__all__ = ["begin", "connecting", "fail_to_connect", "unreachable"]
