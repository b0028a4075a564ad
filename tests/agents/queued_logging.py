"""Labels lines of a file, logs through a listener thread to a rotating file, and packs the results."""

import csv
import fileinput
import logging
import logging.handlers
import os
import queue
import tarfile

from openai import OpenAI

records = queue.Queue()
listener = logging.handlers.QueueListener(records, logging.handlers.RotatingFileHandler("run.log", "a", 200, 2))
logging.getLogger("labeller").addHandler(logging.handlers.QueueHandler(records))
listener.start()
client = OpenAI()
with open("labels.csv", "w", newline="") as out, fileinput.input(f"{os.environ['DATA_DIR']}/notes.txt") as lines:
    for line in lines:
        reply = client.chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": line}])
        csv.writer(out).writerow([line.strip(), reply.choices[0].message.content])
        logging.getLogger("labeller").warning("line %d got %s", lines.lineno(), reply.choices[0].message.content)
listener.stop()
with tarfile.open("labels.tar.xz", "w:xz") as archive:
    archive.add("labels.csv")
with tarfile.open("labels.tar.xz") as archive:
    print(archive.extractfile("labels.csv").read().decode())
