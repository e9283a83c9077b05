"""Reading a user's YAML or JSON, within the limits on its size."""

import re
from pathlib import Path
from typing import Any

import yaml

from pipetrain.config import limits
from pipetrain.utils.encoding import decode
from pipetrain.utils.errors import RefusedError

NO_BREAK = "a no-break space, as in text pasted from a web page. Type a plain space"


class _Loader(yaml.SafeLoader):
    """Reads scalars as Hydra does: `1e-4` is a number and a date is text."""


_EXPONENT = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT, list("-+0123456789."))
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_config_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > limits.FILE_BYTES:
        raise RefusedError(f"{path} is over the limit of {limits.FILE_BYTES // 1024} KiB for a config file.")
    return decode(raw, path)


def parse_yaml(text: str, source: str) -> tuple[Any, dict[str, int]]:
    """The value, and the line of each dotted key in it."""
    lines: dict[str, int] = {}
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, lines
        _survey(root, source, lines)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        place = f"{source}, line {mark.line + 1}" if mark else source
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        hint += " Put quotes around a glob that begins with *." if "alias" in f"{error.context} {error.problem}" else ""
        hint += f" The file holds {NO_BREAK}." if "\xa0" in text else ""
        raise RefusedError(f"{place}: not valid YAML: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise RefusedError(f"{source}, line {line}: remove the control character {error.character:#04x}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise RefusedError(f"{source}: not valid YAML: {error}") from None
    except RecursionError:
        raise RefusedError(f"{source} is nested deeper than the limit of {limits.DEPTH} levels.") from None


def _survey(root: yaml.Node, source: str, lines: dict[str, int]) -> None:
    """Walks aliases as if expanded, before anything is built from them."""
    pending = [(root, "", 0)]
    seen = 0
    while pending:
        node, key, depth = pending.pop()
        seen += 1
        if seen + len(pending) > limits.VALUES:
            raise RefusedError(f"{source} holds over the limit of {limits.VALUES} values, with its aliases expanded.")
        if depth > limits.DEPTH:
            raise RefusedError(f"{source} is nested deeper than the limit of {limits.DEPTH} levels.")
        if isinstance(node, yaml.ScalarNode) and not node.style and "\xa0" in node.value:
            raise RefusedError(f"{source}, line {node.start_mark.line + 1} holds {NO_BREAK}, or quote the text.")
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, f"{key}{index}.", depth + 1) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for name, value in node.value:
                place = f"{source}, line {name.start_mark.line + 1}"
                if not isinstance(name, yaml.ScalarNode):
                    raise RefusedError(f"{place}: a key must be a plain name. Put quotes around a text with {{{{ }}}}.")
                if "\xa0" in name.value and not name.style:
                    raise RefusedError(f"{place} holds {NO_BREAK}.")
                if name.value in names:
                    raise RefusedError(f"{place}: {key}{name.value} is given twice. Merge the two.")
                names.add(name.value)
                lines[key + name.value] = name.start_mark.line + 1
                pending.append((value, f"{key}{name.value}.", depth + 1))
