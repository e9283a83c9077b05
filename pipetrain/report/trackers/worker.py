"""A tracker's process. It sends the lines of metrics.jsonl that the record lacks, as they are written.

Its standard input gets two lines of JSON: the job, and how the run ended. An empty line of output is a sign of life.
"""

import json
import os
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from pipetrain.report.metrics_file import is_number, parse
from pipetrain.report.trackers.mlflow_tracker import MlflowTracker
from pipetrain.report.trackers.tracker import Rows, Tracker
from pipetrain.report.trackers.wandb_tracker import WandbTracker
from pipetrain.utils.files import write_whole
from pipetrain.utils.run_folder import METRICS, digest

KINDS: dict[str, type[Tracker]] = {kind.key: kind for kind in (WandbTracker, MlflowTracker)}
POLL_SECONDS = 1.0
BATCH_BYTES = 1 << 18


def follow(job: dict[str, Any], endings: "queue.Queue[dict[str, Any]]") -> None:
    run_dir, path, config = Path(job["run_dir"]), Path(job["state"]), digest(job["config"])
    earlier: dict[str, Any] = {}
    with suppress(FileNotFoundError):
        earlier = json.loads(path.read_bytes())
    if job["first_step"] == 1 and earlier.get("config") != config:  # the last run here ended before its first save
        earlier = {}
    tracker = KINDS[job["key"]](job["settings"], run_dir, job["name"], earlier)

    def keep_state() -> None:
        path.parent.mkdir(exist_ok=True)
        write_whole(path, json.dumps(tracker.state() | {"config": config}))

    with open(run_dir / METRICS, "rb") as file:
        tracker.start(job["config"])
        keep_state()
        unsent, end = _Unsent(file, tracker.last_step), None
        while True:
            print(flush=True)
            if rows := unsent.read():
                tracker.log(rows)
            if unsent.is_at_end and end:
                break
            with suppress(queue.Empty):
                end = endings.get(timeout=POLL_SECONDS if unsent.is_at_end else 0)
    tracker.finish(end["ending"], end["summary"])
    keep_state()


class _Unsent:
    """The values in metrics.jsonl that are of a later step than the record has for their metric."""

    def __init__(self, file: BinaryIO, last_step: Callable[[str], int]) -> None:
        self._file, self._last_step, self._position, self.is_at_end = file, last_step, 0, False
        self._sent: dict[str, int] = {}

    def read(self) -> Rows:
        """The last line is read again next time, as an evaluation may still be added to it."""
        start = position = self._position
        data, rows = os.pread(self._file.fileno(), BATCH_BYTES, start), []
        for text in data.splitlines(keepends=True):
            if line := parse(text):
                self._position, step = position, line.pop("step")
                if values := {name: float(at) for name, at in line.items() if is_number(at) and self._take(name, step)}:
                    rows.append((step, values))
            position += len(text)
        self.is_at_end = len(data) < BATCH_BYTES
        if not self.is_at_end and self._position == start:  # as when a user has put something else there
            self._position += data.rfind(b"\n") + 1 or len(data)
        return rows

    def _take(self, name: str, step: int) -> bool:
        last = self._sent[name] if name in self._sent else self._last_step(name)
        self._sent[name] = max(last, step)
        return step > last


def main() -> None:
    job, endings = json.loads(sys.stdin.readline()), queue.Queue[dict[str, Any]]()

    def await_ending() -> None:
        text = sys.stdin.readline()
        endings.put(json.loads(text) if text else {"ending": "failed", "summary": {}})

    threading.Thread(target=await_ending, daemon=True).start()
    try:
        follow(job, endings)
    except Exception as error:
        sys.exit(f"log.{job['key']}: {type(error).__name__}: {error}")


if __name__ == "__main__":
    main()
