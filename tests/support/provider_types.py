"""Checks the body of a model request against the types of the provider's own SDK. A field that they lack is a fault."""

import json
import types
import typing
from collections.abc import Iterable
from functools import cache

import typing_extensions


def check_request(format: str, content: bytes) -> None:
    body = json.loads(content)
    if format == "openai":
        from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming as Params
    elif format == "responses":
        from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming as Params
    elif format == "anthropic":
        from anthropic.types.message_create_params import MessageCreateParamsNonStreaming as Params
    else:
        return {"gemini": _check_gemini, "converse": _check_converse, "ollama": _check_ollama}[format](body)
    for key, value in body.items():  # one at a time, so that a fault names its field
        assert _fits(value, _fields(Params)[0][key]), (key, value)
    assert _fits(body, Params), body


@cache
def _fields(cls):
    hints = typing_extensions.get_type_hints(cls, include_extras=True)
    required = {name for name, hint in hints.items() if typing.get_origin(hint) is typing.Required}
    return typing_extensions.get_type_hints(cls), required


def _fits(value, kind) -> bool:
    """Pydantic would check an `Iterable` only as it is used, and cannot forbid extra fields in these."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (object, typing.Any):
        return True
    if isinstance(kind, typing_extensions.TypeAliasType):
        return _fits(value, kind.__value__)
    if typing_extensions.is_typeddict(kind):
        fields, required = _fields(kind)
        has_keys = isinstance(value, dict) and required <= value.keys() <= fields.keys()
        return has_keys and all(_fits(each, fields[key]) for key, each in value.items())
    if origin in (typing.Union, types.UnionType):
        return any(_fits(value, each) for each in arguments)
    if origin in (typing.Literal, typing_extensions.Literal):
        return value in arguments
    if origin is dict:
        return isinstance(value, dict) and all(_fits(each, arguments[1]) for each in value.values())
    if origin is not None and issubclass(origin, Iterable):
        return isinstance(value, list) and all(_fits(each, arguments[0]) for each in value)
    return origin is None and isinstance(value, int | float if kind is float else kind)


def _check_gemini(body):
    from google.genai import types as google

    models = {
        "contents": google.Content, "systemInstruction": google.Content, "tools": google.Tool,
        "toolConfig": google.ToolConfig, "generationConfig": google.GenerationConfig,
    }  # fmt: skip
    assert body["contents"]
    for key, value in body.items():
        for each in value if isinstance(value, list) else [value]:
            models[key].model_validate_json(json.dumps(each))  # these forbid extra fields


@cache
def _converse_shape():
    import botocore.session

    return botocore.session.get_session().get_service_model("bedrock-runtime").operation_model("Converse").input_shape


def _check_converse(body):
    from botocore.validate import validate_parameters

    validate_parameters(body | {"modelId": "m"}, _converse_shape())


def _check_ollama(body):
    from ollama._types import ChatRequest

    assert body.keys() <= ChatRequest.model_fields.keys()
    ChatRequest.model_validate(body)
