"""YAML as plain data. A tag never constructs anything: what it marks is read as text, a list or a mapping."""

from typing import Any

import yaml

from dejarun._analysis.jsonable import MAX_DEPTH
from dejarun._formats.read.errors import BadSource, NotData, too_deep
from dejarun._values import Data

MAX_ALIASED = 16 << 20  # what aliases may repeat, in characters; a node counts as `_NODE` more
_NODE = 16
_CORE = "tag:yaml.org,2002:"
_Safe: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class _Loader(_Safe):  # type: ignore[misc]
    def plain(self, node: yaml.Node) -> Data:
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node, deep=True)
        if isinstance(node, yaml.MappingNode):
            return {_key(key): value for key, value in self.construct_mapping(node, deep=True).items()}
        match node.tag.removeprefix(_CORE).removeprefix("python/"):
            case "binary" | "!binary" | "bytes":
                return self.construct_yaml_binary(node)
            case "null" | "none":
                return None
            case "bool":
                return self.construct_yaml_bool(node)
            case "int" | "long" if ":" not in node.value:
                return self.construct_yaml_int(node)
            case "float" if ":" not in node.value:
                return self.construct_yaml_float(node)
        return node.value


_Loader.yaml_constructors = {None: _Loader.plain}
_Loader.yaml_multi_constructors = {}


def _key(key: object) -> str:
    return key.decode("latin-1") if isinstance(key, bytes) else str(key)


def load(text: str) -> list[Data]:
    """Every document of the text.

    Raises:
        BadSource: It is not YAML, or is over a limit.
    """
    try:
        _measure(text)
        return [document for document in yaml.load_all(text, _Loader) if document is not None]
    except yaml.MarkedYAMLError as error:
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, and may meet its own limit first
            raise too_deep() from None
        mark = error.problem_mark
        place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        raise NotData(f"it is not JSON, and its YAML is not valid{place}: {error.problem}.") from None
    except (yaml.YAMLError, ValueError, LookupError) as error:
        raise NotData(f"it is neither JSON nor YAML: {str(error).splitlines()[0]}.") from None


def _measure(text: str) -> None:
    """Checks the limits on the parser's events, before anything is built."""
    sizes: dict[str | None, int] = {}
    opened: list[tuple[str | None, int]] = []
    total = aliased = 0
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            sizes[event.anchor] = len(event.value) + _NODE
            total += sizes[event.anchor]
        elif isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, total))
            total += _NODE
            if len(opened) > MAX_DEPTH:
                raise too_deep()
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, 0)
            total, aliased = total + size, aliased + size
            if aliased > MAX_ALIASED:
                raise BadSource(f"its YAML aliases repeat more than {MAX_ALIASED >> 20} MiB, which is the limit.")
