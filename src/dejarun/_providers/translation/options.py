"""Reads a request's parameters, under any provider's names, into a question."""

import re
from typing import Any

from dejarun._providers.parts import Json, arguments, first, listed, mapping, objects, snake, string
from dejarun._providers.translation import schemas
from dejarun._providers.translation.neutral import Question, Untranslatable

SETTINGS = {
    "temperature": (), "top_p": ("p",), "top_k": ("k",), "seed": ("random_seed",), "frequency_penalty": (),
    "presence_penalty": (), "stop": ("stop_sequences",),
    "max_tokens": ("max_completion_tokens", "max_output_tokens", "num_predict"),
}  # fmt: skip
_SETTING_OF = {spelling: name for name, others in SETTINGS.items() for spelling in (name, *others)}
# How the reply is delivered or kept. The program gets it as it asked.
_OF_DELIVERY = re.compile(r"stream(_options)?|anthropic_version|store|background(_options)?|keep_alive")
# These label, cache, route or tune a request. The model is still asked the same thing.
_HARMLESS = re.compile(
    r"\w*metadata|labels|user(_profile_id)?|safety_\w+|safe_prompt|(prompt_cache|reasoning|thinking|num|mirostat)\w*"
    r"|cache_control|service_tier|speed|performance_config|inference_geo|(workspace|project)_id\w*|storage_routing"
    r"|billing_policy|diagnostics|think|effort|verbosity|summary|include(_reasoning)?|truncation|prompt_truncation"
    r"|context_management|prediction|anthropic_beta|betas|max_tool_calls|media_resolution|(repeat|repetition)_\w+"
    r"|min_p|top_a|typical_p|tfs_z|provider|transforms|usage|route|models|fallbacks|strict_tools|citation_options"
    r"|priority|additional_model_response_field_paths|retrieval_config|prompt_mode"
)
_DEFAULTS = re.compile(r"(n|candidate_count)=1|(top_)?logprobs=0|(response_)?modalities=\['text'\]")
_KEPT_BY_THE_PROVIDER = ("cached_content", "prompt", "prompt_variables", "conversation_id")
_CHOICES = {"auto": "auto", "validated": "auto", "none": "none", "required": "required", "any": "required"}


def read(params: Json, question: Question, refuses_unknown: bool) -> None:
    """Raises `Untranslatable` for a parameter that may change what is asked, or what the program expects back."""
    for given, value in params.items():
        name = snake(given)
        if name == "parallel_tool_calls":
            question.one_call = value is False
        elif value is None or value is False or value in ({}, [], ""):
            continue
        elif setting := _SETTING_OF.get(name):
            if setting != "max_tokens" or (isinstance(value, int) and value > 0):
                question.settings[setting] = listed(value) if setting == "stop" else value
                question.origins[setting] = given
        elif name in ("tool_choice", "function_calling_config"):
            _read_choice(value, given, question)
        elif name in ("tool_config", "text", "output_config", "additional_model_request_fields"):
            _read_group(given, mapping(value), question, refuses_unknown)
        elif re.fullmatch(r"((response|output|text)_)?format|response_(mime_type|(json_)?schema)", name):
            _read_format(name, value, given, question)
        elif _OF_DELIVERY.fullmatch(name) or _DEFAULTS.fullmatch(f"{name}={value}".lower()):
            continue
        elif _HARMLESS.fullmatch(name) and not (name == "include" and "logprobs" in str(value)):
            question.leave_out(given)
        elif name in _KEPT_BY_THE_PROVIDER:
            raise Untranslatable(f"a prompt that the provider keeps ({given})")
        elif refuses_unknown:
            raise Untranslatable(f"the parameter {given}", given)
        else:
            question.leave_out(given)


def _read_group(name: str, group: Json, question: Question, refuses_unknown: bool) -> None:
    try:
        read(group, question, refuses_unknown)
    except Untranslatable as error:
        raise Untranslatable(error.what, error.param and f"{name}.{error.param}") from None
    if question.origins.get("choice") in group:
        question.origins["choice"] = name


def _read_choice(value: Any, given: str, question: Question) -> None:
    spec = {snake(key): each for key, each in mapping(value).items()}
    spec |= mapping(spec.get("allowed_tools"))
    if type(spec.get("mode")) is int:  # as protobuf numbers them
        spec["mode"] = {2: "any", 3: "none"}.get(spec["mode"], "auto")
    question.origins["choice"] = given
    question.one_call |= bool(spec.get("disable_parallel_tool_use"))
    if name := _tool_name(spec):
        question.choice, question.forced = "required", name
        return
    word = (
        string(value) or string(first(spec, "mode", "type")) or next((key for key in spec if key in _CHOICES), "auto")
    )
    if word.lower() not in (*_CHOICES, "mode_unspecified"):
        raise Untranslatable(f"the tool choice {word}", given)
    question.choice = _CHOICES.get(word.lower(), "auto")
    if allowed := listed(first(spec, "allowed_function_names", "tools")):
        names = {string(each) or _tool_name(mapping(each)) for each in allowed}
        if question.choice == "required" and len(names) == 1:
            question.forced = names.pop()
        elif any(tool["name"] not in names for tool in question.tools):
            question.tools = [tool for tool in question.tools if tool["name"] in names]
            question.lose("tools that the tool choice rules out are not shown")


def _tool_name(spec: Json) -> str:
    return string(mapping(first(spec, "function", "tool") or spec).get("name"))


def _read_format(name: str, value: Any, given: str, question: Question) -> None:
    if name.endswith("schema"):
        question.schema = schemas.standard(value)
        return
    for spec in [{"type": value}] if isinstance(value, str) else objects(value):
        spec = {snake(key): each for key, each in spec.items()}
        inner = mapping(spec.get("json_schema") or mapping(spec.get("structure")).get("jsonSchema")) or spec
        kind = string(first(spec, "mime_type", "type"))
        if "schema" in inner:  # Bedrock takes it as text
            question.schema = schemas.standard(arguments(inner["schema"]))
            question.schema_name = string(inner.get("name")) or question.schema_name
        elif inner is not spec or kind in ("object", "array") or spec.keys() & {"properties", "$ref"}:
            question.schema = schemas.standard(inner if inner is not spec else value)
        elif kind in ("json", "json_object", "application/json"):
            question.schema = question.schema or {}
        elif kind not in ("text", "text/plain"):
            raise Untranslatable(f"the reply format {kind or given}", given)
