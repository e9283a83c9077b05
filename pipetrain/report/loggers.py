"""Passing each step's numbers to TensorBoard and to the user's own loggers. See docs/run-folder.md."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pipetrain.config import instantiate
from pipetrain.config.schema import LogConfig
from pipetrain.report.metrics_file import is_number
from pipetrain.utils.errors import RefusedError, refusing
from pipetrain.utils.run_folder import notice
from pipetrain.utils.tracebacks import format_traceback


class TensorBoardLogger:
    def __init__(self) -> None:
        try:
            from torch.utils.tensorboard import SummaryWriter
        except ImportError as error:
            raise RefusedError(
                f"log.tensorboard=true needs TensorBoard ({error}). Install it: pip install 'pipetrain[tensorboard]'."
            ) from error
        self._open = SummaryWriter

    def start(self, run_dir: Path, first_step: int) -> None:
        # `purge_step` hides what an interrupted run logged after its last checkpoint.
        self._writer = self._open(str(run_dir / "tensorboard"), purge_step=first_step, flush_secs=10)

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class Loggers:
    """A logger that cannot start refuses the run. One that fails later is reported and dropped: training goes on."""

    def __init__(self, config: LogConfig) -> None:
        self._pending: dict[str, Any] = {"log.tensorboard": TensorBoardLogger()} if config.tensorboard else {}
        self._started: dict[str, Any] = {}
        for number, spec in enumerate(config.loggers):
            key = f"log.loggers.{number}"
            self._pending[key] = instantiate.build(key, spec)
            if not callable(getattr(self._pending[key], "log", None)):
                raise RefusedError(f"{key}._target_={spec['_target_']} has no method log(step, values).")

    def start(self, run_dir: Path, first_step: int) -> None:
        for key, logger in self._pending.items():
            if hasattr(logger, "start"):
                with refusing(f"{key}: start(run_dir, first_step) failed"):
                    logger.start(run_dir, first_step)
            self._started[key] = logger

    def log(self, step: int, values: Mapping[str, Any]) -> None:
        for key, logger in list(self._started.items()):
            numbers = {name: float(value) for name, value in values.items() if name != "step" and is_number(value)}
            try:
                logger.log(step, numbers)
            except Exception as error:
                notice(f"{key} failed at step {step} and is switched off; training goes on.\n{format_traceback(error)}")
                self._close(key)

    def close(self) -> None:
        for key in list(self._started):
            self._close(key)

    def _close(self, key: str) -> None:
        logger = self._started.pop(key)
        try:
            if hasattr(logger, "close"):
                logger.close()
        except Exception as error:
            notice(f"{key} failed to close.\n{format_traceback(error)}")
