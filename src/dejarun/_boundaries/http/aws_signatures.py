"""botocore's SigV4, which Anthropic's Bedrock client and LiteLLM use too.

A signature covers the body, the path and the time. In a fork the clock is the tape's and the request may be
rewritten, so a live request is signed again, by the signer that the program used.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from dejarun._engine.context import here
from dejarun._engine.run import Run
from dejarun._patching.patch import wrap

# For each run with live calls: the signer and its context, by the Authorization header that they made.
_signers: WeakKeyDictionary[Run, dict[str, tuple[Any, dict[str, Any]]]] = WeakKeyDictionary()


def install(module: ModuleType) -> None:
    for name in ("SigV4Auth", "CrtSigV4Auth", "CrtSigV4AsymAuth"):
        if name in vars(module):
            _patch(getattr(module, name))


def _patch(cls: Any) -> None:
    real = cls.add_auth

    @wrap(cls, "add_auth")
    def _(self: Any, request: Any) -> None:
        real(self, request)
        if (lane := here()) is not None and lane.run.goes_live and "Authorization" in request.headers:
            _signers.setdefault(lane.run, {})[request.headers["Authorization"]] = self, dict(request.context)


def signed_again(run: Run, request: dict[str, Any]) -> dict[str, Any] | None:
    """The request with a signature made now, or None if botocore did not sign it. Call it in `passthrough`."""
    signature = next((value for name, value in request["headers"] if name.lower() == "authorization"), "")
    if (found := _signers.get(run, {}).get(signature)) is None:
        return None
    import hashlib

    from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

    signer, its_context = found
    covered = {"authorization", *signature.partition("SignedHeaders=")[2].partition(",")[0].split(";")}
    fresh = AWSRequest(request["method"], request["url"], data=request["body"])
    fresh.context.update(its_context)
    for name, value in request["headers"]:
        if name.lower() == "x-amz-content-sha256" and len(value) == 64:
            value = hashlib.sha256(request["body"]).hexdigest()
        if name.lower() in covered:
            fresh.headers[name] = value
    signer.add_auth(fresh)
    covered |= {name.lower() for name in fresh.headers}
    others = [pair for pair in request["headers"] if pair[0].lower() not in covered]
    return request | {"headers": [*map(list, fresh.headers.items()), *others]}
