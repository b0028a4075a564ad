"""litellm: a blocking call, a stream, then a router that spreads concurrent calls over two deployments."""

import asyncio
import os

import litellm

BASE = os.environ["OPENAI_BASE_URL"]


def ask(text):
    return [{"role": "user", "content": text}]


async def spread():
    router = litellm.Router(
        model_list=[
            {"model_name": "fast", "litellm_params": {"model": f"openai/{model}", "api_base": BASE}}
            for model in ("gpt-4o-mini", "gpt-4o")
        ],
        num_retries=1,
    )
    replies = await asyncio.gather(*(router.acompletion("fast", ask(f"Slogan {n}")) for n in range(4)))
    for reply in replies:
        print(reply.model, reply.choices[0].message.content)
    async for chunk in await litellm.acompletion("openai/gpt-4o", ask("Pick one."), api_base=BASE, stream=True):
        print(chunk.choices[0].delta.content or "", end="")


reply = litellm.completion("openai/gpt-4o-mini", ask("Name a product."), api_base=BASE)
print(reply.id, reply.choices[0].message.content, litellm.completion_cost(reply))
for chunk in litellm.completion("openai/gpt-4o-mini", ask("Describe it."), api_base=BASE, stream=True):
    print(chunk.choices[0].delta.content or "", end="")
asyncio.run(spread())
