"""A chat in the terminal that remembers: memory.json is replaced atomically, and saved again on exit."""

import atexit
import cmd
import getpass
import json
import os
import shelve
import tempfile
import time
from pathlib import Path

from anthropic import Anthropic

MEMORY = Path("memory.json")
memory = json.loads(MEMORY.read_text()) if MEMORY.exists() else {"facts": [], "messages": []}


@atexit.register
def save():
    with tempfile.NamedTemporaryFile("w", dir=".", delete=False) as file:
        json.dump(memory | {"saved": time.time()}, file)
        file.flush()
        os.fsync(file.fileno())
    os.replace(file.name, MEMORY)


class Chat(cmd.Cmd):
    prompt = "you> "
    client = Anthropic()

    def precmd(self, line):
        return line.removeprefix("/")

    def do_remember(self, fact):
        memory["facts"].append(f"{time.ctime()}: {fact}")

    def do_history(self, _):
        print(json.dumps(memory, indent=1))

    def do_EOF(self, _):
        return True

    def default(self, line):
        memory["messages"].append({"role": "user", "content": line})
        system = f"You talk to {getpass.getuser()}. {memory['facts']}"
        with self.client.messages.stream(
            model="claude", max_tokens=99, system=system, messages=memory["messages"]
        ) as s:
            for text in s.text_stream:
                print(text, end="", flush=True)
            memory["messages"].append({"role": "assistant", "content": s.get_final_text()})
        save()


with shelve.open(Path.home() / ".chat_usage") as usage:
    print("Last seen:", usage.get("seen"))
    usage["seen"] = time.time()
Chat().cmdloop()
