"""Tools that the provider itself runs during a model call, and that may act: remote MCP, hosted code and the like."""

import re

from dejarun._providers.parts import Json, mapping, objects, string

# The client runs the first kinds, and the searches only read. A kind that is not known is taken to act.
_HARMLESS = re.compile(
    r"function|custom|namespace|toolspec|cachepoint|computer|localshell|applypatch|bash|texteditor|memory"
    r"|(web|file|google|tool)search"
)


def _acts(kind: str) -> bool:
    return not _HARMLESS.match(kind.replace("_", "").lower())


def _kinds_that_act(tool: Json) -> list[str]:
    if tool.get("type") == "shell":
        return [] if mapping(tool.get("environment")).get("type") == "local" else ["shell"]
    # Gemini and Bedrock name a tool's kind by its key.
    kinds = [string(tool["type"])] if tool.get("type") else [] if "name" in tool else list(tool)
    return list(filter(_acts, kinds))


def acting(body: Json) -> list[list[str]]:
    """For each such tool in a request's body, the names that it goes by: its own, if it has one, then its kind."""
    found = [(server.get("name"), "mcp") for server in objects(body.get("mcp_servers"))]
    for tool in (*objects(body.get("tools")), *objects(mapping(body.get("toolConfig")).get("tools"))):
        label = tool.get("server_label") or tool.get("mcp_server_name") or tool.get("name")
        found += [(label, re.sub(r"_(\d+|toolset)$", "", kind)) for kind in _kinds_that_act(tool)]
    return [[label, kind] if label and isinstance(label, str) else [kind] for label, kind in found]


def remove(body: Json) -> list[str]:
    """Take such tools out of a request's body, and return their kinds."""
    removed = ["mcp"] if body.pop("mcp_servers", None) else []
    for holder in (body, mapping(body.get("toolConfig"))):
        kept, kinds = [], []
        for tool in objects(holder.get("tools")):
            kinds += (acting := _kinds_that_act(tool))
            if rest := {
                key: value for key, value in tool.items() if key not in acting and tool.get("type") not in acting
            }:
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
            for key in ("tools", "tool_choice", "toolConfig", "parallel_tool_calls", "container"):
                body.pop(key, None)
    return sorted(set(removed))
