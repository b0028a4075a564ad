"""Detects a file's format, and writes its runs as tapes: all of them, or none."""

import os
import re
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import NamedTuple

from dejarun import __version__, _settings
from dejarun._analysis.jsonable import moment
from dejarun._errors import DejarunError
from dejarun._formats.read import accounting, langfuse, langsmith, load_file, traces
from dejarun._formats.read.errors import BadSource, NotData, too_deep
from dejarun._formats.read.http import cassettes, har, nock
from dejarun._formats.read.runs import Run
from dejarun._formats.read.transcripts import atif, chats, claude_code, codex, inspect_logs
from dejarun._formats.write import jsonl
from dejarun._redaction.redactor import Redactor
from dejarun._session.output_paths import check_output, is_tape
from dejarun._session.signatures import sign
from dejarun._tape import store
from dejarun._tape.header import Header
from dejarun._tape.writer import Writer
from dejarun._values import Data


class Layout(NamedTuple):
    """A kind of file. `read` gives nothing for a document of another kind."""

    name: str
    looks: str
    read: Callable[[Data], list[Run] | None]


# They are tried in this order. Many files hold something like a list of messages, so that comes last.
LAYOUTS = {
    "jsonl": Layout("a dejarun export", "what `export --format jsonl` writes", jsonl.read),
    "har": Layout("a HAR file", "`log.entries`", har.read),
    "vcr": Layout("a VCR cassette", "`interactions` or `http_interactions`, as in go-vcr too", cassettes.read),
    "nock": Layout("a nock recording", "a list of {scope, method, path, response}", nock.read),
    "claude-code": Layout("a Claude Code transcript", "lines of {type, message}", claude_code.read),
    "codex": Layout("a Codex transcript", "lines of {type, payload}, or of `exec --json`", codex.read),
    "atif": Layout("an ATIF trajectory", "`schema_version` and `steps`", atif.read),
    "inspect": Layout("an Inspect log", "`eval` and `samples`, or a .eval archive", inspect_logs.read),
    "langsmith": Layout("LangSmith runs", "{run_type, inputs, outputs}, flat or nested", langsmith.read),
    "langfuse": Layout("a Langfuse export", "`observations`, or a list of them", langfuse.read),
    "otel": Layout("OpenTelemetry spans", "`resourceSpans`, `batches`, or Jaeger's or Phoenix's spans", traces.read),
    "messages": Layout("chat messages", "a list of {role, content} or {from, value}, or records of them", chats.read),
}
_EXPECTED = "Expected JSON or YAML that holds one of:" + "".join(
    f"\n  {layout.name:26}{layout.looks}" for layout in LAYOUTS.values()
)


class Imported(NamedTuple):
    path: str
    run: Run
    replaced: bool


def read(file: str) -> list[Run]:
    """The file's runs, in its order. There is at least one.

    Raises:
        DejarunError: It cannot be read, or its layout is not known.
    """
    try:
        if os.path.isfile(file) and is_tape(file):
            raise BadSource(f"it is a tape already. Read it with: dejarun show {file}")
        with open(file, "rb") as raw:
            document = load_file.load(raw)
        for layout in LAYOUTS.values():
            if runs := layout.read(document):
                accounting.settle(document, runs)
                return runs
        raise BadSource(f"its layout is not known: it is {_describe(document)}. {_EXPECTED}")
    except BadSource as error:
        problem = f"{error} {_EXPECTED}" if isinstance(error, NotData) else str(error)
    except OSError as error:
        problem = f"{error.strerror}."
    except RecursionError:
        problem = str(too_deep())
    except (TypeError, AttributeError, LookupError, ValueError, OverflowError) as error:
        problem = f"a field has a type that its format does not allow ({error}). {_EXPECTED}"
    raise DejarunError(f"Cannot import {file}: {problem}")


def _describe(document: Data) -> str:
    if isinstance(document, dict) and document:
        return f"an object with the keys {', '.join(ascii(key[:30]) for key in list(document)[:6])}"
    if isinstance(document, list) and document:
        return f"a list that starts with {_describe(document[0])}"
    return "plain text" if isinstance(document, str) else "empty" if document in ([], {}) else "a single value"


def write(runs: list[Run], file: str, output: str | None) -> list[Imported]:
    """Write the tapes to `output`, or else to the store. Only a tape is ever replaced.

    Raises:
        DejarunError: Something else is in the way, or a tape cannot be written.
    """
    project = _settings.find_project()
    settings = _settings.load(project)
    ids = sorted(store.new_id() for _ in runs)
    folder = output if output and (len(runs) > 1 or os.path.isdir(output) or output.endswith(os.sep)) else None
    if folder:
        if os.path.lexists(folder) and not os.path.isdir(folder):
            raise DejarunError(f"{file} holds {len(runs)} runs, so -o must name a folder, and {folder} is a file.")
        paths = [os.path.join(folder, name) for name in _names(file, len(runs))]
    else:
        paths = [output] if output else [store.path_for(project, run_id) for run_id in ids]
    made = folder if folder and not os.path.isdir(folder) else None
    try:
        if made:
            os.makedirs(made)
        if special := next((path for path in paths if os.path.exists(path) and not os.path.isfile(path)), None):
            raise DejarunError(f"{special} is not a regular file. Choose another name.")
        replaced = [check_output(path) for path in paths]
        with ExitStack() as drafts:
            for run, run_id, path in zip(runs, ids, paths, strict=True):
                draft = drafts.enter_context(store.drafted(path))
                redactor = Redactor(settings)
                redactor.learn_environment(os.environ)
                _write(run, run_id, file, draft, redactor)
                sign(draft, project, settings)
    except BaseException:
        if made:
            with suppress(OSError):
                os.rmdir(made)
        raise
    return [Imported(*each) for each in zip(paths, runs, replaced, strict=True)]


def _names(file: str, count: int) -> list[str]:
    stem = re.sub(r"(\.\w+)?(\.gz|\.zst|\.zip)?$", "", os.path.basename(file), count=1) or "run"
    if count == 1:
        return [stem + store.SUFFIX]
    return [f"{stem}-{n:0{max(3, len(str(count)))}}{store.SUFFIX}" for n in range(1, count + 1)]


def _write(run: Run, run_id: str, file: str, path: str, redactor: Redactor) -> None:
    now = time.time_ns() // 1000
    # A key may show in a body before the header that marks it as one.
    for step in run.crossings:
        if step.kind == "http":
            redactor.data(step.request.get("headers"))
    lacks = [*run.lacks, *accounting.sentences(run.left_out)]
    imported = {"format": run.format, "file": os.path.basename(file), "lacks": lacks, "left_out": run.left_out}
    undated = {} if run.started else {"undated": True}  # `started` is then the time of the import
    header: Header = {
        "rules": 1,
        "id": run_id,
        "started": moment(run.started or now),
        "labels": run.labels,
        "parent": None,
        "dejarun": __version__,
        "imported": imported | {"replayable": run.replayable} | undated,
    }
    with closing(Writer.create(path, header, redactor)) as writer:
        for record in run.records(now):
            writer.append(record, flush=False)
