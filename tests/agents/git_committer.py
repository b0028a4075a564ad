"""Edits a repository with GitPython, and has the model write each commit message."""

import os
from pathlib import Path

import git
from openai import OpenAI

folder = Path(os.environ["DATA_DIR"])
repo = git.Repo.init(folder)
with repo.config_writer() as config:
    config.set_value("user", "name", "Bot").set_value("user", "email", "bot@example.com")


def ask(prompt):
    reply = OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": prompt}])
    return reply.choices[0].message.content


repo.index.add(["notes.txt"])
repo.index.commit("Start")
notes = folder / "notes.txt"
notes.write_text(ask(f"Tidy this: {notes.read_text()}"))
repo.git.commit("-am", ask(f"Describe this change: {repo.git.diff()}"))
for commit in repo.iter_commits():
    print(commit.hexsha, commit.committed_datetime, commit.summary, commit.stats.total)
print(repo.is_dirty(), repo.head.commit.tree["notes.txt"].data_stream.read())
