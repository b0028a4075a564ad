"""Polls a job on a schedule while a timer thread sends heartbeats, and hedges a slow call with a pool."""

import os
import sched
import threading
import time
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait

import httpx
from openai import OpenAI

web, client, done = httpx.Client(base_url=os.environ["WORLD_URL"]), OpenAI(), threading.Event()
beats = []


def heartbeat():
    while not done.wait(0.02):
        beats.append(web.post("/random").json()["value"])


def ask(model, status):
    reply = client.chat.completions.create(model=model, messages=[{"role": "user", "content": status}])
    return model, threading.current_thread().name, reply.choices[0].message.content


def poll():
    response = web.get("/flaky?fail=3")
    print(time.strftime("%X"), response.status_code, response.elapsed)
    if response.is_error:
        scheduler.enter(0.03, 1, poll)
        return
    with ThreadPoolExecutor(2) as pool:
        first, _ = wait([pool.submit(ask, model, response.text) for model in "ab"], return_when=FIRST_COMPLETED)
        print(first.pop().result())


beating = threading.Timer(0.01, heartbeat)
beating.start()
scheduler = sched.scheduler()
scheduler.enter(0, 1, poll)
scheduler.run()
done.set()
beating.join()
print(beats)
