"""A model that says what a test chooses, and a client for it that needs no SDK and so starts quickly."""

import json

CLIENT = """
import json, os, urllib.request

def post(path, body):
    url = os.environ["WORLD_URL"] + path
    request = urllib.request.Request(url, json.dumps(body).encode(), {"Content-Type": "application/json"})
    return json.load(urllib.request.urlopen(request))

def chat(messages, *tools, model="m", path="/v1/chat/completions"):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    offered = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in tools]
    return post(path, {"model": model, "messages": messages, "tools": offered})["choices"][0]["message"]
"""


def completion(text=None, **calls):
    functions = [{"name": name, "arguments": json.dumps(arguments)} for name, arguments in calls.items()]
    message = {"role": "assistant", "content": text}
    message["tool_calls"] = [{"id": f"c{n}", "type": "function", "function": each} for n, each in enumerate(functions)]
    return {"id": "r", "object": "chat.completion", "model": "m", "choices": [{"index": 0, "message": message}]}


def serve(project, world, answer, path="/v1/chat/completions"):
    """Give the project `net.py`, and answer its model calls with `answer(body)`. Returns the bodies, as they come."""
    project.write("net.py", CLIENT)
    asked = []

    @world.route(path)
    def _(request):
        asked.append(request.json())
        return answer(asked[-1])

    return asked


def edit(project, name, old, new):
    path = project.path / name
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))
