"""Tells whether one step, or a tool of some name, changes the world."""

import re

from dejarun._analysis.steps import Step
from dejarun._kinds import KINDS
from dejarun._kinds.kind import ADAPTER, WRITES

_READING = re.compile(
    r"get|list|search|find|look|lookup|read|fetch|query|retrieve|check|view|show|describe|inspect|count|browse|grep|glob"
    r"|ls|think|plan|calc|calculate|calculator|compute|convert|estimate|validate|verify|summari[sz]e|final|is|has"
)
_WRITING = re.compile(
    r"create|add|insert|update|set|edit|write|save|delete|remove|cancel|send|post|put|book|pay|refund|charge|run|execute"
)
_ASKING = re.compile(
    r"(\S*/)?((uname|which|whoami|hostname|pwd|lscpu|nproc|file|ls|ldconfig -p)( [^;&|>]*)?|\S+ (--version|-V)"
    r"|git( -[cC] \S+| --[\w-]+)* (version|rev-parse|rev-list|status|diff|log|show|describe|ls-files|check-ignore"
    r"|cat-file|config (--get|--list)|branch --show-current|remote (get-url|-v))( [^;&|>]*)?)"
)


def only_asks(step: Step) -> bool:
    """Whether a step is a child process of the kind that libraries start to learn where they run."""
    argv = list(map(str, step._begin.request.get("argv") or ())) if step.kind == "process" else []
    return bool(_ASKING.fullmatch(argv[2] if argv[1:2] == ["-c"] and argv[2:] else " ".join(argv)))


def only_reads(tool: str) -> bool:
    """A guess from the name. When in doubt, a tool writes."""
    words = [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", tool)]
    reads = next((at for at, word in enumerate(words) if _READING.fullmatch(word)), None)
    if reads is None:
        return False
    # "get_refund" reads, but "get_or_create" and "update_list" do not.
    verbs = [word for at, word in enumerate(words) if at < reads or words[at - 1] in ("and", "or")]
    return not any(map(_WRITING.fullmatch, verbs))


def tries_to_write(step: Step) -> bool:
    """Whether a step's request is one that changes the world, however it came out."""
    request = step._begin.request
    if ADAPTER in request:
        return bool(request["extra"][WRITES])
    if step.kind == "http" and str(request.get("url")).startswith("grpc:"):
        return not only_reads(request["url"].rpartition("/")[2])
    return step.kind in ("http", "file", "db", "socket", "process") and KINDS[step.kind].writes(request)


def is_write(step: Step) -> bool:
    """Whether a step changed the world, going by its request and by whether it failed."""
    request = step._begin.request
    if not tries_to_write(step):
        return False
    if ADAPTER in request:
        return not step.error
    if "commands" in request:  # a Redis pipeline that fails may have done a part, unless a watched key stopped it
        return not (step.error and (request.get("op") == "command" or "WatchError" in step.error["type"]))
    return not (step.warning if step.kind == "http" else step.kind in ("file", "db") and step.error)
