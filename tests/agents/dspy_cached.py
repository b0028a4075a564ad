"""DSPy with its default disk cache in the home folder, and a batch on threads."""

import asyncio
import os

import dspy

lm = dspy.LM("openai/gpt-4o-mini", api_base=os.environ["OPENAI_BASE_URL"], model_type="chat")
dspy.configure(lm=lm, adapter=dspy.JSONAdapter())
triage = dspy.ChainOfThought("ticket -> team, priority: int")

print(triage(ticket="The lid is cracked."))
print(triage(ticket="The lid is cracked."))
tickets = [dspy.Example(ticket=f"Order {n} is late.").with_inputs("ticket") for n in range(4)]
for prediction in triage.batch(tickets, num_threads=3):
    print(prediction.team, prediction.priority)
print(asyncio.run(triage.acall(ticket="Where is my refund?")))
print(lm.history[0]["uuid"], lm.history[0]["timestamp"])
