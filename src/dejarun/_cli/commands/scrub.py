"""`dejarun scrub`"""

import argparse
import os

from dejarun import _settings
from dejarun._engine import source_digests
from dejarun._errors import DejarunError, say
from dejarun._session import signatures
from dejarun._session.output_paths import check_output
from dejarun._store import scrubbing
from dejarun._store.archive import resolve


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("tape", metavar="TAPE", help="a path, a run id or a unique prefix of one, or `last`")
    add("--text", action="append", required=True, help="what to replace, in any case; it may be repeated")
    add("-o", "--output", metavar="FILE", required=True, help="where to write the copy")


def run(args: argparse.Namespace) -> int:
    project = _settings.find_project()
    source = resolve(args.tape, project)
    if check_output(args.output) and os.path.samefile(source, args.output):
        raise DejarunError(f"{args.output} is the tape that is being scrubbed. Give -o another file.")
    texts = list(dict.fromkeys(args.text))
    copy = scrubbing.scrub(source, texts, args.output, settings := _settings.load(project))
    signatures.sign(args.output, project, settings)
    print(f"wrote {args.output}, a copy of run {copy.parent}")
    print(f"  stand-ins  {', '.join(copy.header['scrubbed'])}")
    if steps := [str(step.n) for step in copy.steps if step.scrubbed]:
        print(f"  in steps   {', '.join(steps)}")
    for path in copy.facts.get("source", {}):
        content = (source_digests.read(os.path.join(project, path)) or b"").decode(errors="replace").casefold()
        if any(text.casefold() in content for text in texts):
            say(f"{path} holds a text too. A replay reads that file as it is, so put the stand-in there as well.")
    return 0
