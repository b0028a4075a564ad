import functools

from openai import OpenAI


@functools.cache
def client():
    return OpenAI()


def ask(system, text):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return client().chat.completions.create(model="gpt-4o", messages=messages).choices[0].message.content
