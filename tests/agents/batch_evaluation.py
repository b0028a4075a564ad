"""Grades a test set on joblib's threads and on a multiprocessing thread pool, resuming from a results file."""

import json
import statistics
import threading
import timeit
from multiprocessing.pool import ThreadPool
from pathlib import Path

from joblib import Parallel, delayed
from openai import OpenAI
from tqdm import tqdm

client, lock, results = OpenAI(), threading.Lock(), Path("results.jsonl")


def ask(prompt):
    started = timeit.default_timer()
    reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
    row = {"prompt": prompt, "text": reply.choices[0].message.content, "seconds": timeit.default_timer() - started}
    with lock, results.open("a") as file:
        print(json.dumps(row), file=file)
    return row


done = {json.loads(line)["prompt"] for line in results.open()} if results.exists() else set()
prompts = {f"Question {n}" for n in range(5)} - done
answers = Parallel(n_jobs=3, prefer="threads")(delayed(ask)(prompt) for prompt in prompts)
with ThreadPool(3) as pool:
    for grade in tqdm(pool.imap_unordered(ask, [f"Grade: {row['text']}" for row in answers]), total=len(answers)):
        print(grade)
print(statistics.median(json.loads(line)["seconds"] for line in results.read_text().splitlines()))
