"""Sizes, counts and lists of names, as messages and reports spell them."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

NUMBERED = re.compile(r"((?:[^.]*\.)*?)(0|[1-9][0-9]{0,8})(\..*|)", re.DOTALL)  # around a name's first index


def size(count: float) -> str:
    for power, unit in ((4, "TiB"), (3, "GiB"), (2, "MiB"), (1, "KiB")):
        if count >= 1024**power:
            return f"{count / 1024**power:.1f} {unit}"
    return f"{max(0.0, count):.0f} B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('ch') else 's'}"


def some(items: Sequence[str], limit: int | None = 4) -> str:
    if limit is None or len(items) <= limit:
        return ", ".join(items)
    return f"{', '.join(items[:limit])} and {len(items) - limit} more"


def collapse(names: Iterable[str]) -> list[str]:
    """Joins names that differ only in their first index: `layers.{0-2,5}.weight`."""
    groups: dict[tuple[str, str | None], list[int]] = {}
    for name in names:
        if match := NUMBERED.fullmatch(name):
            groups.setdefault((match[1], match[3]), []).append(int(match[2]))
        else:
            groups[name, None] = []
    return [f"{head}{ranges(indices, '{%s}')}{tail or ''}" for (head, tail), indices in groups.items()]


def ranges(indices: Iterable[int], several: str = "%s") -> str:
    ordered = sorted(set(indices))
    runs = [[index for _, index in run] for _, run in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return several % text if len(ordered) > 1 else text
