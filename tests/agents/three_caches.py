"""Saves money three ways: requests-cache for the web, diskcache for the model and joblib for embeddings."""

import os

import diskcache
import joblib
import requests_cache
from openai import OpenAI

client = OpenAI()
web = requests_cache.CachedSession("web", expire_after=3600)
answers = diskcache.Cache(os.path.join(os.environ["DATA_DIR"], "answers"), disk_min_file_size=16)
memory = joblib.Memory("embeddings", verbose=0)


@answers.memoize(expire=600)
def ask(prompt):
    reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
    return reply.choices[0].message.content


@memory.cache
def embed(text):
    return client.embeddings.create(model="embedder", input=text).data[0].embedding


for topic in ("tea", "coffee", "tea"):
    page = web.get(f"{os.environ['WORLD_URL']}/echo", params={"q": topic})
    summary = ask(f"Summarize {page.text}")
    print(topic, page.from_cache, page.expires, summary, embed(summary)[:2])
