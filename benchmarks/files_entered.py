"""Counts the files of dejarun that one HTTP request enters, in a recording, a replay and a fork.

The request is the second `httpx.Client.post` of a block, on a kept connection to a chat endpoint. Its clock reads and
locks are included. `--list` names the files, with the functions that were called in each.
"""

import json
import os
import sys
import tempfile
import threading
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

import dejarun

PACKAGE = os.path.dirname(dejarun.__file__) + os.sep


class Model(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        choice = {"index": 0, "message": {"role": "assistant", "content": "Hello"}, "finish_reason": "stop"}
        body = json.dumps({"object": "chat.completion", "model": "gpt-5", "choices": [choice]}).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def ask_twice(url):
    """Returns the functions that the second request called, by file."""
    entered = defaultdict(set)

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            entered[frame.f_code.co_filename.removeprefix(PACKAGE)].add(frame.f_code.co_name)

    with httpx.Client(headers={"authorization": "Bearer unused"}) as client:
        for text, profile in (("One", None), ("Two", note)):
            sys.setprofile(profile)
            client.post(url, json={"model": "gpt-5", "messages": [{"role": "user", "content": text}]})
            sys.setprofile(None)
    return entered


def main():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Model)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    url = f"http://127.0.0.1:{server.server_port}/v1/chat/completions"
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        blocks = {
            "record": dejarun.record("run.tape"),
            "replay": dejarun.replay("run.tape"),
            "fork": dejarun.replay("run.tape", live="model", output="fork.tape"),
        }
        for mode, block in blocks.items():
            with block:
                entered = ask_twice(url)
            print(f"{mode}: {len(entered)} files")
            for file in sorted(entered) if "--list" in sys.argv else ():
                print(f"  {file}: {', '.join(sorted(entered[file]))}")


if __name__ == "__main__":
    main()
