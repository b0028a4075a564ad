"""The program of the tapes in this folder. It makes a step of every kind. Neither it nor they may ever change."""

import asyncio
import datetime
import decimal
import gzip
import json
import os
import random
import sqlite3
import subprocess
import time
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed

import dejarun

URL = os.environ["WORLD_URL"]


def get(path):
    with urllib.request.urlopen(URL + path) as reply:
        return reply.read()


def chat(**body):
    headers = {"Content-Type": "application/json", "Authorization": f"Bearer {os.environ['OPENAI_API_KEY']}"}
    data = json.dumps({"model": "m", **body}).encode()
    with urllib.request.urlopen(urllib.request.Request(f"{URL}/v1/chat/completions", data, headers)) as reply:
        return b"".join(reply)


def remember(note):
    with open("notes.txt", "w") as file:
        file.write(note)
    with sqlite3.connect("notes.db") as db:
        db.execute("create table if not exists notes (text)")
        db.execute("insert into notes values (?)", [note])
        return db.execute("select text from notes").fetchall()


@dejarun.boundary
def quote():
    return {"price": decimal.Decimal(random.randrange(1000)) / 100, "on": datetime.date.today()}


async def race():
    async def run(word):
        await asyncio.sleep(random.random() / 100)
        return word

    return [await each for each in asyncio.as_completed([run(word) for word in "abc"])]


def handle(ticket):
    return ticket, get("/random").decode()


def main():
    schema = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
    tools = [{"type": "function", "function": {"name": "remember", "parameters": schema}}]
    messages = [{"role": "system", "content": "Be brief. " * 80}, {"role": "user", "content": input()}]
    reply = json.loads(chat(messages=messages, tools=tools))["choices"][0]["message"]
    call = reply["tool_calls"][0]
    result = remember(**json.loads(call["function"]["arguments"]))
    messages += [reply, {"role": "tool", "tool_call_id": call["id"], "content": str(result)}]
    print(result, len(chat(messages=messages, tools=tools, stream=True)))
    print(gzip.decompress(get("/gzip")), quote(), uuid.uuid4(), time.time())
    with ThreadPoolExecutor(3) as pool:
        print([each.result() for each in as_completed([pool.submit(get, f"/random?n={n}") for n in range(3)])])
    print(asyncio.run(race()), subprocess.run(["date", "+%N"], capture_output=True).stdout)
    dejarun.note("done", turns=2)


if __name__ == "__main__":
    main()
