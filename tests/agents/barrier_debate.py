"""Three debaters speak in rounds, on threads that meet at a barrier, and a timer reminds the judge."""

import queue
import random
import threading

from openai import OpenAI

client, floor, reminded = OpenAI(), queue.PriorityQueue(), threading.Event()
said = []
barrier = threading.Barrier(3, action=lambda: said.append(floor.get()[1]))


def debate(name):
    for _ in range(3):
        messages = [{"role": "user", "content": f"{name}, answer: {said[-1:]}"}]
        text = client.chat.completions.create(model="gpt-4o", messages=messages).choices[0].message.content
        floor.put((random.gauss(0, 1), f"{name}: {text}"))
        barrier.wait()


threading.Timer(0.02, reminded.set).start()
debaters = [threading.Thread(target=debate, args=(name,)) for name in ("pro", "con", "chair")]
for each in debaters:
    each.start()
for each in debaters:
    each.join()
print(reminded.wait(5), *said, floor.qsize(), sep="\n")
