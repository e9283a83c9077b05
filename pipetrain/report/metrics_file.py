"""metrics.jsonl: one line of strict JSON per step, each step once however often the run was resumed."""

import json
import math
import os
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pipetrain.utils import run_folder
from pipetrain.utils.files import writing

Line = dict[str, Any]

_ADVICE = " Saved checkpoints are unharmed. Make room or mend the disk, then run the same command again."


class MetricsFile:
    def __init__(self, run_dir: Path, first_step: int) -> None:
        self.path = run_dir / run_folder.METRICS
        self._last: Line | None = None
        self._last_start = self._end = 0
        with writing(self.path, _ADVICE):
            self.path.touch()
            self._keep_before(first_step)
            self._descriptor = os.open(self.path, os.O_WRONLY)

    def write(self, values: Mapping[str, Any]) -> None:
        """Add a step's line, or add to the last line if it is that step's. A killed process loses nothing written."""
        line, start = dict(values), self._end
        if self._last is not None and self._last["step"] == line["step"]:
            line, start = self._last | line, self._last_start
        # Padded to cover the line that it replaces, so that one write does it.
        data = json.dumps(line, allow_nan=False).encode().ljust(self._end - start - 1) + b"\n"
        with writing(self.path, _ADVICE):
            done = 0
            while done < len(data):
                done += os.pwrite(self._descriptor, data[done:], start + done)
        self._last, self._last_start, self._end = line, start, start + len(data)

    def is_in_place(self) -> bool:
        """Whether its path still leads to the file that is being written."""
        return run_folder.leads_to(self.path, self._descriptor)

    def close(self) -> None:
        os.close(self._descriptor)

    def _keep_before(self, first_step: int) -> None:
        """Keep the lines of the steps that will not run again, and set the others aside."""
        with open(self.path, "r+b") as file:
            position = 0
            for text in file:
                line = parse(text)
                position += len(text)
                if line is None:  # among the kept lines it stays as the user left it; after them it goes
                    continue
                if first_step == 1 or line["step"] >= first_step:
                    break
                self._last, self._last_start, self._end = line, position - len(text), position
            if file.seek(0, os.SEEK_END) > self._end:
                aside = run_folder.place_aside(self.path.parent, f"metrics_from_step_{first_step}.jsonl")
                file.seek(self._end)
                with open(aside, "xb") as copy:
                    shutil.copyfileobj(file, copy)
                file.truncate(self._end)
                run_folder.notice(
                    f"Training goes on from step {first_step}, so the lines of {self.path.name} from there on were "
                    f"moved to {aside}."
                )
            if self._end and os.pread(file.fileno(), 1, self._end - 1) != b"\n":
                self._end += os.pwrite(file.fileno(), b"\n", self._end)


def read_lines(path: Path) -> Iterator[Line]:
    """The file's readable lines."""
    with open(path, "rb") as file:
        yield from filter(None, map(parse, file))


def strict(value: Any) -> Any:
    """`value` as plain JSON data, with null for a non-finite number."""
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {key: strict(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [strict(inner) for inner in value]
    return strict(value.tolist()) if hasattr(value, "tolist") else value


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < 1e300  # false for NaN too


def parse(text: bytes) -> Line | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    return strict(line) if isinstance(line, dict) and isinstance(line.get("step"), int) else None
