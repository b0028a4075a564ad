"""What `--break` and `goto` name, checked against the tape."""

from dejarun._analysis import Step, Tape
from dejarun._analysis.timeline.failures import first_failure
from dejarun._engine.replay.messages import printable
from dejarun._errors import DejarunError, say
from dejarun._fork.validate import step_of


def resolve(tape: Tape, where: int | str, flag: str = "--break") -> int | str:
    """Returns "error", or the number of a step that the program makes. Says so if that is another than `where`.

    Raises:
        DejarunError: The tape has no such step.
    """
    if where == "error":
        return where
    try:
        step = step_of(tape, int(str(where)), flag)
    except ValueError:
        numbers = f"a step from 1 to {len(tape.steps)}, or " if tape.steps else ""
        raise DejarunError(f"{flag} {where}: give {numbers}`error`.") from None
    n = step.n or 0
    if step.in_child:
        raise DejarunError(f"--break {n}: a child process made that call, and a replay does not run the child.")
    if step.derived:
        other = next(each for each in (*tape.steps[n:], *reversed(tape.steps[:n])) if not each.derived)
        say(f"step {n} is known only from the conversation, so the debugger stops at {title(tape, other)} instead")
        n = other.n or 0
    return n


def title(tape: Tape, step: Step) -> str:
    return printable(f"step {step.n} of {len(tape.steps)}: {step.kind} {step.name}")


def failed_step(tape: Tape) -> int | None:
    """The step that explains a run's failure. None where an uncaught exception, which comes with its frames, does."""
    step = None if tape.outcome.exception else first_failure(tape)
    return None if step is None else step.n
