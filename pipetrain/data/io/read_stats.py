"""What reading changed or left out, for the user to see."""

from collections import Counter


class ReadStats:
    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first: dict[str, object] = {}
        self._told: list[str] = []

    def tell(self, note: str) -> None:
        self._told.append(note)

    def add(self, what: str, where: object) -> None:
        """`what` is a plural that says what happened, such as "blank rows skipped"."""
        self._counts[what] += 1
        self._first.setdefault(what, where)

    def notes(self) -> list[str]:
        return self._told + [
            f"{what[0].upper()}{what[1:]}: {count:,} ({'first: ' if count > 1 else ''}{self._first[what]})"
            for what, count in self._counts.items()
        ]
