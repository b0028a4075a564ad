"""How one attempt to change the world came out, going by the answer that it got."""

import re
from typing import Literal, NamedTuple

from dejarun._analysis import Step, labels
from dejarun._kinds.stores import sql
from dejarun._providers.parts import arguments, listed, mapping, objects, string
from dejarun._values import Data

State = Literal["done", "failed", "undone", "replayed", "unknown"]


class Fate(NamedTuple):
    """`why` is in dejarun's own words, and quotes nothing of the run but a number."""

    state: State
    why: str = ""


DONE = Fate("done")
UNANSWERED = Fate("unknown", "It was begun, and no answer is on the tape.")
_CUT_OFF = Fate("unknown", "It timed out or was cut off, so it may have acted.")
_REFUSED = Fate("failed", "It was refused.")
NOT_REPEATED = {
    "tape": Fate("replayed", "The answer came from the parent's tape. Nothing was done in this run."),
    "absorbed": Fate("replayed", "It was absorbed: the write was not made."),
    "edited": Fate("replayed", "The answer was set by hand. Nothing was done in this run."),
}
_NEVER_SENT = re.compile(
    r"Connect(or\w*|ionRefused)?Error|ConnectTimeout|PoolTimeout|NewConnection|gaierror|NameResolution|CertVerif"
)
_INTERRUPTED = re.compile(
    r"(?i)time-?out|timed out|cancelled|interrupt|disconnect|broken ?pipe|connection ?(error|reset|abort|lost|closed)"
    r"|closed the connection|connection (is|was) (closed|lost)|ReadError|RemoteProtocol"
)
_NO = (
    r"error|fail(ed|ure)?|declined|denied|rejected|refused|blocked|forbidden|unauthori[sz]ed|invalid"
    r"|not[ _](allowed|permitted|approved|eligible|found|authori[sz]ed)"
)
_SAYS_NO = re.compile(
    rf"(?i)\W*(({_NO}|\w+(error|exception)|an error occurred|sorry|cannot|can't|could not|couldn't|unable to)\b"
    rf"|([\w#-]+ ){{1,4}}({_NO})(?=\s*($|[.:,;(-])| (by|because|for|as|to)\b))"
)
_A_BAD_STATUS = re.compile(rf"(?i)({_NO})$")
# How the shell tools of coding agents begin the result of a command that failed.
_A_BAD_EXIT = re.compile(
    r"(?i)(?:(?:chunk id|wall time):.*\n)*"
    r"(?:exit code:?|(?:process|command) exited with code|<returncode>) ?(-?[1-9]\d*)"
)
_GRPC_MAY_HAVE_ACTED = ("CANCELLED", "UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS")
_NO_ON_A_SOCKET = {
    "smtp": r"[45]\d\d", "ftp": r"(?m)^[45]\d\d", "resp": "-", "imap": r"(?m)^(NO|BAD)\b", "pop3": "-ERR",
    "nats": "-ERR", "stomp": "ERROR", "memcached": r"NOT_|EXISTS|\w*ERROR", "http": r"HTTP/\S+ 4",
}  # fmt: skip


def says_no(result: Data) -> bool:
    """Whether a result reports an error or a refusal, in one of the usual ways."""
    result = arguments(result) if isinstance(result, str) else result
    if isinstance(result, str):
        return bool(_SAYS_NO.match(result[:300]))
    fields = mapping(result)
    if any(fields.get(key) for key in ("error", "errors", "isError", "is_error", "declined", "denied", "rejected")):
        return True
    if any(fields.get(key) is False for key in ("ok", "success", "succeeded", "approved", "allowed")):
        return True
    if any(_A_BAD_STATUS.match(string(fields.get(key))) for key in ("status", "state", "outcome")):
        return True
    wrapped = [fields.get("result"), *(block.get("text") for block in objects(fields.get("content"))[:1])]
    return result is False or any(says_no(each) for each in wrapped if isinstance(each, str | dict))


def of_a_function(step: Step, result: Data) -> Fate:
    """What a tool or a boundary function reports of itself."""
    if step.error:
        is_cut_off = _INTERRUPTED.search(labels.error(step.error)[:300])
        return _CUT_OFF if is_cut_off else Fate("failed", "It ended in an error.")
    if not step.answered:
        return UNANSWERED
    if code := _exit_code(result):
        return _exited(code)
    return Fate("failed", "Its result is a refusal or an error.") if says_no(result) else DONE


def _exit_code(result: Data) -> int:
    """The code of a failed command that a result reports, or 0."""
    result = arguments(result) if isinstance(result, str) else result
    if isinstance(result, str):
        return int(found[1]) if (found := _A_BAD_EXIT.match(result[:300])) else 0
    fields = mapping(mapping(result).get("metadata")) | mapping(result)
    codes = (fields.get(key) for key in ("exit_code", "exitCode", "returncode"))
    return next((code for code in codes if type(code) is int), 0)


def _exited(code: int) -> Fate:
    return Fate("failed", f"It exited with {code}, and may have done a part of its work.")


def of_a_write(step: Step) -> Fate:
    """The fate of a step that is no tool, were it in no transaction and no fork."""
    if step.kind == "call":
        return of_a_function(step, mapping(step.response).get("value", step.response))
    if step.kind == "http":
        return _of_http(step)
    if step.kind == "process":
        return _of_a_process(step)
    if step.error:
        if step.kind == "socket" or (step.kind != "file" and _INTERRUPTED.search(labels.error(step.error))):
            return _CUT_OFF
        if len(listed(step._begin.request.get("commands"))) > 1 and "WatchError" not in step.error["type"]:
            return Fate("unknown", "One of its commands failed, and the others may have acted.")
        if _is_a_batch(step):
            return Fate("unknown", "It ended in an error, and what came before that may have been written.")
        return Fate("failed", "It ended in an error.")
    if not step.answered:
        return UNANSWERED
    if step.kind == "socket":
        return _of_a_socket(step)
    return Fate("failed", "It changed no row.") if step.kind == "db" and _changed_no_row(step) else DONE


def _is_a_batch(step: Step) -> bool:
    """Whether a step ran several statements in SQLite, where an error takes back only the one that raised it."""
    request = step._begin.request
    if request.get("op") == "executescript":
        return len(sql.statements(string(request.get("sql")))) > 1
    is_of_sqlite = "sqlite3" in string(mapping(mapping(step._answers[-1].error).get("data")).get("type"))
    return is_of_sqlite and request.get("op") == "executemany" and len(listed(request.get("parameters"))) > 1


def _changed_no_row(step: Step) -> bool:
    text, first, last = string(step._begin.request.get("sql")), step._answers[0].value, step._answers[-1].value
    if not re.match(r"(?i)\s*(update|delete|insert)\b", text):
        return False
    if re.search(r"(?i)\breturning\b", text):  # SQLite counts these only once their rows are read
        return bool(mapping(last).get("done")) and mapping(last).get("rowcount") == 0
    return bool(mapping(first).get("rowcount") == 0)


def _of_http(step: Step) -> Fate:
    if str(step._begin.request.get("url")).startswith("grpc:"):
        code = next((each.value["code"] for each in step._answers if "code" in mapping(each.value)), None)
        said = str(code or [each.error for each in step._answers])
        if code == "OK" or (code is None and step.answered and not step.error):
            return DONE
        return _CUT_OFF if any(word in said for word in _GRPC_MAY_HAVE_ACTED) or not step.answered else _REFUSED
    if not isinstance(status := step.status, int):
        if step.error and _NEVER_SENT.search(step.error["type"]):
            return Fate("failed", "No connection was made.")
        return _CUT_OFF if step.error else UNANSWERED
    if status >= 500:
        return Fate("unknown", f"The server answered {status}, and may have acted first.")
    if status >= 400 or status in (301, 307, 308):
        return Fate("failed", f"The server answered {status}.")
    body = step.response["body"]
    if isinstance(body, dict) and says_no(body):
        return Fate("failed", f"The server answered {status}, with a refusal or an error.")
    return DONE


def _of_a_process(step: Step) -> Fate:
    if step.error and all(answer.error for answer in step._answers):
        return Fate("failed", "It could not be started.")
    endings = ("exit", "waited", "result")
    codes = [each.value for each in step._answers if each.op.endswith(endings) and isinstance(each.value, int)]
    if not codes or codes[-1] < 0:
        return Fate("unknown", "It was started, and " + ("a signal ended it." if codes else "its end was not seen."))
    return _exited(codes[-1]) if codes[-1] else DONE


def _of_a_socket(step: Step) -> Fate:
    request, reply = step._begin.request, step.response
    if reply is None:
        return Fate("unknown", "It was sent, and nothing confirms it.")
    fields = mapping(reply)
    if fields.get("error") or fields.get("ok") == 0 or (fields.get("writeErrors") and not fields.get("n")):
        return _REFUSED
    if (no := _NO_ON_A_SOCKET.get(request.get("protocol", ""))) and re.search(
        no if "^" in no else f"^(?:{no})", string(reply)
    ):
        return _REFUSED
    if fields.get("writeErrors") or re.match(r"HTTP/\S+ 5", string(reply)):
        return Fate("unknown", "The server reported an error, and may have done a part.")
    if mapping(request.get("extra")).get("writes") is None:
        return Fate("unknown", "Its protocol does not tell whether it changed anything.")
    return DONE
