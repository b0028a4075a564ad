"""A planner whose tasks are plain objects that depend on one another, run as soon as they are ready."""

import graphlib
import json
from concurrent.futures import ThreadPoolExecutor, as_completed

from openai import OpenAI

client = OpenAI()


def ask(prompt):
    reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
    return reply.choices[0].message.content


class Task:
    def __init__(self, title, *needs):
        self.title, self.needs, self.result = title, needs, None

    def run(self):
        self.result = ask(json.dumps({"do": self.title, "given": [task.result for task in self.needs]}))
        return self


research = [Task(title) for title in ask("Plan the research.").split()]
report = Task("Write the report.", *research)
plan = graphlib.TopologicalSorter({task: task.needs for task in (*research, report)})
plan.prepare()
with ThreadPoolExecutor(3) as pool:
    while plan.is_active():
        for future in as_completed(pool.submit(task.run) for task in plan.get_ready()):
            plan.done(task := future.result())
            print(task.title, task.result)
