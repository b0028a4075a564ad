"""Checks the CHANGES that were asked for against a tape, before anything runs."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from dejarun import _settings
from dejarun._analysis import ModelStep, Step, Tape
from dejarun._analysis.request_step import RequestStep
from dejarun._engine import source_digests
from dejarun._engine.changes import Changes
from dejarun._errors import DejarunError
from dejarun._fork import credentials, spending
from dejarun._fork.http_calls import hosted_in
from dejarun._kinds import KINDS
from dejarun._kinds.database import READS
from dejarun._providers import rewrite, write_reply
from dejarun._tape.header import is_request, require_replayable
from dejarun._tape.records import TOOLS
from dejarun._values import Data, values

if TYPE_CHECKING:
    from dejarun._providers.translation import Target

_WHATS = "model, tool:NAME, call:NAME, http:HOST, socket:HOST, db, db:read, file, process or all"
# Edited code may offer one of these, although the tape holds none.
_HOSTED = ("mcp", "code_interpreter", "code_execution", "shell", "image_generation", "web_fetch")


def resolve(
    tape: Tape,
    *,
    set: Mapping[int | str, object] | None = None,
    live: str | Iterable[str] = (),
    from_: int | None = None,
    model: str | None = None,
    param: Mapping[str, Any] | None = None,
    env: Mapping[str, str | None] | None = None,
    default: Mapping[str, object] | None = None,
    allow: str | Iterable[str] = (),
    loose: bool = False,
    reorder: int | None = None,
    max_calls: int | None = None,
    max_usd: float | None = None,
    dearest_usd: float = 0.0,
    new_run: bool = False,
    entry: str | None = None,
) -> Changes:
    """Raises `DejarunError`, with the valid choices, for anything that cannot be done."""
    require_replayable(tape.header)
    lives, allowed = ([each] if isinstance(each, str) else list(each) for each in (live, allow))
    if model is not None and not model.strip():
        raise DejarunError("--model is empty. Give the name of a model.")
    other = _target(tape, model) if model and ":" in model else None
    if entry is not None and not is_request(tape.header):
        raise DejarunError("--entry names what handles a service's request, and this tape holds none. Use -- CMD.")
    rewrites = bool(model or param)
    if not lives and (from_ is not None or (rewrites and {"model", "all"}.isdisjoint(allowed))):
        lives = ["model"]
    asks_a_model = bool({"model", "all"} & {*lives, *allowed})
    for what in (*lives, *allowed):
        _check_what(tape, what, asks_a_model)
    if rewrites and not asks_a_model:
        raise DejarunError("--model and --param rewrite live model calls, and none is live. Add --live model.")
    if from_ is not None:
        step_of(tape, from_, "--from")
    steps: dict[str, Data] = {}
    tools: dict[str, Data] = {}
    for target, value in (set or {}).items():
        if isinstance(target, str) and not target.isdecimal():
            tools[_tool_name(tape, target, "--set takes N=VALUE or tool:NAME=VALUE")] = _stored(value)
        else:
            step = step_of(tape, int(target), "--set")
            _check_editable(step, value)
            steps[str(step.id)] = _stored(value)
    defaults: dict[str, Data] = {}
    others: dict[str, Data] = {}
    for what, value in (default or {}).items():
        if what.startswith("tool:"):
            defaults[_tool_name(tape, what, "")] = _stored(value)
        else:
            _check_default(tape, what, value)
            others[what] = _stored(value)
    changes = Changes(steps, tools, defaults, lives, allowed, from_ or 0, model, dict(param or {}))
    changes = changes._replace(env=_checked_variables(env or {}), other_defaults=others, entry=entry)
    if changes.goes_live and loose:
        raise DejarunError("--loose lets nothing go live, so it conflicts with --live, --allow, --from and --model.")
    if changes.goes_live and reorder is not None:
        raise DejarunError("--reorder needs every answer from the tape, so nothing can be live beside it.")
    snapshots = _check_models(tape, changes, other) if asks_a_model else {}
    if max_usd is not None and asks_a_model:
        changes = spending.with_cap(changes._replace(dearest_usd=dearest_usd), tape, max_usd)
    return changes._replace(snapshots=snapshots, loose=loose, reorder=reorder, max_calls=max_calls, new_run=new_run)


def _checked_variables(env: Mapping[str, str | None]) -> dict[str, str | None]:
    for name, value in env.items():
        if not name or "=" in name or not isinstance(value, str | None) or "\0" in f"{name}{value}":
            raise DejarunError(f"env: {name!r} cannot be set to {value!r}. Give a variable's name, and text.")
    return dict(env)


def step_of(tape: Tape, n: int, flag: str) -> Step:
    if not 1 <= n <= len(tape.steps):
        valid = f"Its steps are 1 to {len(tape.steps)}" if tape.steps else "It has no steps"
        raise DejarunError(f"{flag} {n}: the tape has no such step. {valid}; see them with `dejarun show`.")
    return tape.steps[n - 1]


def _stored(value: object) -> Data:
    try:
        return values.dump(value)
    except values.Unstorable as error:
        raise DejarunError(f"this value cannot be put on a tape: {error}") from None


def _is_hosted(tape: Tape, what: str) -> bool:
    bodies = (step.request.get("body") for step in tape.steps if isinstance(step, ModelStep))
    return any(what in whats for body in bodies for whats in hosted_in(body))


def _check_what(tape: Tape, what: str, asks_a_model: bool) -> None:
    if what.startswith("tool:"):
        may_be_hosted = what[5:] in _HOSTED and what[5:] not in tape.facts.get(TOOLS, {})
        if not (asks_a_model and (may_be_hosted or _is_hosted(tape, what))):
            _tool_name(tape, what, "")
    elif what.startswith("call:"):
        known = {step.name for step in tape.steps if step.kind == "call"}
        if not _is_in_the_code(tape, name := re.split("[.:]", what)[-1]) and name not in re.split(
            "[.: ]", " ".join(known)
        ):
            valid = f"Its boundaries are {', '.join(sorted(known))}." if known else "It has none."
            raise DejarunError(f"the tape has no boundary {what[5:]!r}, and the code has no such function. {valid}")
    elif what.startswith("socket:") and what[7:]:
        if "://" in what:
            raise DejarunError(f"{what!r} is a URL. Name its host alone, as in socket:mail.example.com.")
    elif what not in ("model", "db", READS, "file", "process", "all") and not (what.startswith("http:") and what[5:]):
        raise DejarunError(f"{what!r} is nothing that can go live or be answered. Name {_WHATS}.")
    elif "/" in what:
        raise DejarunError(f"{what!r} is a URL. Name its host alone, as in http:api.example.com.")


def _check_default(tape: Tape, what: str, value: object) -> None:
    if what.isdecimal():
        raise DejarunError(f"--default takes WHAT=VALUE. To answer step {what}, use --set {what}=VALUE.")
    _check_what(tape, what, asks_a_model=False)
    for step in [step for step in tape.steps if isinstance(step, ModelStep) and not step.in_child][: what == "model"]:
        write_reply.check_reply(step.request["url"], value)


def _is_in_the_code(tape: Tape, name: str) -> bool:
    """Whether the project's code now defines a function or a tool, which may be newer than the tape."""
    project, defined = (
        _settings.find_project(),
        re.compile(rf"""def {re.escape(name)}\(|name=["']{re.escape(name)}["']"""),
    )
    folders = {os.path.dirname(os.path.join(project, path)) for path in tape.facts.get("source", {})}
    files = (file for folder in folders for file in glob.glob(os.path.join(glob.escape(folder), "*.py")))
    return bool(name) and any(defined.search((source_digests.read(file) or b"").decode("latin-1")) for file in files)


def _unseen(name: str) -> DejarunError:
    return DejarunError(
        f"the tool {name} cannot be intercepted: no function of its own was found for it. Put its code in one, mark "
        "that with @dejarun.tool or name it under `tools` in [tool.dejarun], and record again."
    )


def _tool_name(tape: Tape, target: str, usage: str) -> str:
    if not target.startswith("tool:"):
        raise DejarunError(f"{usage}, not {target!r}.")
    name = target.removeprefix("tool:")
    own = (step for step in tape.steps if step.kind == "tool" and step.id and not step.in_child)
    known = tape.facts.get(TOOLS, {}) | {step.name: True for step in own}
    if not known.get(name):
        if _is_hosted(tape, target):
            raise DejarunError(
                f"the provider runs {name} within a model call. Answer that step with --set N=VALUE, "
                f"or let it run with --live model --allow {target}."
            )
        if name in known or any(step.kind == "tool" and step.name == name for step in tape.steps):
            raise _unseen(name)
        if _is_in_the_code(tape, name):
            return name
        valid = ", ".join(sorted(each for each, found in known.items() if found))
        raise DejarunError(
            f"the tape has no tool {name!r}. " + (f"Its tools are {valid}." if valid else "It has none.")
        )
    return name


def can_be_set(step: Step, value: object) -> bool:
    """Whether `--set` can answer a step with such a value. A model's reply is not checked against its format."""
    if step.in_child or step.id is None or isinstance(step, RequestStep):
        return False
    return step.kind == "model" or (step.kind in KINDS and KINDS[step.kind].can_be_set(step._begin.request, value))


def _check_editable(step: Step, value: object) -> None:
    if step.in_child:
        raise DejarunError(
            f"--set {step.n}: a child process made that call, and a replay does not run the child. "
            "Record the child as a run of its own, or run it for real with --live process."
        )
    if getattr(step, "hosted", False):
        raise DejarunError(f"--set {step.n}: the provider ran that tool. Set the reply of the model step before it.")
    if step.id is None:
        raise _unseen(step.name)
    if isinstance(step, RequestStep):
        raise DejarunError(f"--set {step.n}: that is the request itself. Name a step that answered it.")
    if step.kind == "model":
        write_reply.check_reply(step.request["url"], value)
    elif not can_be_set(step, value):
        raise DejarunError(
            f"--set {step.n}: this {step.kind} step cannot be given that answer. A model, tool, http, input or call "
            "step can, a file that is read can, and so can a query, with a list of rows."
        )


def _target(tape: Tape, model: str) -> Target | None:
    from dejarun._providers import translation

    last = [step for step in tape.steps if isinstance(step, ModelStep)][-1:]
    return translation.parse(model, any(s.provider == "ollama" or ":" in (s.requested_model or "") for s in last))


def _check_models(tape: Tape, changes: Changes, target: Target | None) -> dict[str, str]:
    """Returns the snapshots to pin."""
    steps = [step for step in tape.steps if isinstance(step, ModelStep) and not step.in_child]
    is_all_in_children = not steps and any(isinstance(step, ModelStep) for step in tape.steps)
    if is_all_in_children and (changes.model or changes.params or {"process", "all"}.isdisjoint(changes.live)):
        raise DejarunError(
            "every model call of this run was made by a child process, which dejarun can neither steer nor stop. "
            "To run the child again as it is, with all its effects, use --live process."
        )
    later = [step for step in steps if (step.n or 0) >= changes.start]
    if target is not None:
        from dejarun._fork import translatable

        later = translatable.check(tape, later, changes, target)
    one_of_each = {(step.provider, step.request["url"]): step for step in later[:1] + later[-1:]}
    for step in {step.provider: step for step in later}.values():
        if changes.model and target is None:
            rewrite.check_model(step.request["url"], step.provider, changes.model, step.requested_model)
    for step in one_of_each.values():
        if missing := credentials.missing_for(step.request, tape.facts.get("env", {}), os.environ):
            raise DejarunError(credentials.missing_message(missing))
    pairs = ((step.requested_model, _snapshot(step)) for step in steps if not step.translated_to)
    return {requested: snapshot for requested, snapshot in pairs if requested and snapshot}


def _snapshot(step: ModelStep) -> str | None:
    return rewrite.pinned(step.requested_model, step.model, step.request["url"], step._head().get("headers"))
