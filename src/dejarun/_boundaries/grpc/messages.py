"""Protobuf messages as JSON and back, so that a tape's gRPC calls can be read, compared and redacted.

This is protobuf's JSON mapping, except that 64-bit integers stay numbers, and that `Struct` and its kin are the only
types with a form of their own. So nothing has to be looked up, and every message can be rebuilt.
"""

import binascii
import json
from base64 import b64decode, b64encode
from typing import Any

_STRUCT, _VALUE, _LIST = (f"google.protobuf.{name}" for name in ("Struct", "Value", "ListValue"))
_TYPE_MESSAGE, _TYPE_GROUP, _TYPE_BYTES, _TYPE_ENUM, _TYPE_STRING, _TYPE_BOOL = 11, 10, 12, 14, 9, 8


class Misfit(Exception):
    """JSON cannot be made into the message that is wanted."""


def bytes_of(text: str) -> bytes:
    """Decodes base64. A placeholder that is none stands for its own letters."""
    try:
        return b64decode(text + "==", altchars=b"-_")
    except binascii.Error:
        return text.encode()


def class_of(thing: Any) -> Any:
    """The protobuf class of a message, or the one that a deserializer makes. None for anything else."""
    owner = getattr(thing, "__self__", None) if callable(thing) else type(thing)
    if isinstance(owner, type) and hasattr(type(owner), "pb"):  # proto-plus wraps one
        owner = type(owner).pb(owner)  # type: ignore[attr-defined]
    return owner if isinstance(owner, type) and hasattr(owner, "ListFields") else None


def to_line(cls: Any, raw: bytes) -> bytes:
    """One line of JSON. What is no known message becomes a string that spells its bytes."""
    if cls is not None:
        try:
            plain = _plain(message := cls.FromString(raw))
            return json.dumps({"value": plain} if _is_json(message) else plain).encode() + b"\n"
        except Exception:  # the program's own deserializer is about to say what is wrong
            pass
    return json.dumps(raw.decode(errors="surrogateescape")).encode() + b"\n"


def from_line(cls: Any, line: bytes, strict: bool = False) -> bytes:
    """The bytes of a message. A line with no line break is the user's, and with no class it is taken as it is.

    Raises:
        Misfit: A value has the wrong type, or with `strict` a key is no field.
    """
    if line.startswith(b'"') and line.endswith(b"\n"):
        return json.loads(line).encode(errors="surrogateescape")  # type: ignore[no-any-return]
    if cls is None:
        return line
    message = cls()
    try:
        value = json.loads(line)
        _fill(message, value.get("value") if _is_json(message) else value, strict)
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        fields = ", ".join(field.json_name for field in cls.DESCRIPTOR.fields)
        raise Misfit(f"it is no {cls.DESCRIPTOR.full_name}, an object with the fields {fields}: {error}") from None
    return message.SerializePartialToString()  # type: ignore[no-any-return]


def _is_json(message: Any) -> bool:
    return message.DESCRIPTOR.full_name in (_STRUCT, _VALUE, _LIST)


def _is_repeated(field: Any) -> bool:
    return bool(field.is_repeated if hasattr(field, "is_repeated") else field.label == field.LABEL_REPEATED)


def _is_map(field: Any) -> bool:
    return field.type == _TYPE_MESSAGE and bool(field.message_type.GetOptions().map_entry)


def _plain(message: Any) -> Any:
    name = message.DESCRIPTOR.full_name
    if name == _STRUCT:
        return {key: _plain(message.fields[key]) for key in sorted(message.fields)}
    if name == _LIST:
        return list(map(_plain, message.values))
    if name == _VALUE:
        kind = message.WhichOneof("kind") or "null_value"
        value = getattr(message, kind)
        return None if kind == "null_value" else _plain(value) if kind in ("struct_value", "list_value") else value
    found = {}
    for field, value in message.ListFields():
        if _is_map(field):
            inner = field.message_type.fields_by_name["value"]
            value = {str(key): _one(inner, value[key]) for key in sorted(value)}
        elif not _is_repeated(field):
            value = _one(field, value)
        else:  # vectors are long, and need no conversion
            value = list(value) if field.type < _TYPE_GROUP else [_one(field, each) for each in value]
        found[f"[{field.full_name}]" if field.is_extension else field.json_name] = value
    return found


def _one(field: Any, value: Any) -> Any:
    if field.type in (_TYPE_MESSAGE, _TYPE_GROUP):
        return _plain(value)
    if field.type == _TYPE_ENUM:
        return getattr(field.enum_type.values_by_number.get(value), "name", value)
    return b64encode(value).decode() if field.type == _TYPE_BYTES else value


def _fill(message: Any, data: Any, strict: bool) -> None:
    message.SetInParent()
    descriptor = message.DESCRIPTOR
    if descriptor.full_name == _VALUE:
        kinds = {dict: "struct_value", list: "list_value", str: "string_value", bool: "bool_value"}
        data = {"null_value": 0} if data is None else {kinds.get(type(data), "number_value"): data}
    elif descriptor.full_name in (_STRUCT, _LIST):
        data = {"fields" if descriptor.full_name == _STRUCT else "values": data}
    for key, value in data.items():
        if (field := _field(descriptor, key)) is not None:
            _set(message, field, value, strict)
        elif strict:
            raise ValueError(f"{descriptor.name} has no field {key!r}")


def _field(descriptor: Any, key: str) -> Any:
    if key.startswith("["):
        return descriptor.file.pool.FindExtensionByName(key[1:-1])
    return descriptor.fields_by_name.get(key) or next((f for f in descriptor.fields if f.json_name == key), None)


def _set(message: Any, field: Any, value: Any, strict: bool) -> None:
    holds_messages = field.type in (_TYPE_MESSAGE, _TYPE_GROUP)
    if not holds_messages and not _is_repeated(field):
        if field.is_extension:
            message.Extensions[field] = _scalar(field, value)
        else:
            setattr(message, field.name, _scalar(field, value))
        return
    place = message.Extensions[field] if field.is_extension else getattr(message, field.name)
    if _is_map(field):
        keys, inner = (field.message_type.fields_by_name[name] for name in ("key", "value"))
        for text, item in value.items():
            key = text if keys.type == _TYPE_STRING else text == "True" if keys.type == _TYPE_BOOL else int(text)
            if inner.type == _TYPE_MESSAGE:
                _fill(place[key], item, strict)
            else:
                place[key] = _scalar(inner, item)
    elif not _is_repeated(field):
        _fill(place, value, strict)
    elif holds_messages:
        for item in value:
            _fill(place.add(), item, strict)
    else:
        place.extend(value if field.type < _TYPE_GROUP else [_scalar(field, item) for item in value])


def _scalar(field: Any, value: Any) -> Any:
    if field.type == _TYPE_ENUM and isinstance(value, str):
        return field.enum_type.values_by_name[value].number
    return bytes_of(value) if field.type == _TYPE_BYTES else value
