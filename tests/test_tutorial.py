"""Runs the commands of docs/tutorial.md."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_every_command_ends_as_the_page_says(project, world):
    amounts = iter(["$24.99"])

    @world.route("/v1/chat/completions")
    def model(request):
        turns = [("lookup", {"order": "A-17"}), ("refund", None), (None, None)]
        name, arguments = turns[sum(message["role"] == "tool" for message in request.json()["messages"])]
        message = {"role": "assistant", "content": "Done."}
        if name:
            function = {"name": name, "arguments": json.dumps(arguments or {"amount": next(amounts, "24.99")})}
            message |= {"content": None, "tool_calls": [{"id": "1", "type": "function", "function": function}]}
        return {"object": "chat.completion", "model": "m", "choices": [{"index": 0, "message": message}]}

    project.write("refund_agent.py", (ROOT / "examples/refund_agent.py").read_bytes())
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL)
    said = ""
    for line in "".join(blocks).splitlines():
        result = project.run("sh", "-c", line, env=project.live_env)
        assert result.code == int(line.partition(" # ")[2] or 0), f"{line}\n{result.stdout}\n{result.stderr}"
        said += result.stdout
    assert "Step 3 doomed the run" in said and (project.path / "refunds.txt").read_text() == "2499\n"
