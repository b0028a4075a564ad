"""Trajectories in Harbor's Agent Trajectory Interchange Format. An embedded subagent's is a run of its own."""

from collections.abc import Iterator

from dejarun._formats.read import call_facts, messages
from dejarun._formats.read.coerce import as_text, instant
from dejarun._formats.read.errors import BadSource, no_reply
from dejarun._formats.read.runs import Run
from dejarun._formats.read.transcripts.conversation import Conversation, Transcript
from dejarun._providers.parts import first, listed, mapping, objects
from dejarun._values import Data


def read(document: Data) -> list[Run] | None:
    found = list(_trajectories(first(document, "trajectory", "trajectories") or document))
    runs = [run for trajectory in found if (run := _run(trajectory))]
    if found and not runs:
        raise no_reply()
    return runs


def _trajectories(node: Data) -> Iterator[dict[str, Data]]:
    for item in objects(node):
        start = next(iter(objects(item.get("steps"))), {})
        if as_text(item.get("schema_version")).startswith("ATIF") or start.keys() >= {"step_id", "source"}:
            yield item
            yield from _trajectories(item.get("subagent_trajectories"))


def _run(trajectory: dict[str, Data]) -> Run | None:
    transcript, agent = Transcript("atif"), mapping(trajectory.get("agent"))
    run, main, side = transcript.run, transcript.begin(), transcript.begin()
    common = call_facts.provider_and_model(agent.get("model_name"))
    common["tools"] = messages.tools(agent.get("tool_definitions"))
    for n, step in enumerate(map(mapping, listed(trajectory.get("steps"))), 1):
        if step.get("source") not in ("system", "user", "agent"):
            source = as_text(step.get("source"))[:40]
            raise BadSource(f"step {n} has the source {source!r}; expected system, user or agent.")
        _step(side if first(step.get("extra"), "is_sidechain") else main, step, common)
    results = (each for step in objects(trajectory.get("steps")) for each in _results(step))
    files = [first(ref, "trajectory_path") for each in results for ref in listed(each.get("subagent_trajectory_ref"))]
    if files := [as_text(file) for file in (*files, trajectory.get("continued_trajectory_ref")) if file]:
        run.lacks.append(f"It goes on in other files, which were not opened: {', '.join(files)}.")
    labels = {name: trajectory.get(name) for name in ("session_id", "trajectory_id", "notes")}
    labels |= {"agent": agent.get("name"), "version": agent.get("version")}
    run.labels = {name: as_text(value) for name, value in labels.items() if value}
    run.sources = [trajectory]
    return transcript.finish()


def _results(step: dict[str, Data]) -> list[dict[str, Data]]:
    return objects(first(step.get("observation"), "results"))


def _step(conversation: Conversation, step: dict[str, Data], common: dict[str, Data]) -> None:
    time, calls = instant(step.get("timestamp")), listed(step.get("tool_calls"))
    said = {"role": step["source"], "content": step.get("message"), "tool_calls": calls}
    said["reasoning"] = step.get("reasoning_content")
    if step["source"] != "agent" or step.get("is_copied_context"):
        conversation.tell(messages.read([said]), time)
    elif step.get("llm_call_count") == 0:  # the program called the tools by itself
        conversation.ask(messages.merged(messages.read([said])), time)
    else:
        fields = common | (call_facts.provider_and_model(step["model_name"]) if step.get("model_name") else {})
        effort = {"reasoning_effort": step["reasoning_effort"]} if step.get("reasoning_effort") else {}
        fields |= {"model": fields["requested_model"], "params": effort, "usage": _usage(mapping(step.get("metrics")))}
        conversation.reply([said], fields, time)
    for result in _results(step):
        if result.get("content") is not None or result.get("source_call_id"):
            told = {"role": "tool" if calls else "user", "content": result.get("content")}
            told |= {"tool_call_id": result.get("source_call_id"), "is_error": first(result.get("extra"), "is_error")}
            conversation.tell(messages.read([told]))


def _usage(metrics: dict[str, Data]) -> dict[str, Data]:
    extra = mapping(metrics.get("extra"))
    counts = {
        "input_tokens": metrics.get("prompt_tokens"),
        "output_tokens": metrics.get("completion_tokens"),
        "cache_read_tokens": metrics.get("cached_tokens") or extra.get("cache_read_input_tokens"),
        "cache_write_tokens": first(extra, "cache_creation_input_tokens", "cache_write_input_tokens"),
        "cache_write_1h_tokens": first(extra.get("cache_creation"), "ephemeral_1h_input_tokens"),
        "reasoning_tokens": first(extra, "reasoning_tokens", "reasoning_output_tokens", "thoughts_tokens"),
    }
    return call_facts.inclusive(counts)
