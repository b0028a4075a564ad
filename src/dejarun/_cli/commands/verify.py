"""`dejarun verify`"""

import argparse
import os
from typing import Any

from dejarun._analysis import Tape, labels
from dejarun._cli.render.terminal import inert
from dejarun._errors import TapeError, say
from dejarun._store.archive import resolve
from dejarun._tape import header, signing

_UNSIGNED = """The checksums hold, which rules out accidents and no more: whoever edits a tape can compute new ones.
Only a signature, or the digest kept somewhere else, shows that it is unchanged."""
_UNCHECKED = """The signature holds, but anyone can sign a tape with a key of their own.
To learn whether the key is one that you trust, add --key PUBLIC.pem."""
_PROVED = """No byte has changed since the holder of this key signed it. That does not show that the run happened as the
tape says, that the names and times above are true, or that no other tape was deleted."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 0 if the tape verifies, 1 if it does not, and 2 if it could not be checked."
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or a unique prefix of one, or `last`")
    parser.add_argument("--key", metavar="PUBLIC.pem", help="the tape must be signed with this Ed25519 key")


def run(args: argparse.Namespace) -> int:
    key = None if args.key is None else signing.load_key(args.key, private=False)
    path = resolve(args.tape)
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        header.read_header(path)  # it says what is wrong
    try:
        print(check(path, key))
    except TapeError as error:
        say(f"NOT verified: {error}")
        return 1
    return 0


def check(path: str, key: Any) -> str:
    """The report on a tape that verifies. Raises `TapeError` for any other."""
    signature, tape = signing.signature_of(path), Tape(path)
    if signature is None and signing.TABLE in tape.facts:
        raise TapeError(f"{path} was changed after it was signed: its signature does not cover all of it.")
    if signature is None and key is not None:
        raise TapeError(f"{path} is not signed. It never was, or its signature has been removed.")
    if signature is None and not tape.complete:
        raise TapeError(f"{path} has no end and no signature. Its run was killed, or the file was cut short.")
    if signature is not None and key is not None and signature.key != key.public_bytes_raw():
        wanted = signing.fingerprint(key.public_bytes_raw())
        raise TapeError(f"{path} is signed by {signature.signer}, and not by this key, which is {wanted}.")
    fields = _provenance(tape) | {"signed": signature and f"{signature.time} by {signature.signer}"}
    fields |= {"digest": signing.digest(path)}
    lines = [f"{'Verified' if key else 'Intact' if signature else 'Intact, and not signed'}: run {tape.id}"]
    lines += [f"  {name:9}{value}" for name, value in fields.items() if value]
    return "\n".join([*map(inert, lines), "", _PROVED if key else _UNCHECKED if signature else _UNSIGNED])


def _provenance(tape: Tape) -> dict[str, object]:
    state = "incomplete" if not tape.complete else "failed" if tape.outcome.failed else "ended well"
    is_scrubbed = "scrubbed" in tape.header
    return {
        "by": labels.recorded_by(tape),
        "started": tape.header.get("started"),
        "command": labels.command(tape),
        "commit": labels.commit(tape) or "none is named",
        "parent": tape.parent and f"{tape.parent}{', of which this is a scrubbed copy' * is_scrubbed}",
        "replaces": tape.replaces and f"{tape.replaces}, from which its answers may be replayed",
        "replies": labels.other_prompts(tape),
        "run": f"{labels.counted(len(tape.steps), 'step')}, {state}",
    }
