"""Lists as a table's cell holds them."""

import ast
import json
import re
import warnings
from typing import Any

from pipetrain.utils.errors import RefusedError

_QUOTED = r"""(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_OF_NUMPY = re.compile(rf"np\.\w+\(({_QUOTED}|[^()]*)\)")  # as in np.int64(3)


def as_list(value: Any, where: str, *, bare: bool = True) -> list[Any] | None:
    """A list as it is, or as JSON, Python or NumPy spell it. None for anything else.

    Unless items may be `bare`, they need quotes, because a sentence may stand between brackets too.
    """
    if not isinstance(value, str):
        return value if isinstance(value, list) else None
    if (text := value.strip())[:1] + text[-1:] != "[]":
        return None
    inner = _OF_NUMPY.sub(r"\1", text[1:-1]).strip() if text.startswith("[np.") else text[1:-1].strip()
    # Python would join NumPy's ['a' 'b'] into one string, so the items are found first.
    quoted, between = re.findall(_QUOTED, inner, re.DOTALL), re.split(_QUOTED, inner, flags=re.DOTALL)
    others = " ".join(between).replace(",", " ").split()
    if "..." in others and (bare or quoted):
        raise RefusedError(f"{where}: the list {text[:60]} was shortened when it was saved. Save it as JSON Lines.")
    if set(others) <= {"null", "None", "nan"} and (quoted or not others):
        items = re.findall(rf"{_QUOTED}|\w+", inner, re.DOTALL)
        return [_unquoted(item, where) if item[0] in "'\"" else None for item in items]
    if not bare:
        return None
    items = [re.sub(r"(?<=[0-9])\.$", "", item.strip()) for item in inner.split("," if "," in inner else None)]
    return [None if item == "None" else item.strip("'\"") for item in items]


def _unquoted(item: str, where: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    try:
        return json.loads(item, strict=False)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which is kept as it is
                return ast.literal_eval(item)
        except (ValueError, SyntaxError):
            raise RefusedError(f"{where}: {item[:60]} is neither a JSON nor a Python string. Repair it.") from None
