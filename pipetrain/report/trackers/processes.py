"""The trackers' processes, as rank 0 sees them. Training never waits for one, and does not depend on any."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, Self

from pipetrain.checkpoint.resume import TRACKERS
from pipetrain.config import references
from pipetrain.config.load import as_recipe
from pipetrain.config.schema import Config
from pipetrain.distributed.world import World
from pipetrain.report.metrics_file import strict
from pipetrain.report.trackers import worker
from pipetrain.report.trackers.tracker import Ending
from pipetrain.utils.errors import RefusedError, suggest
from pipetrain.utils.phases import phase
from pipetrain.utils.redaction import conceal, hidden_values, is_credential
from pipetrain.utils.run_folder import notice

PATIENCE_SECONDS = 60.0  # without a sign of life
AFTER_FAILURE_SECONDS = 10.0  # in all, as the run's error is not shown until then
_TICK_SECONDS = 0.1
_COMMAND = (sys.executable, "-P", "-u", "-m", worker.__name__)
_ADVICE = "The same command sends what the record lacks, even once the run has finished."


class Trackers:
    """A context manager. It does nothing but on rank 0."""

    def __init__(self, config: Config, world: World) -> None:
        self._config, self._world, self._processes = config, world, list[_Process]()
        given = {key: getattr(config.log, key) for key in worker.KINDS if world.rank == 0}
        self._settings = {key: _checked(key, each) for key, each in given.items() if each not in (None, False)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._end("failed", {}, time.monotonic() + AFTER_FAILURE_SECONDS)

    def start(self, first_step: int) -> None:
        """Call it once metrics.jsonl holds only the steps before `first_step`."""
        run_dir = self._world.run_dir.absolute()
        for key, settings in self._settings.items():
            job = {"key": key, "settings": settings, "config": _shown(self._config), "first_step": first_step}
            job |= {"run_dir": run_dir, "state": run_dir / TRACKERS / f"{key}.json"}
            try:
                self._processes.append(_Process(key, job | {"name": conceal(f"{run_dir.parent.name}/{run_dir.name}")}))
            except OSError as error:
                notice(f"log.{key} could not start: {error}. Training goes on without it. {_ADVICE}")

    def finish(self, summary: Mapping[str, Any]) -> None:
        names = ("stopped_early", "best_step", "best_metric", "best_value")
        figures = {name: summary[name] for name in names if summary[name] is not None}
        self._end("interrupted" if summary["stop_signal"] else "finished", strict(figures), float("inf"))

    def _end(self, ending: Ending, summary: Mapping[str, Any], deadline: float) -> None:
        processes, self._processes = self._processes, []
        for process in processes:
            process.end({"ending": ending, "summary": summary}, deadline)
        for process in processes:
            with phase(activity := f"waiting for log.{process.key}"):
                while not process.is_over.wait(_TICK_SECONDS):
                    self._world.activity = activity


class _Process:
    """Threads do the talking, as a pipe blocks when the other side hangs."""

    def __init__(self, key: str, job: Mapping[str, Any]) -> None:
        self.key, self.is_over = key, threading.Event()
        self._silent_ticks, self._deadline = 0, 0.0  # unlike a clock, ticks stand still after Ctrl-Z
        self._ending: Mapping[str, Any] = {}
        self._has_ended = threading.Event()
        # In a session of its own, it outlasts the Ctrl-C that stops the run.
        self._process = subprocess.Popen(
            _COMMAND,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            start_new_session=True,
        )
        self._relay = threading.Thread(target=self._read, daemon=True)
        self._relay.start()
        threading.Thread(target=self._write, args=(json.dumps(job, default=str),), daemon=True).start()
        threading.Thread(target=self._watch, daemon=True).start()

    def end(self, ending: Mapping[str, Any], deadline: float) -> None:
        self._ending, self._deadline = ending, deadline
        self._has_ended.set()

    def _write(self, job: str) -> None:
        assert self._process.stdin
        with suppress(OSError), self._process.stdin as pipe:
            pipe.write(f"{job}\n".encode())
            pipe.flush()
            self._has_ended.wait()
            pipe.write(f"{json.dumps(self._ending)}\n".encode())

    def _read(self) -> None:
        """A tracker's errors may quote its own variables, which the config does not name."""
        assert self._process.stdout
        own = {name: value for name, value in os.environ.items() if name.startswith(f"{self.key.upper()}_")}
        logins = hidden_values({name: value for name, value in own.items() if is_credential(name, value)})
        with self._process.stdout as pipe:
            for line in pipe:
                if text := line.decode(errors="replace").rstrip():
                    notice(conceal(text, logins))
                else:
                    self._silent_ticks = 0

    def _watch(self) -> None:
        try:
            problem = self._await_exit()
            with suppress(OSError):  # with whatever it started
                os.killpg(self._process.pid, signal.SIGKILL)
            with suppress(subprocess.TimeoutExpired):  # one that is stuck in the kernel must not hold the run
                self._process.wait(AFTER_FAILURE_SECONDS)
            self._relay.join(1.0)
            if problem:
                notice(f"Warning: log.{self.key} {problem}. The run itself is unharmed. {_ADVICE}")
        finally:
            self.is_over.set()

    def _await_exit(self) -> str | None:
        was_silent = False
        while self._process.poll() is None:
            time.sleep(_TICK_SECONDS)
            self._silent_ticks += 1
            is_silent = self._silent_ticks * _TICK_SECONDS > PATIENCE_SECONDS
            if self._has_ended.is_set() and (is_silent or time.monotonic() > self._deadline):
                return "did not answer in time, so its record may be incomplete"
            if is_silent and not was_silent:
                notice(f"Warning: log.{self.key} has not answered for {PATIENCE_SECONDS:g} s. Training goes on.")
            was_silent = is_silent
        return "failed, and is switched off" if self._process.returncode else None


def _checked(key: str, settings: dict[str, Any] | bool) -> dict[str, Any]:
    given, known = settings if isinstance(settings, dict) else {}, worker.KINDS[key].settings
    for name in worker.KINDS[key].packages(given):
        if not getattr(find_spec(name), "origin", None):  # a mere folder of that name, such as W&B's own, has none
            raise RefusedError(f"log.{key} needs the package {name}. Install it: pip install 'pipetrain[{key}]'.")
    for name in given:
        if name not in known:
            raise RefusedError(f"log.{key}.{name} is not a setting.{suggest(name, known)} They are {', '.join(known)}.")
    return {name: value for name, value in given.items() if value is not None}


def _shown(config: Config) -> dict[str, Any]:
    """With a reference for each value from the environment, and without the sections that may hold a login."""
    settings = references.as_written(as_recipe(config), config.from_environment)
    settings["log"] = {key: value for key, value in settings["log"].items() if key not in (*worker.KINDS, "loggers")}
    return settings
