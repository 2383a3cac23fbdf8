"""YAML as users write it, within limits, and with no key silently lost to a later one."""

from typing import Any, NamedTuple

import yaml

from omtseg.config.limits import MAX_YAML_BYTES, MAX_YAML_DEPTH, MAX_YAML_VALUE_CHARACTERS
from omtseg.errors import InputError

_MERGE_TAG = "tag:yaml.org,2002:merge"


def load_mapping(text: bytes, source: str) -> dict[str, Any]:
    """The document's top level. Every key, at any depth, is the text that was written."""
    if len(text) > MAX_YAML_BYTES:
        raise InputError(f"{source} is over the limit of {MAX_YAML_BYTES // 1000} kB for YAML. Check the path.")
    try:
        values = _Loader(text, source).get_single_data()
    except InputError:
        raise
    except yaml.reader.ReaderError:
        raise InputError(f"{source} is not plain text in UTF-8. Save it again with that encoding.") from None
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # PyYAML lets these out of bad scalars
        raise InputError(f"{source} is not valid YAML: {error}{_invisible_cause(text)}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{source} must hold lines of the form `key: value`.")
    return values or {}


def _invisible_cause(text: bytes) -> str:
    for character, name in (("\t", "a tab"), ("\N{NO-BREAK SPACE}", "a no-break space")):
        if (place := text.find(character.encode())) >= 0:
            line = len(text[: place + 1].splitlines())
            return f"\nLine {line} holds {name}. YAML needs plain spaces."
    return ""


class _Extent(NamedTuple):
    """Of a node with its aliases written out."""

    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Checks each node as it is read, before any alias is expanded."""

    def __init__(self, text: bytes, source: str) -> None:
        super().__init__(text)
        self.name = source
        self._open_nodes = 0
        self._extents: dict[yaml.Node, _Extent] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()  # type: ignore[no-untyped-call]
        place = f"{self.name}, line {event.start_mark.line + 1}"
        self._open_nodes += 1
        _check_depth(self._open_nodes, place)
        node = super().compose_node(parent, index)
        self._open_nodes -= 1
        assert node is not None
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._measured(node, place)
            if isinstance(node, yaml.MappingNode):
                self._name_keys(node)
        elif node not in self._extents:
            raise InputError(f"In {place}, the alias *{event.anchor} is inside its own anchor. Remove it.")
        return node

    def _measured(self, node: yaml.Node, place: str) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            if len(node.value) > MAX_YAML_VALUE_CHARACTERS:
                raise InputError(f"In {place}, a value is over the limit of {MAX_YAML_VALUE_CHARACTERS} characters.")
            return _Extent(max(1, len(node.value)), 1)
        children = node.value if isinstance(node, yaml.SequenceNode) else [part for pair in node.value for part in pair]
        extents = [self._extents[child] for child in children]
        characters = 1 + sum(extent.characters for extent in extents)
        if characters > MAX_YAML_BYTES:
            raise InputError(
                f"In {place}, aliases expand to over the limit of {MAX_YAML_BYTES // 1000} kB. Use fewer of them."
            )
        depth = 1 + max((extent.depth for extent in extents), default=0)
        _check_depth(depth, place)
        return _Extent(characters, depth)

    def _name_keys(self, mapping: yaml.MappingNode) -> None:
        """Keys that a merge (`<<`) brings are not yet here, so the mapping's own may replace them."""
        lines: dict[str, int] = {}
        for place, (key, value) in enumerate(mapping.value):
            line = key.start_mark.line + 1
            if not isinstance(key, yaml.ScalarNode):
                raise InputError(f"In {self.name}, line {line}, a key is a list or a mapping. Write a name there.")
            if key.tag == _MERGE_TAG:
                continue
            if key.value in lines:
                where = f"on line {line}" if lines[key.value] == line else f"on lines {lines[key.value]} and {line}"
                raise InputError(
                    f"In {self.name}, `{key.value}` is written twice, {where}. Join the two, or remove one."
                )
            lines[key.value] = line
            mapping.value[place] = yaml.ScalarNode(self.DEFAULT_SCALAR_TAG, key.value, key.start_mark), value


def _check_depth(depth: int, place: str) -> None:
    if depth > MAX_YAML_DEPTH:
        raise InputError(f"In {place}, values are nested beyond the limit of {MAX_YAML_DEPTH} levels. Flatten them.")
