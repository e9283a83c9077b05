"""Times pipetrain against plain PyTorch on a GPU, then runs the tests marked `gpu`, all within a deadline."""

# This process imports no torch and never touches the GPU, so that it can keep the deadline whatever hangs.

import argparse
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu.rows import COMPILED, TOLERANCES, Record, Results, Row, in_order
from benchmarks.gpu.worker import CallFailed, TimedOut, Worker

_CONTENDERS = "benchmarks.gpu.contenders"
_CELLS = ["1b/O2", "finetune-0.5b/bf16", "long/bf16", "small/bf16", "small/fp32"]
_CLOSING_SECONDS = 10  # to end the last process and delete the models
_TIMING_SHARE = 0.8  # of the time; the tests get all that the timings leave
_SHORTEST_ROW_SECONDS = 15
_WARNING = re.compile(r"^(?:Warning:|compile\.enabled:|cuda_graph\.enabled:).*", re.MULTILINE)
_TEST_OUTCOME = re.compile(r"^tests/\S+::.* (PASSED|FAILED|ERROR|SKIPPED)\b", re.MULTILINE)


class Benchmark:
    def __init__(self, options: argparse.Namespace, worker: Worker, log: Path, scratch: Path) -> None:
        self._options, self._worker, self._log, self._scratch = options, worker, log, scratch
        start, seconds = time.monotonic(), options.seconds - _CLOSING_SECONDS
        self._end = start + seconds
        self._end_of_timing = self._end if options.skip_tests else start + _TIMING_SHARE * seconds
        self.results = Results(options.out)

    def run(self) -> bool:
        """Whether all that ran went well."""
        options, results = self._options, self.results
        try:
            seconds = min(2 * options.row_seconds, self._end - time.monotonic())  # the first imports can be slow
            machine = self._worker.call(
                f"{_CONTENDERS}.describe_machine", options.device, self._scratch, seconds=seconds
            )
        except CallFailed as error:
            results.heading = f"FAILED: no rank could start, so nothing was timed or tested: {error}"
            return False
        results.heading = "On {device}, with torch {torch} and transformers {transformers}.".format(**machine)
        for row in in_order(options.cells, options.extra, machine["cards"], compiled=not options.skip_compiled):
            results.add(row, self._measure(row))
            print(*filter(None, results.columns(results.records[-1])), sep=" | ", flush=True)
        return (options.skip_tests or self._test()) and results.is_sound

    def _measure(self, row: Row) -> Record:
        options, left = self._options, self._end_of_timing - time.monotonic()
        if left < _SHORTEST_ROW_SECONDS:
            return {"skipped": "no time was left"}
        with self._log.open("a") as log:
            print(f"\n==== {row.cell}: {row.contender}", file=log)
        start, limit = self._log.stat().st_size, options.row_seconds * (2 if COMPILED in row.overrides else 1)
        try:
            figures = self._worker.call(
                f"{_CONTENDERS}.measure", row, options.steps, options.device, self._scratch, seconds=min(limit, left)
            )
        except CallFailed as error:
            is_cut_short = isinstance(error, TimedOut) and left < limit
            return {"skipped": f"{error}, when the time ran out"} if is_cut_short else {"failed": str(error)}
        # These tell of a contender that is not what its name says, such as one that runs uncompiled.
        warnings = _WARNING.findall(self._log.read_bytes()[start:].decode(errors="replace"))
        return figures | {"warnings": list(dict.fromkeys(warnings))}

    def _test(self) -> bool:
        log = self._options.out / "tests.log"
        log.touch()
        try:
            status = self._worker.call(f"{_CONTENDERS}.run_tests", log, seconds=self._end - time.monotonic())
            is_sound, ending = status == 0, f"ended with status {status}"
        except CallFailed as error:
            is_sound, ending = isinstance(error, TimedOut), f"did not finish ({error})"
        counts = Counter(_TEST_OUTCOME.findall(log.read_text(errors="replace")))
        tally = ", ".join(f"{count} {outcome.lower()}" for outcome, count in counts.items())
        self.results.tests = f"The gpu tests {ending}: {tally or 'none ran'}."
        return is_sound and not (counts["FAILED"] or counts["ERROR"])


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path(time.strftime("outputs/gpu/%Y-%m-%d_%H-%M-%S")), help="the results' folder")
    add("--cells", nargs="+", default=_CELLS, metavar="WORKLOAD/PRECISION")
    add("--try", dest="extra", action="append", default=[], metavar="OVERRIDES", help="a further contender")
    add("--steps", type=int, default=20, help="timed steps in a row")
    add("--seconds", type=float, default=480, help="the deadline for everything")
    add("--row-seconds", type=float, default=60, help="the limit for a row; one that compiles gets twice that")
    add("--skip-compiled", action="store_true")
    add("--skip-tests", action="store_true")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu only rehearses")
    options = parser.parse_args(arguments)
    options.out = options.out.absolute()
    if options.steps < 1 or options.row_seconds <= 0 or options.seconds <= _CLOSING_SECONDS:
        parser.error(f"--steps and --row-seconds must be above 0, and --seconds above {_CLOSING_SECONDS}")
    if any(cell.partition("/")[2] not in TOLERANCES for cell in options.cells):
        parser.error(f"--cells: each needs a precision, {' or '.join(TOLERANCES)}, as in small/bf16")
    if (options.out / "table.md").exists():
        parser.error(f"--out: {options.out} already holds results. Name another folder")
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    options.out.mkdir(parents=True, exist_ok=True)
    log = options.out / "runs.log"
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, Worker(log) as worker:
        benchmark = Benchmark(options, worker, log, Path(scratch))
        is_sound = benchmark.run()
        print(f"\n{benchmark.results.write()}\nThe results and logs are in {options.out}", flush=True)
    return 0 if is_sound else 1


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that the worker is ended too
    sys.exit(main())
