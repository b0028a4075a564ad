import pytest

from dejarun._providers.hosted_tools import acting

MCP = {"type": "mcp", "server_label": "shop"}
ADDITION = {"type": "tool_addition", "tool": {"definition": {"type": "mcp_toolset", "mcp_server_name": "shop"}}}


@pytest.mark.parametrize(
    "body",
    [
        {"tools": [MCP]},
        {"input": [{"type": "additional_tools", "tools": [MCP]}]},
        {"input": [{"type": "tool_search_output", "tools": [MCP]}]},
        {"input": [{"type": "system_input", "added_tools": [{"type": "mcp_server", "name": "shop"}]}]},
        {"messages": [{"role": "system", "content": [ADDITION]}]},
        {"messages": [{"role": "assistant", "content": [{"type": "compaction", "tool_changes": [ADDITION]}]}]},
        {"tools": [{"mcpServers": [{"name": "shop"}]}]},
        {"additionalModelRequestFields": {"mcp_servers": [{"name": "shop"}]}},
    ],
)
def test_a_remote_server_is_found_wherever_a_request_may_name_it(body):
    assert acting(body) == [["shop", "mcp"]]


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        ({"prompt": {"id": "pmpt_1"}}, "prompt"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"model": "groq/compound-mini"}, "compound"),
        ({"contents": [], "cachedContent": "cachedContents/abc"}, "cache"),
        ({"input": "hi", "environment": "remote"}, "environment"),
    ],
)
def test_tools_that_the_request_does_not_list(body, kind):
    assert acting(body) == [[kind]]


def test_tools_that_only_read_or_that_the_client_runs():
    typed = ("clock", "video_read", "browser_search", "browser_toolset_20260801", "wait_20261101", "advisor_20260301")
    keyed = ("googleMaps", "retrieval", "enterpriseWebSearch", "exaAiSearch", "functionDeclarations")
    listing = {"type": "mcp_list_tools", "tools": [{"name": "f"}]}
    tools = [*({"type": kind} for kind in typed), dict.fromkeys(keyed)]
    assert acting({"tools": tools, "input": [listing], "prompt": "text", "thread": {"type": "create"}}) == []


def test_a_fork_asks_before_it_sends_a_stored_prompt(project, world):
    world.route("/v1/responses", lambda request: {"object": "response", "model": "m", "output": []})
    project.record("""
        import json, os, urllib.request
        body = json.dumps({"model": "m", "prompt": {"id": "pmpt_1"}}).encode()
        urllib.request.urlopen(os.environ["OPENAI_BASE_URL"] + "/responses", body).read()
    """)

    stopped = project.replay("--live", "model", env=project.live_env)
    assert (stopped.code, world.hits) == (123, 1) and "--allow tool:prompt" in stopped.stderr
    allowed = project.replay("--live", "model", "--allow", "tool:prompt", env=project.live_env)
    assert (allowed.code, world.hits) == (0, 2), allowed.stderr
