"""Retrieval by hand: a CSV, embeddings cached as .npy, and a log of queries in compressed files."""

from pathlib import Path

import numpy as np
import pandas as pd
from openai import OpenAI

client = OpenAI()


def embed(texts):
    return np.array([item.embedding for item in client.embeddings.create(model="embedder", input=texts).data])


faq, cache = pd.read_csv("faq.csv"), Path("vectors.npy")
if not cache.exists() or cache.stat().st_mtime < Path("faq.csv").stat().st_mtime:
    np.save(cache, embed(faq.answer.tolist()))
vectors = np.load(cache)

question = faq.sample(1).question.item()
query = embed([question])[0] + np.random.default_rng().normal(0, 0.01, 8)
best = faq.assign(score=vectors @ query).nlargest(2, "score")
reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": best.to_csv()}])
row = pd.DataFrame([{"at": pd.Timestamp.now(), "question": question, "answer": reply.choices[0].message.content}])
log = Path("queries.csv.gz")
history = pd.concat([pd.read_csv(log), row]) if log.exists() else row
history.to_csv(log, index=False)
np.save("last_query.npy", query)
np.savez_compressed("last_run.npz", query=query, noise=np.random.rand(3))
print(best, history, np.load("last_query.npy", mmap_mode="r")[:2], sep="\n")
