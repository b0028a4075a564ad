"""Lets a replay compute with keys and tokens that the tape holds only as placeholders.

A redacted private key loads as a new, throwaway key of the same kind. A token whose signature was redacted passes the
check that it passed in the recording. The tape gains the kind of key and the verdict, and nothing else.
PyJWT's private `_verify_signature` was checked against version 2.15.
"""

from binascii import a2b_base64
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from dejarun.ext import Lane, here, passthrough, patch_method
from dejarun.ext._internal import replace

_REDACTED = b"REDACTED"
_REDACTED_SIGNATURE = a2b_base64(_REDACTED)
_KEY_CLASSES = ("RSAPrivateKey", "ECPrivateKey", "Ed25519PrivateKey", "Ed448PrivateKey", "X25519PrivateKey")


def install(module: Any) -> None:
    if module.__name__ == "jwt.api_jws":
        _patch_verifier(module.PyJWS, module.InvalidSignatureError)
    elif module.__name__ == "jose.jws":
        _patch_verifier(module, module.JWSError)
    else:
        for name in ("load_pem_private_key", "load_ssh_private_key"):
            _patch_loader(module, name)


def _patch_loader(serialization: ModuleType, name: str) -> None:
    real = getattr(serialization, name)

    def load(data: Any, *args: Any, **kwargs: Any) -> Any:
        if (lane := here()) is None or lane.run.rules < 2:
            return real(data, *args, **kwargs)
        try:
            key = real(data, *args, **kwargs)
        except Exception:
            kind = lane.value("keykind", lambda: None)
            if kind is None or not isinstance(data, bytes | bytearray) or _REDACTED not in data:
                raise
            with passthrough():
                return _throwaway_key(bytes(data), *kind)
        lane.value("keykind", lambda: _kind_of(key))
        return key

    replace(serialization, name, load)


def _kind_of(key: Any) -> list[Any] | None:
    """The class of the key, and its size or curve."""
    name = type(key).__name__.lstrip("_").replace("EllipticCurve", "EC")
    size = type(key.curve).__name__ if name == "ECPrivateKey" else getattr(key, "key_size", None)
    return [name, size] if name in _KEY_CLASSES else None


@cache
def _throwaway_key(placeholder: bytes, name: str, size: Any) -> Any:
    """A new key of this kind. One placeholder always gives the same one."""
    from cryptography.hazmat.primitives.asymmetric import ec, ed448, ed25519, rsa, x25519

    makers: dict[str, Callable[[], Any]] = {
        "RSAPrivateKey": lambda: rsa.generate_private_key(65537, min(size, 8192)),
        "ECPrivateKey": lambda: ec.generate_private_key(
            next(curve for curve in ec.EllipticCurve.__subclasses__() if curve.__name__ == size)()
        ),
        "Ed25519PrivateKey": ed25519.Ed25519PrivateKey.generate,
        "Ed448PrivateKey": ed448.Ed448PrivateKey.generate,
        "X25519PrivateKey": x25519.X25519PrivateKey.generate,
    }
    return makers[name]()


def _patch_verifier(owner: Any, mismatch: type[Exception]) -> None:
    @patch_method(owner, "_verify_signature")
    def _(lane: Lane, real: Any, /, *args: Any, **kwargs: Any) -> None:
        if lane.run.rules < 2:
            return real(*args, **kwargs)  # type: ignore[no-any-return]
        try:
            real(*args, **kwargs)
        except mismatch as error:
            was_valid = lane.value("signature", lambda: False)
            is_redacted = any(isinstance(each, bytes) and each.startswith(_REDACTED_SIGNATURE) for each in args)
            if not (was_valid and is_redacted and "verification failed" in str(error)):
                raise
            if lane.run.is_edited():
                lane.run.drift(
                    "result",
                    "a token",
                    f"{lane.run.site()} checks a token's redacted signature, so the recorded verdict stands",
                )
        else:
            lane.value("signature", lambda: True)
