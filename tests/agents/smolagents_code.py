"""A smolagents CodeAgent, whose interpreter runs each step on a thread with a time limit."""

import os

from smolagents import CodeAgent, OpenAIServerModel

PROGRAM = (
    "<code>\nimport datetime, random\nfinal_answer([{!r}, random.random(), str(datetime.datetime.now())])\n</code>"
)


class SmallModel(OpenAIServerModel):
    """It cannot write code, so its words are put into a template."""

    def generate(self, *args, **kwargs):
        message = super().generate(*args, **kwargs)
        message.content = PROGRAM.format(message.content)
        return message


agent = CodeAgent([], SmallModel("gpt-4o", api_base=os.environ["OPENAI_BASE_URL"]), planning_interval=2)
print(agent.run("Pick a number."))
print(agent.run("And another.", reset=False))
