"""The placeholder of a JWT. Programs read a token's claims, and it is no credential without its signature."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Callable

from dejarun._patterns import lazy

# A placeholder with its header and claims. Its last letter is a w where base64 allows no x there.
PLACEHOLDER = r"eyJ[\w-]{1,4096}+\.eyJ[\w-]++\.REDACTED[0-9]*x*w?"
_TOKEN = lazy(rb"(eyJ[\w-]+)\.(eyJ[\w-]+)\.([\w-]{10,})")
URL_SAFE, STANDARD = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")


def readable(secret: bytes, placeholder: bytes, redact: Callable[[bytes], bytes]) -> bytes:
    """`placeholder`, or for a JWT a token as long, with no signature and with claims that `redact` has cleaned."""
    if not secret.startswith(b"eyJ") or not (token := _TOKEN.fullmatch(secret)):
        return placeholder
    header, claims, signature = token.groups()
    if len(header) % 4 == 1 or len(claims) % 4 == 1:
        return placeholder
    hidden = placeholder[: len(signature)]
    hidden = hidden[:-1] + b"w" if len(hidden) % 4 else hidden
    return b".".join([_cleaned(header, redact), _cleaned(claims, redact), hidden])


def _cleaned(part: bytes, redact: Callable[[bytes], bytes]) -> bytes:
    decoded = a2b_base64(part.translate(STANDARD) + b"=" * (-len(part) % 4))
    if (clean := redact(decoded)) == decoded:
        return part
    return b2a_base64(clean, newline=False).rstrip(b"=").translate(URL_SAFE)
