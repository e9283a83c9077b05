"""Reading a user's YAML or JSON, however an editor saved it."""

import codecs
import re
from pathlib import Path
from typing import Any

import yaml

from pipetrain.config import limits
from pipetrain.utils.errors import RefusedError

BYTE_ORDER_MARKS = {  # UTF-32's little-endian mark begins with UTF-16's, so it is tried first
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8-sig",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


class _Loader(yaml.SafeLoader):
    """Reads scalars as Hydra does: `1e-4` is a number and a date is text."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(limits.FILE_BYTES + 1)
    except OSError as error:
        raise RefusedError(f"{path} cannot be read: {error.strerror}.") from None
    if len(raw) > limits.FILE_BYTES:
        raise RefusedError(f"{path} is over the limit of {limits.FILE_BYTES // 1024} KiB for a config file.")
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if raw.startswith(mark)), None)
    if encoding is None and b"\0" in raw[:2]:
        encoding = "utf-16-be" if raw[0] == 0 else "utf-16-le"
    try:
        text = raw.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise RefusedError(f"{path}, line {line}: this is not UTF-8 or UTF-16 text. Save the file as UTF-8.") from None
    text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")  # old Windows tools end a file with Ctrl-Z
    # Text pasted from a web page is indented, and its keys are followed, by no-break spaces.
    return re.sub(r'(?m)^[ \xa0]*([\w".]+:\xa0+)?', lambda match: match[0].replace("\xa0", " "), text)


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
        raise RefusedError(f"{place}: not valid YAML: {error.problem}.{hint}") from None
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
        if isinstance(node, yaml.SequenceNode):
            pending += [(item, f"{key}{index}.", depth + 1) for index, item in enumerate(node.value)]
        elif isinstance(node, yaml.MappingNode):
            names = set()
            for name, value in node.value:
                place = f"{source}, line {name.start_mark.line + 1}"
                if not isinstance(name, yaml.ScalarNode):
                    raise RefusedError(f"{place}: a key must be a plain name.")
                if name.value in names:
                    raise RefusedError(f"{place}: {key}{name.value} is given twice. Merge the two.")
                names.add(name.value)
                lines[key + name.value] = name.start_mark.line + 1
                pending.append((value, f"{key}{name.value}.", depth + 1))
