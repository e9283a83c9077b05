"""Everything that rank 0 shows and records of a run as it goes."""

from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

from pipetrain.config.schema import LogConfig
from pipetrain.report.curves import draw_curves
from pipetrain.report.loggers import Loggers
from pipetrain.report.metrics_file import MetricsFile, read_lines, strict
from pipetrain.report.progress import ProgressView
from pipetrain.utils.run_folder import CURVES, notice


class RunLogger:
    """A context manager. `first_step` is the first step that this run will take: 1, or the checkpoint's plus 1.

    Record and amend a step before saving it, so that no checkpoint is ahead of the metrics.
    """

    def __init__(self, config: LogConfig, run_dir: Path, first_step: int, total_steps: int | None) -> None:
        self._run_dir, self._first_step, self._total_steps = Path(run_dir), first_step, total_steps
        self._loggers = Loggers(config)

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.callback(self._loggers.close)
            self._loggers.start(self._run_dir, self._first_step)
            self._metrics = MetricsFile(self._run_dir, self._first_step)
            stack.callback(self._metrics.close)
            stack.callback(self._draw)
            self._progress = ProgressView(self._first_step, self._total_steps)
            stack.callback(self._progress.close)
            self._close = stack.pop_all().close
        return self

    def __exit__(self, *exception: object) -> None:
        self._close()

    def expect(self, total_steps: int | None) -> None:
        """A stream tells its length only as it is read."""
        self._progress.total = total_steps

    def record(self, line: Mapping[str, Any]) -> None:
        line = strict(line)
        self._metrics.write(line)
        self._loggers.log(line["step"], line)
        self._progress.step(line)

    def amend(self, step: int, values: Mapping[str, Any]) -> None:
        """Add values, such as an evaluation's, to the line of the newest step."""
        values = strict(values)
        self._metrics.write({"step": step, **values})
        self._loggers.log(step, values)
        self._progress.announce(step, values)

    def _draw(self) -> None:
        path = self._run_dir / CURVES
        if not self._metrics.is_in_place():
            notice(f"{self._metrics.path} was moved or replaced during the run, and the later lines went with it.")
            return
        try:
            path.write_bytes(draw_curves(read_lines(self._metrics.path)))
        except Exception as error:  # not worth failing a finished run, or hiding why one failed
            notice(f"Could not write {path}: {getattr(error, 'strerror', None) or error}.")
