"""Writes a report in a temporary folder, packs it as zip and tar, uploads it, and files a copy as an e-mail."""

import csv
import hashlib
import os
import shutil
import tempfile
import zipfile
from datetime import date
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from pathlib import Path

import requests
from openai import OpenAI

data = Path(os.environ["DATA_DIR"])
with tempfile.TemporaryDirectory() as work:
    folder = Path(work, "report")
    shutil.copytree(data, folder)
    with open(folder / "summary.csv", "w", newline="") as file:
        for line in (folder / "notes.txt").read_text().splitlines()[:2]:
            reply = OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": line}])
            csv.writer(file).writerow([line, reply.choices[0].message.content])
    archive = shutil.make_archive(data / f"report-{date.today()}", "gztar", folder)
    with zipfile.ZipFile("report.zip", "w", zipfile.ZIP_DEFLATED) as bundle:
        for path in folder.iterdir():
            bundle.write(path, path.name)
with open(archive, "rb") as file:
    print(requests.post(f"{os.environ['WORLD_URL']}/random", files={"report": file}).json())
mail = EmailMessage()
mail["Date"], mail["Message-ID"] = formatdate(localtime=True), make_msgid(domain="shop.example")
mail.set_content("The report is attached.")
mail.add_attachment(Path("report.zip").read_bytes(), maintype="application", subtype="zip")
(data / "report.eml").write_bytes(bytes(mail))
print(mail["Message-ID"], hashlib.sha256(bytes(mail)).hexdigest())
