import argparse
import importlib
import logging
import logging.handlers
import pkgutil
import queue
import resource
import sys
import threading
from importlib.resources import files
from string import Template

from toolkit.llm import ask

from . import skills

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=1)
handlers = [logging.StreamHandler(sys.stdout), logging.handlers.RotatingFileHandler("desk.log", "a", 300, 2)]
logging.basicConfig(level="INFO", format="%(asctime)s %(threadName)s %(name)s %(message)s", handlers=handlers)
log = logging.getLogger("helpdesk")

found = [importlib.import_module(f"{skills.__name__}.{info.name}") for info in pkgutil.iter_modules(skills.__path__)]
system = Template((files("helpdesk") / "system.txt").read_text()).substitute(facts=[skill.run() for skill in found])
tickets = queue.Queue()


def work():
    while True:
        ticket = tickets.get()
        log.info("%s: %s", ticket, ask(system, ticket))
        tickets.task_done()


for _ in range(parser.parse_args().workers):
    threading.Thread(target=work, daemon=True).start()
for number in range(6):
    tickets.put(f"Ticket {number}")
tickets.join()
log.info("Peak memory: %d", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
