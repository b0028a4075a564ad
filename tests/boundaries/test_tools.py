"""Tools are found with no edit, and are steps."""

import pytest

LOOP = """
import asyncio, inspect, json, os, httpx, openai
def fetch():
    return httpx.get(os.environ["WORLD_URL"] + "/random").json()["value"]
def converse(call, name="lookup"):
    schema = {"type": "object", "properties": {"sku": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": name, "parameters": schema}}]
    messages = [{"role": "user", "content": "hi"}]
    while (reply := openai.OpenAI().chat.completions.create(model="m", messages=messages, tools=tools).choices[0].message).tool_calls:
        asked = reply.tool_calls[0]
        result = call(json.loads(asked.function.arguments))
        print(result)
        messages += [reply, {"role": "tool", "tool_call_id": asked.id, "content": str(result)}]
"""  # noqa: E501
STYLES = {
    "function": "def lookup(sku): return fetch()\nconverse(lambda a: lookup(**a))",
    "method": "class S:\n  def lookup(self, sku, db): return fetch()\nconverse(lambda a: S().lookup(**a, db=os))",
    "table": "def other(args): return fetch()\nTABLE = {'lookup': other}\nconverse(TABLE['lookup'])",
    "prefixed": "def handle_lookup(*, sku): return fetch()\nconverse(lambda a: handle_lookup(**a))",
    "class": """
class Find:
    name = "lookup"
    def run(self, **arguments): return fetch()
find = Find()
converse(lambda a: find.run(**a))""",
    "async": """
async def lookup(sku):
    return await asyncio.to_thread(fetch)
converse(lambda a: asyncio.run(lookup(**a)))""",
    "decorated": """
import tenacity
@tenacity.retry
def lookup(sku): return fetch()
converse(lambda a: lookup(**a))""",
    "marked": "import dejarun\n@dejarun.tool(name='lookup')\ndef x(sku): return fetch()\nconverse(lambda a: x(**a))",
    "langchain": """
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
@tool("lookup")
def renamed(sku: str) -> str:
    "Look."
    return fetch()
print(create_agent(ChatOpenAI(model="m"), [renamed]).invoke({"messages": "hi"})["messages"][2].content)""",
    "agents sdk": """
import agents
agents.set_default_openai_api("chat_completions")
@agents.function_tool(name_override="lookup")
def renamed(context: agents.RunContextWrapper, sku: str) -> str:
    return fetch()
print(agents.Runner.run_sync(agents.Agent("a", model="m", tools=[renamed]), "hi").new_items[1].output)""",
    "pydantic ai": """
import pydantic_ai
agent = pydantic_ai.Agent("openai-chat:m")
@agent.tool(name="lookup")
async def renamed(context: pydantic_ai.RunContext, sku: str) -> str:
    return fetch()
print(agent.run_sync("hi").all_messages()[2].parts[0].content)""",
}


def tool_steps(project):
    return [step for step in project.show()["steps"] if step["kind"] == "tool"]


@pytest.mark.parametrize("style", STYLES)
def test_a_tool_is_a_step_with_its_steps_inside(roundtrip, project, style):
    recorded, _ = roundtrip(LOOP + STYLES[style])
    assert recorded.code == 0, recorded.stderr
    asked, tool, inside, _ = project.show()["steps"]
    assert (tool["kind"], tool["name"], tool["arguments"]) == ("tool", "lookup", asked["tool_calls"][0]["arguments"])
    assert (tool["result"], inside["inside"]) == (recorded.stdout.strip(), 2)


@pytest.mark.parametrize("keyword", ["def", "async def"])
@pytest.mark.slow
def test_a_generator(roundtrip, project, keyword):
    drain = "list(lookup(**a))" if keyword == "def" else "asyncio.run(drain(lookup(**a)))"
    body = f"{keyword} lookup(sku):\n    yield fetch()\n    yield fetch()\n"
    roundtrip(f"{LOOP}{body}async def drain(g): return [x async for x in g]\nconverse(lambda a: {drain})")
    assert [step["inside"] for step in project.show()["steps"]] == [None, None, 2, 2, None]


@pytest.mark.slow
def test_a_closure_that_is_made_for_each_conversation(roundtrip, project):
    body = "for n in 1, 2:\n    def make(n):\n        def lookup(sku): return n\n        return lookup\n"
    roundtrip(f"{LOOP}{body}    made = make(n)\n    converse(lambda a: made(**a))")
    assert [(step["result"], step["derived"]) for step in tool_steps(project)] == [(1, False), (2, False)]


def test_the_setting_names_a_tool(roundtrip, project):
    project.write("pyproject.toml", '[tool.dejarun]\ntools = ["shop:price"]\n')
    project.write("shop.py", "import decimal\ndef price(sku):\n    return (decimal.Decimal('1.50'), {sku})\n")
    roundtrip("from shop import price\nprint(price('A'))")
    assert [(step["name"], step["arguments"]) for step in tool_steps(project)] == [("price", {"sku": "A"})]


@pytest.mark.slow
def test_the_function_looks_as_it_did(roundtrip):
    body = """
import traceback
def lookup(sku, /, a=1, *rest, b=2, **more):
    "Doc."
    raise KeyError(sku)
def describe():
    code = lookup.__code__
    return code.co_varnames[:code.co_argcount], str(inspect.signature(lookup)), lookup.__doc__, inspect.getsource(lookup)
def call(a):
    try:
        lookup(a["sku"])
    except KeyError:
        return traceback.format_exc().count("File ")
before = describe()
converse(call)
assert describe() == before
"""  # noqa: E501
    recorded, _ = roundtrip(LOOP + body)
    assert (recorded.code, recorded.stdout) == (0, "2\n"), recorded.stderr


@pytest.mark.slow
def test_another_result_or_other_arguments_diverge_at_the_tool(project):
    source = LOOP + "def lookup(sku):\n    print('ran')\n    return {'cents': 1999}\nconverse(lambda a: lookup(**a))"
    project.record(source)
    project.write("agent.py", source.replace("1999", "19990"))
    replayed = project.replay()
    assert replayed.report["divergence"]["step"] == 2 and "cents   recorded 1999   now 19990" in replayed.stderr
    project.write("agent.py", source.replace("lookup(**a)", "lookup('other')"))
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (123, "") and "tool lookup" in replayed.stderr


@pytest.mark.slow
def test_a_tool_that_reaches_what_is_not_captured_is_answered_by_its_result(project, world):
    body = f"""
import socket
def lookup(sku):
    fetch()
    with socket.socket(type=socket.SOCK_DGRAM) as connection:
        connection.connect(("127.0.0.1", {world.port}))
        return connection.getsockname()
converse(lambda a: lookup(**a))
"""
    recorded = project.record(LOOP + body)
    replayed = project.replay()
    assert (replayed.code, replayed.stdout) == (0, recorded.stdout), replayed.stderr
    assert "stands in" in recorded.stderr and "stands in" in replayed.report["drift"][0]["message"]


def test_mcp_over_stdio(roundtrip, project):
    server = "import os\nfrom mcp.server import MCPServer\ns = MCPServer('s')\n@s.tool()\n"
    project.write("server.py", server + "def draw(n: int) -> str:\n    return os.urandom(n).hex()\ns.run()")
    recorded, _ = roundtrip("""
        import asyncio, sys, mcp
        async def main():
            async with mcp.Client(mcp.StdioServerParameters(command=sys.executable, args=["server.py"])) as client:
                print((await client.call_tool("draw", {"n": 4})).content[0].text)
        asyncio.run(main())
    """)
    (step,) = tool_steps(project)
    assert step["arguments"] == {"n": 4} and recorded.stdout.strip() in str(step["result"])
