"""`dejarun sign`"""

import argparse
import os

from dejarun import _settings
from dejarun._errors import DejarunError
from dejarun._store.archive import Archive, resolve
from dejarun._tape import reader, signing, store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tape", metavar="TAPE", help="a path, a run id or a unique prefix of one, or `last`")
    parser.add_argument("--key", metavar="PRIVATE.pem", required=True, help="an Ed25519 key, as openssl makes it")


def run(args: argparse.Namespace) -> int:
    project = _settings.find_project()
    key, path = signing.load_key(args.key, private=True), resolve(args.tape, project)
    if store.url() and (bucket := Archive(project).bucket) and os.path.dirname(path) == bucket.cache.path:
        raise DejarunError(
            f"a tape in {bucket.url} is never overwritten. Sign a copy of {path}, or set `sign_key` for later ones."
        )
    if signing.TABLE in reader.read(path).facts and signing.signature_of(path) is None:
        raise DejarunError(f"{path} was added to after it was signed, so it is not signed again.")
    signature = signing.sign(path, key)
    print(f"signed {path}\n  signer   {signature.signer}\n  digest   {signing.digest(path)}")
    return 0
