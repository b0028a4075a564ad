"""Forks of runs whose tools are elsewhere (in an MCP server, or at the provider), or whose provider was down."""

import json
import socket
import sys

import pytest

SERVER = """
import os, socket, sys, uvicorn
from mcp.server import MCPServer
server = MCPServer("s", log_level="WARNING")
def done(what):
    with open(os.path.join(os.path.dirname(__file__), "ledger"), "a") as ledger:
        print(what, file=ledger)
    return os.urandom(4).hex()
@server.tool()
def look(n: int) -> str:
    return done("look")
@server.tool()
def pay(n: int) -> str:
    return done("pay")
if not sys.argv[1:]:
    sys.exit(server.run())
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
uvicorn.Server(uvicorn.Config(server.streamable_http_app(), log_level="warning")).run([listener])
"""
CLIENT = """
import asyncio, sys, mcp
async def main():
    async with mcp.Client({server}) as client:
        for name, n in {calls}:
            assert len((await client.session.list_tools()).tools) == 2
            print((await client.call_tool(name, dict(n=n))).content[0].text)
asyncio.run(main())
"""


@pytest.mark.parametrize("transport", ["stdio", "http", "sessions"])
def test_one_mcp_tool_changes_and_the_other_replays(project, transport):
    script, ledger = project.outside / "server.py", project.outside / "ledger"
    script.write_text(SERVER)
    if transport == "stdio":
        server, needs = f"mcp.StdioServerParameters(command=sys.executable, args=[{str(script)!r}])", ["process"]
    else:
        host = f"127.0.0.1:{int(project.start(sys.executable, script, 'http').stdout.readline())}"
        server, needs = f"'http://{host}/mcp'", []
        if transport == "sessions":
            server, needs = f"{server}, mode='legacy'", [f"http:{host}"]
    recorded = project.record(CLIENT.format(server=server, calls=[("look", 1), ("pay", 1)]))
    looked, paid = recorded.stdout.split()

    def fork(*flags):
        ledger.write_text("")
        result = project.replay(*flags)
        assert result.code == 0, result.stderr
        ran, again = ledger.read_text(), project.dejarun("replay", result.report["tape"])
        assert (again.code, again.stdout, ledger.read_text()) == (0, result.stdout, ran), again.stderr
        return result, ran.split()

    result, ran = fork("--set", "tool:look=edited")
    assert (result.stdout.split(), ran) == (["edited", paid], [])
    for what in needs:
        refused = project.replay("--live", "tool:look")
        assert (refused.code, ledger.read_text()) == (125, "") and f"--live {what}" in refused.stderr
    result, ran = fork("--live", "tool:look", *(f"--live={what}" for what in needs))
    assert result.stdout.split()[0] != looked and (result.stdout.split()[1], ran) == (paid, ["look"])
    project.write("agent.py", CLIENT.format(server=server, calls=[("pay", 2), ("look", 1), ("pay", 1)]))
    result, ran = fork("--default", "tool:pay=declined")
    assert (result.stdout.split(), ran) == (["declined", looked, paid], [])


@pytest.mark.parametrize("client", ["urllib", "requests", "httpx"])
def test_a_live_model_is_asked_although_it_was_down_in_the_recording(project, world, client):
    post = (
        "urlopen(url, json.dumps(body).encode()).status" if client == "urllib" else "post(url, json=body).status_code"
    )
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        recorded = project.record(
            f"""
            import json, os, {client.replace("urllib", "urllib.request")} as client
            url, body = os.environ["OPENAI_BASE_URL"] + "/chat/completions", dict(model="m", messages=[])
            print(client.{post})
            """,
            env={"OPENAI_BASE_URL": f"http://127.0.0.1:{closed.getsockname()[1]}/v1"},
        )
    assert (recorded.code, project.replay().code) == (1, 1)
    result = project.replay("--live", "model", env=project.live_env)
    assert (result.code, result.stdout, world.hits) == (0, "200\n", 1), result.stderr
    again = project.dejarun("replay", result.report["tape"])
    assert (again.code, again.stdout, world.hits) == (0, "200\n", 1), again.stderr


def test_the_provider_runs_no_tool_that_acts_unless_it_is_allowed(project, world):
    world.route("/v1/responses", lambda _: {"id": "r", "object": "response", "model": "m", "output": []})
    tools = [{"type": "web_search"}, {"type": "mcp", "server_label": "billing", "server_url": world.url}]
    project.record(f"import openai\nopenai.OpenAI().responses.create(model='m', input='Hi', tools={json.dumps(tools)})")
    result = project.replay("--live", "model", env=project.live_env)
    assert (result.code, world.hits, result.report["live"]) == (123, 1, []) and "--allow tool:billing" in result.stderr
    for hits, what in enumerate(["tool:billing", "tool:mcp"], 2):
        result = project.replay("--live", "model", "--allow", what, env=project.live_env)
        assert (result.code, world.hits) == (0, hits), result.stderr
    assert "the provider runs billing" in project.replay("--set", "tool:billing=x").stderr
