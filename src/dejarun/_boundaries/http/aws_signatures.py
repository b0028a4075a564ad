"""Signs a fork's live requests again with botocore's SigV4, which Anthropic's client and LiteLLM use too.

A signature covers the body, the path and the time. In a fork the clock is the tape's and the request may be
rewritten, so a live request is signed again, by the signer that the program used.
"""

import hashlib
from functools import partial
from types import ModuleType
from typing import Any

from dejarun._boundaries.http import common
from dejarun.ext import Lane, patch_method


def install(module: ModuleType) -> None:
    for name in ("SigV4Auth", "CrtSigV4Auth", "CrtSigV4AsymAuth"):
        if name in vars(module):
            patch_method(getattr(module, name), "add_auth")(_add_auth)


def _add_auth(lane: Lane, real: Any, self: Any, request: Any) -> None:
    real(self, request)
    if lane.run.goes_live and (signature := request.headers.get("Authorization")):
        lane.run.state(common.signers)[signature] = partial(_signed_again, self, dict(request.context), signature)


def _signed_again(signer: Any, its_context: dict[str, Any], signature: str, request: dict[str, Any]) -> dict[str, Any]:
    """The request with a signature made now."""
    from botocore.awsrequest import AWSRequest  # type: ignore[import-untyped]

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
