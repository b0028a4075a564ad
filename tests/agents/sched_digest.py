"""Polls a feed on a schedule, remembers it in a shelf, and leaves a mail with the model's digest."""

import mailbox
import os
import sched
import shelve
from email.message import EmailMessage
from email.utils import formatdate, make_msgid

import requests
from anthropic import Anthropic

clock = sched.scheduler()
with shelve.open("seen") as seen:

    def poll():
        seen[requests.get(os.environ["WORLD_URL"] + "/gzip", timeout=30).json()["value"]] = formatdate()

    for n in range(3):
        clock.enter(n / 100, 1, poll)
    clock.run()
    asked = [{"role": "user", "content": f"Sum up: {sorted(seen.items())}"}]
mail = EmailMessage()
mail["Message-ID"], mail["Date"] = make_msgid(domain="example.test"), formatdate(localtime=True)
mail.set_content(Anthropic().messages.create(model="claude", max_tokens=99, messages=asked).content[0].text)
mail.add_attachment(str(asked), filename="sources.txt")
print(mailbox.Maildir("outbox").add(mail), mail)
