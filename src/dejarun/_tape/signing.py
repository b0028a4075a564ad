"""A tape's Ed25519 signature: its last frame, which signs the hash chain of all that comes before."""

import os
import time
from collections import deque
from functools import cache
from hashlib import file_digest, sha256
from io import BufferedReader, FileIO
from typing import Any, NamedTuple

from dejarun._errors import DejarunError, TapeError
from dejarun._tape import framing, wire
from dejarun._tape.encoding import build_frame
from dejarun._tape.locks import LOCK_EX, LOCK_NB, LOCK_SH, flock
from dejarun._tape.records import Fact

TABLE = "signature"
_PURPOSE = b"dejarun tape signature 1\0"
_ZSTD_START = bytes.fromhex("28b52ffd0000")  # a frame with a window of 1 KiB; one raw block follows
_LONGEST_FRAME = 300  # bytes, of a signature
_FLAGS = framing.NEW_STREAM | framing.NEW_WRITER
_MAKE_KEYS = (
    "openssl genpkey -algorithm ed25519 -out private.pem && openssl pkey -in private.pem -pubout -out public.pem"
)


class Signature(NamedTuple):
    key: bytes
    time: str  # by the signer's clock
    signature: bytes

    @property
    def signer(self) -> str:
        return fingerprint(self.key)

    def frame(self, link: bytes) -> bytes:
        """There is one way to write it, so that no byte of it can change unnoticed."""
        content = wire.packer().pack([wire.CODES[Fact], TABLE, "ed25519", self._asdict()])
        return build_frame(link, _FLAGS, _ZSTD_START + (len(content) << 3).to_bytes(3, "little") + content)[0]


def fingerprint(key: bytes) -> str:
    return f"ed25519:{sha256(key).hexdigest()[:32]}"


def digest(path: str) -> str:
    with BufferedReader(FileIO(path)) as file:
        return f"sha256:{file_digest(file, 'sha256').hexdigest()}"


def _message(link: bytes, when: str) -> bytes:
    return _PURPOSE + link + when.encode()


@cache
def load_key(path: str, private: bool) -> Any:
    """Raises `DejarunError`, with the command that makes the right kind of key."""
    from cryptography.exceptions import UnsupportedAlgorithm
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import ed25519

    wanted, other = ("private", "public") if private else ("public", "private")
    try:
        with FileIO(path) as file:
            pem = file.read(1 << 16)
        if f"{other.upper()} KEY-----".encode() in pem and f"{wanted.upper()} KEY-----".encode() not in pem:
            raise DejarunError(f"{path} is a {other} key, and this needs the {wanted} one. A pair: {_MAKE_KEYS}")
        key = serialization.load_pem_private_key(pem, None) if private else serialization.load_pem_public_key(pem)
    except OSError as error:
        raise DejarunError(f"cannot read the key {path}: {error.strerror}.") from None
    except TypeError:
        raise DejarunError(f"{path} has a passphrase. Remove it: openssl pkey -in {path} -out plain.pem") from None
    except (ValueError, UnsupportedAlgorithm):
        raise DejarunError(f"{path} is not a {wanted} key in PEM. Make a pair: {_MAKE_KEYS}") from None
    if not isinstance(key, ed25519.Ed25519PrivateKey | ed25519.Ed25519PublicKey):
        kind = type(key).__name__.partition(wanted.title())[0].strip("_")
        raise DejarunError(f"{path} is a key of the type {kind}, and not Ed25519. Make a pair: {_MAKE_KEYS}")
    return key


def _signature_in(path: str, last: deque[framing.Frame]) -> Signature | None:
    """Raises `TapeError` if the last frame is a signature that does not hold."""
    from cryptography.exceptions import InvalidSignature
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

    payload = last[-1].payload
    if len(last) < 2 or not payload.startswith(_ZSTD_START) or TABLE.encode() not in payload[:24]:
        return None
    try:
        found = Signature(**wire.unpack(payload[len(_ZSTD_START) + 3 :])[3])
        Ed25519PublicKey.from_public_bytes(found.key).verify(found.signature, _message(last[0].link, found.time))
        if found.frame(last[0].link) == build_frame(last[0].link, last[1].flags, payload)[0]:
            return found
    except (InvalidSignature, ValueError, TypeError, LookupError, AttributeError):
        pass
    raise TapeError(f"{path} was changed after it was signed: its signature does not hold.")


def seems_signed(path: str) -> bool:
    """Whether a tape ends in a signature. Only its last bytes are read, so nothing is verified."""
    with FileIO(path) as file:
        file.seek(max(0, os.fstat(file.fileno()).st_size - _LONGEST_FRAME))
        return TABLE.encode() in file.read().partition(_ZSTD_START)[2]


def signature_of(path: str) -> Signature | None:
    """The signature that covers every byte of the file. Raises `TapeError` for damage or extra bytes."""
    with BufferedReader(FileIO(path)) as file:
        last = framing.last_two(path, file.read)
        if extra := file.tell() - last[-1].end:
            raise TapeError(f"{path} ends in {extra} bytes that are no whole frame: it was cut short, or added to.")
    return _signature_in(path, last)


def sign(path: str, key: Any) -> Signature:
    """Append a signature, unless this key's is there. A torn tail is dropped.

    Raises:
        TapeError: The tape is damaged, is still being written, or has another key's signature.
        OSError: It cannot be written.
    """
    public = key.public_key().public_bytes_raw()
    with FileIO(path, "r+") as raw, BufferedReader(FileIO(raw.fileno(), closefd=False)) as file:
        try:
            flock(raw, LOCK_SH | LOCK_NB)
        except BlockingIOError:
            raise TapeError(f"{path} is still being written. Sign it when its run has ended.") from None
        flock(raw, LOCK_EX)  # another may only be looking, or signing
        last = framing.last_two(path, file.read)
        if (found := _signature_in(path, last)) is not None:
            if found.key != public:
                raise TapeError(f"{path} is signed already, by {found.signer}. A tape has one signature.")
            if file.tell() > last[-1].end:
                raise TapeError(f"{path} was added to after it was signed.")
            return found
        when = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time()))
        made = Signature(public, when, key.sign(_message(last[-1].link, when)))
        frame = made.frame(last[-1].link)
        raw.truncate(last[-1].end)
        if os.pwrite(raw.fileno(), frame, last[-1].end) != len(frame):
            raw.truncate(last[-1].end)
            raise OSError(28, os.strerror(28), path)
    return made
