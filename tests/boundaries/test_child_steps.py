"""The model and tool calls of a child process are steps of its parent's tape."""

import json

import pytest

WORKER = """
    import json, os, sys, urllib.request
    def lookup(sku):
        return f"{sku} is in stock"
    def ask(messages):
        schema = {"type": "object", "properties": {"sku": {"type": "string"}}}
        tools = [{"type": "function", "function": {"name": "lookup", "parameters": schema}}]
        body = json.dumps({"model": "m", "messages": messages, "tools": tools}).encode()
        request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body)
        request.add_header("Authorization", "Bearer " + os.environ["OPENAI_API_KEY"])
        return json.load(urllib.request.urlopen(request))["choices"][0]["message"]
    messages = [{"role": "user", "content": "Is it in stock?"}]
    messages.append(ask(messages))
    call = messages[-1]["tool_calls"][0]
    result = lookup(**json.loads(call["function"]["arguments"]))
    print(ask([*messages, {"role": "tool", "tool_call_id": call["id"], "content": result}])["content"])
    print([name for name in os.environ if "DEJARUN" in name or name == "PYTHONPATH"])
"""
PARENTS = {
    "blocking": "import subprocess, sys\nsubprocess.run([sys.executable, 'worker.py'])",
    "asyncio": "import asyncio\nasync def main():\n"
    "    await (await asyncio.create_subprocess_shell('python worker.py')).wait()\nasyncio.run(main())",
    "grandchild": "import subprocess\n"
    "subprocess.run(['python', '-c', 'import subprocess; subprocess.run([\"python\", \"worker.py\"])'])",
}


def outline(project, tape=None):
    steps = json.loads(project.dejarun("show", tape or project.tape, "--json").stdout)["steps"]
    return [(step["kind"], step["inside"]) for step in steps]


@pytest.mark.parametrize("parent", PARENTS)
def test_a_python_childs_calls_are_steps_and_the_child_sees_nothing_of_it(roundtrip, project, parent):
    project.write("worker.py", WORKER)
    recorded, _ = roundtrip(PARENTS[parent] + "\nopen('done', 'w').close()", env={"TMPDIR": project.outside})
    assert recorded.stdout.endswith("\n[]\n")
    assert outline(project) == [("process", None), ("model", 1), ("tool", 1), ("model", 1), ("file", None)]
    assert project.keys["OPENAI_API_KEY"] not in json.dumps(project.show("--all"))
    assert list(project.outside.iterdir()) == []


@pytest.mark.slow
def test_a_childs_steps_are_kept_by_a_fork_and_cannot_be_changed(project):
    project.write("worker.py", WORKER)
    project.record(PARENTS["blocking"])
    steps = outline(project)
    for flags in ((), ("--live", "process")):
        assert project.replay("-o", "fork.tape", *flags, env=project.live_env).code == 0
        assert outline(project, "fork.tape") == steps
        (project.path / "fork.tape").unlink()
    assert project.dejarun("test", project.tape).code == 0
    for flags in (("--set", "2=No"), ("--live", "model"), ("--break", "2")):
        refused = project.replay(*flags, env=project.live_env)
        assert refused.code == 125 and "child process" in refused.stderr


def test_another_program_is_given_no_variable_of_ours(project):
    assert "DEJARUN" not in project.record("import os\nos.system('env')").stdout


@pytest.mark.frameworks
def test_the_claude_agent_sdks_stream_is_read_as_steps(roundtrip, project):
    source = """
        import asyncio, claude_agent_sdk as sdk
        @sdk.tool("refund", "Refund an item.", {"sku": str})
        async def refund(given):
            return {"content": [{"type": "text", "text": "Refunded " + given["sku"]}]}
        async def main():
            servers = {"shop": sdk.create_sdk_mcp_server(name="shop", tools=[refund])}
            options = sdk.ClaudeAgentOptions(mcp_servers=servers, allowed_tools=["mcp__shop__refund"], tools=[])
            async with sdk.ClaudeSDKClient(options=options) as client:
                await client.query("Refund my kettle.")
                async for message in client.receive_response():
                    if isinstance(message, sdk.ResultMessage):
                        print(message.result)
        asyncio.run(main())
    """
    quiet = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY")
    recorded, _ = roundtrip(source, env=dict.fromkeys((*quiet, "DISABLE_ERROR_REPORTING"), "1"))
    steps = project.show()["steps"]
    first, last = (step for step in steps if step["kind"] == "model")
    (tool,) = (step for step in steps if step["name"] == "refund")
    assert first["messages"] == [{"role": "user", "content": "Refund my kettle."}]
    assert (tool["name"], tool["asked_by"], tool["derived"]) == ("refund", first["n"], False)
    assert last["messages"][-1]["content"].startswith("Refunded " + tool["arguments"]["sku"])
    assert last["text"].strip() == recorded.stdout.strip()
