"""Draft with Ollama and polish with Groq, with rich's spinner and tqdm's bar, and three kinds of log."""

import logging
import os
import sys
import time

import ollama
import structlog
from groq import Groq
from loguru import logger
from rich.console import Console
from rich.logging import RichHandler
from rich.table import Table
from tqdm import tqdm

console = Console()
logging.basicConfig(level="INFO", format="%(message)s", handlers=[RichHandler(console=console)])
logger.add(sys.stdout, format="{time} {elapsed} {process} {message}")
logger.add("logs/run_{time}.log", rotation="1 MB", retention=3)
log = structlog.get_logger()
local, hosted = ollama.Client(os.environ["WORLD_URL"]), Groq(base_url=os.environ["WORLD_URL"], api_key="unused")

table = Table("topic", "text", "seconds")
for topic in tqdm(["kettles", "mugs", "spoons"]):
    started = time.perf_counter()
    with console.status(f"Drafting {topic}"):
        parts = local.chat("llama", [{"role": "user", "content": topic}], stream=True)
        draft = "".join(part.message.content for part in parts)
    logger.info("drafted {}", draft)
    reply = hosted.chat.completions.create(model="llama", messages=[{"role": "user", "content": draft}])
    log.info("polished", id=reply.id)
    table.add_row(topic, reply.choices[0].message.content, f"{time.perf_counter() - started:.6f}")
console.print(table)
