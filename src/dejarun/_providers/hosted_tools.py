"""Tools that the provider itself runs during a model call, and that may act: remote MCP, hosted code and the like."""

import re
from collections.abc import Iterator

from dejarun._providers.parts import Json, mapping, objects, string, without

# The client runs the first kinds, and the second only read. A kind that is not known is taken to act.
_HARMLESS = re.compile(
    r"function|custom|namespace|toolspec|cachepoint|computer|browsertoolset|localshell|applypatch|bash|texteditor"
    r"|memory|wait\d"
    r"|(web|file|google|tool|browser|enterpriseweb|parallelai|exaai)search|(retrieval|googlemaps|clock|videoread)$"
    r"|(x|collections|attachment)search$|advisor\d"
)
# Every request for which `acting` finds anything holds one of these words, or hides a letter behind an escape.
MAY_BRING_ANY = re.compile(rb"tool|mcp|prompt|thread|agent|environment|cache|compound|\\u00[67]|\0")
_LABELS = ("server_label", "serverLabel", "mcp_server_name", "name")
_ADDING_TOOLS = {"additional_tools": "tools", "tool_search_output": "tools", "system_input": "added_tools"}


def acts(kind: str) -> bool:
    return not _HARMLESS.match(kind.replace("_", "").lower())


def _kinds_that_act(tool: Json) -> list[str]:
    if tool.get("type") == "shell":
        return [] if mapping(tool.get("environment")).get("type") == "local" else ["shell"]
    # Gemini and Bedrock name a tool's kind by its key.
    kinds = [string(tool["type"])] if tool.get("type") else [] if "name" in tool else list(tool)
    return list(filter(acts, kinds))


def _names(tool: Json) -> Iterator[list[str]]:
    for kind in _kinds_that_act(tool):
        for spec in objects(tool.get(kind)) or [tool]:
            label = string(next(filter(None, map(spec.get, _LABELS)), None))
            general = "mcp" if kind.startswith("mcp") else re.sub(r"_(\d+|toolset)$", "", kind)
            yield [label, general] if label else [general]


def _holders(body: Json) -> list[Json]:
    """The objects that may list tools. Bedrock passes its additional fields on to the model's maker."""
    return [body, mapping(body.get("toolConfig")), mapping(body.get("additionalModelRequestFields"))]


def _added_midway(body: Json) -> Iterator[Json]:
    for item in objects(body.get("input")):
        yield from objects(item.get(_ADDING_TOOLS.get(string(item.get("type")), "")))
    for message in objects(body.get("messages")):
        for block in objects(message.get("content")):
            for change in (block, *objects(block.get("tool_changes"))):
                if change.get("type") == "tool_addition":
                    yield from objects(mapping(change.get("tool")).get("definition"))


def acting(body: Json) -> list[list[str]]:
    """For each such tool in a request's body, the names that it goes by: its own, if it has one, then its kind."""
    listed = [tool for holder in _holders(body) for tool in objects(holder.get("tools"))]
    servers = [server | {"type": "mcp"} for holder in _holders(body) for server in objects(holder.get("mcp_servers"))]
    found = [names for tool in (*servers, *listed, *_added_midway(body)) for names in _names(tool)]
    # These bring tools that the request does not list.
    unlisted = {
        "prompt": mapping(body.get("prompt")).get("id"),
        "thread": mapping(body.get("thread")).get("previous_message_id"),
        "agent": "input" in body and string(body.get("agent")),
        "environment": "input" in body and body.get("environment"),
        "cache": "contents" in body and (body.get("cachedContent") or body.get("cached_content")),
        "compound": re.match(r"(groq/)?compound(-|$)", string(body.get("model"))),
    }
    return found + [[kind] for kind, is_used in unlisted.items() if is_used]


def remove(body: Json) -> list[str]:
    """Take such tools out of a request's lists of tools, and return their kinds. `acting` gives any that are left."""
    removed = []
    for holder in _holders(body):
        removed += ["mcp"] if holder.pop("mcp_servers", None) else []
        kept, kinds = [], []
        for tool in objects(holder.get("tools")):
            kinds += (acting := _kinds_that_act(tool))
            if tool.get("type") not in acting and (rest := without(tool, *acting)):
                kept.append(rest)
        if not kinds:
            continue
        removed += kinds
        holder["tools"] = kept
        choice = mapping(body.get("tool_choice"))
        names = {tool.get("name") or mapping(tool.get("function")).get("name") for tool in kept}
        if choice.get("type") in (*kinds, "allowed_tools") or choice.get("name") not in (None, *names):
            del body["tool_choice"]
        if not kept:
            for key in ("tools", "tool_choice", "parallel_tool_calls", "container"):
                holder.pop(key, None)
            if holder is not body.get("additionalModelRequestFields"):
                body.pop("toolConfig", None)
    return sorted(set(removed))
