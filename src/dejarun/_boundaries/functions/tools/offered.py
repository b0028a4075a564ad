"""Makes steps of the tools that a request offers to a model."""

from __future__ import annotations

import gc
import sys
from collections import Counter
from collections.abc import Collection
from functools import partial
from types import CodeType, FunctionType
from typing import Any

from dejarun._boundaries.functions.tools import arguments, calling, declared, finding
from dejarun._engine import context
from dejarun._engine.run import Run
from dejarun._engine.seam import Lane
from dejarun._patching.replace_code import redirect
from dejarun._providers import offered_tools
from dejarun._tape.records import MAYBE_MCP, TOOLS

_MOST_LOOKS = 3


class _Offered:
    def __init__(self, run: Run) -> None:
        self.fields: dict[str, Collection[str]] = {}
        self.last_list = b"\0"
        self.closures: dict[CodeType, str] = {}  # to look out for


class _Known:
    """The tools that were found. Looking reads the whole heap, so the requests of a service share this."""

    def __init__(self, run: Run) -> None:
        self.intercepted: set[str] = set()
        self.missed: Counter[str] = Counter()
        self.closures: dict[CodeType, str] = {}  # tools that may be made afresh, as for each ticket
        self.looks: Counter[CodeType] = Counter()  # requests that looked for another such; below 0 once one was found


def note_request(lane: Lane, body: bytes) -> None:
    state = lane.run.state(_Offered)
    if lane.scope is not None:
        lane.scope.asked_a_model = True
    with context.passthrough():
        try:
            _look(lane.run, state, body)
        except Exception as error:
            lane.run.abandon_tape(error)


def _look(run: Run, state: _Offered, body: bytes) -> None:
    known = run.set_up().state(_Known)
    if body.rfind(state.last_list) < 0:
        state.last_list, tools = offered_tools.read(body) or (b"\0", {})
        if new := {name: fields for name, fields in tools.items() if name not in state.fields}:
            state.fields |= new
            _find(run, known, {name: fields for name, fields in new.items() if name not in known.intercepted})
            for name in new:  # an MCP server's are intercepted without being found
                run.facts(TOOLS).pop(name, None)
                run.fact(TOOLS, name, partial(_is_intercepted, known, name))
            for code, name in list(known.closures.items()):
                if name in new and known.looks[code] < _MOST_LOOKS:
                    known.looks[code] += 1
                    state.closures[code] = name
    if state.closures:
        for each in gc.get_referrers(*state.closures):
            if type(each) is FunctionType and not vars(each) and each.__code__ in state.closures:
                known.looks[each.__code__] = -sys.maxsize
                _intercept(finding.Found(state.closures[each.__code__], each, False))


def _is_intercepted(known: _Known, name: str) -> bool | str:
    return name in known.intercepted or name in declared.served or ("mcp.client.session" in sys.modules and MAYBE_MCP)


def _find(run: Run, known: _Known, tools: dict[str, Collection[str]]) -> None:
    tools = {name: fields for name, fields in tools.items() if known.missed[name] < _MOST_LOOKS}
    for found in finding.find(tools) if tools else ():
        if run.replaying and run.facts(TOOLS).get(found.name) is False and finding.is_from_exec(found.function):
            continue  # an earlier dejarun did not find these, so its tapes have no steps for them
        if "<locals>" in (code := found.function.__code__).co_qualname and not vars(found.function):
            known.closures[code] = found.name
        known.intercepted.add(found.name)
        _intercept(found)
    known.missed.update(tools.keys() - known.intercepted)


def _intercept(found: finding.Found) -> None:
    if getattr(found.function, calling.MARK, False):
        return
    signature = arguments.signature_of(found.function)

    def identify(lane: Lane, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
        name = finding.name_of(args[0]) if found.by_instance and args else found.name
        fields = lane.run.state(_Offered).fields.get(name) if isinstance(name, str) else None
        given = None if fields is None else arguments.chosen(signature, fields, args, kwargs)
        return None if given is None else (name, given)

    redirect(found.function, lambda original: calling.wrap(original, identify), calling.MARK)
