"""Draws a picture with Pillow, shows it to a model, and keeps a usage count behind a file lock."""

import base64
import configparser
import os
import random
from pathlib import Path

import platformdirs
from filelock import FileLock
from openai import OpenAI
from PIL import Image

picture = Path(os.environ["DATA_DIR"], "swatch.png")
Image.frombytes("RGB", (32, 32), random.randbytes(3072)).save(picture)
with Image.open(picture) as image:
    image.thumbnail((16, 16))
    image.save("thumbnail.jpg")
url = "data:image/jpeg;base64," + base64.b64encode(Path("thumbnail.jpg").read_bytes()).decode()
content = [{"type": "text", "text": "What is this?"}, {"type": "image_url", "image_url": {"url": url}}]
reply = OpenAI().chat.completions.create(model="gpt-4o", messages=[{"role": "user", "content": content}])

folder = platformdirs.user_data_path("swatches", ensure_exists=True)
with FileLock(folder / "usage.lock"):
    usage = configparser.ConfigParser()
    usage.read(folder / "usage.ini")
    usage[reply.id] = {"tokens": reply.usage.total_tokens}
    with open(folder / "usage.ini", "w") as file:
        usage.write(file)
print(reply.choices[0].message.content, usage.sections(), os.path.getsize("thumbnail.jpg"))
