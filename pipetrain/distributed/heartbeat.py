"""Memory shared by a watchdog and its ranks. It can be read when a rank is stuck or dead."""

import functools
import mmap

from pipetrain.ir.plan import Job

TEXT_BYTES = 248


class Heartbeat:
    def __init__(self, ranks: int) -> None:
        memory = memoryview(mmap.mmap(-1, 16 + ranks * (16 + 2 * TEXT_BYTES + 1)))
        numbers_end = 16 + ranks * 16
        self._flags = memory[:16].cast("q")
        numbers = memory[16:numbers_end].cast("q")
        self._counts, self.planned_bytes = numbers[:ranks], numbers[ranks:]  # the latter is 0 until there is a plan
        texts = [memory[numbers_end + index * TEXT_BYTES :][:TEXT_BYTES] for index in range(2 * ranks)]
        self._texts, self._phases = texts[:ranks], texts[ranks:]
        self.waiting = memory[-ranks:]  # for each rank, whether it is waiting for other ranks or for its GPU

    @property
    def signal(self) -> int:
        """The signal that asked the ranks to stop, or 0."""
        return self._flags[0]

    @signal.setter
    def signal(self, number: int) -> None:
        self._flags[0] = number

    @property
    def heeded(self) -> bool:
        """Whether the task has begun to look at `signal`, and so can be left to stop by itself."""
        return bool(self._flags[1])

    def heed(self) -> None:
        self._flags[1] = 1

    @property
    def progress(self) -> int:
        return sum(self._counts)

    def post(self, index: int, activity: object) -> None:
        self._texts[index][:] = _encode(activity if isinstance(activity, Job) else str(activity))
        self._counts[index] += 1

    def activities(self) -> list[str]:
        return [_decode(text) or "starting" for text in self._texts]

    def post_phase(self, index: int, phase: str) -> None:
        """It outlasts the activities inside it, such as an evaluation's jobs."""
        self._phases[index][:] = _encode(phase)

    def phase(self) -> str:
        """That of the first rank that is in one. The others may be waiting for it."""
        return next(filter(None, map(_decode, self._phases)), "")


def _decode(text: memoryview) -> str:
    return bytes(text).rstrip(b"\0").decode(errors="ignore")


@functools.lru_cache(maxsize=1 << 14)
def _encode(activity: Job | str) -> bytes:
    text = _describe(activity) if isinstance(activity, Job) else activity
    return text.encode(errors="replace")[:TEXT_BYTES].ljust(TEXT_BYTES, b"\0")


def _describe(job: Job) -> str:
    labels = "stage", "job", "microbatch", "peer stage", "bucket"
    parts = zip(labels, (job.stage, job.kind, job.microbatch, job.peer, job.bucket))
    return ", ".join(f"{label} {value}" for label, value in parts if value is not None)
