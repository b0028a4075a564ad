"""Keeps one shell open as a tool, changes folder, and shows what it changed as a diff."""

import contextlib
import difflib
import glob
import os
import shlex
import shutil
import subprocess
import uuid

from openai import OpenAI


def run(shell, command):
    marker = uuid.uuid4().hex
    print(f"{command}; echo {marker}", file=shell.stdin, flush=True)
    return "".join(iter(shell.stdout.readline, marker + "\n"))


pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
with contextlib.chdir(os.environ["DATA_DIR"]), subprocess.Popen([shutil.which("sh")], **pipes) as shell:
    shutil.copy2("notes.txt", "notes.bak")
    listing = run(shell, "ls -l; date +%N; echo $$")
    reply = OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": listing}])
    run(shell, f"echo {shlex.quote(reply.choices[0].message.content)} >> notes.txt; mkdir old; mv notes.bak old")
    with open("old/notes.bak") as before, open("notes.txt") as after:
        print(listing, *difflib.unified_diff(before.readlines(), after.readlines()))
    print(glob.glob("**", recursive=True), os.popen("cksum notes.txt").read())
