"""A run's record in MLflow."""

import json
import os
import re
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.config.record import dotted
from pipetrain.report.trackers.tracker import Ending, Rows, Tracker

STORE = "mlflow.db"


class MlflowTracker(Tracker):
    key = "mlflow"
    settings = ("tracking_uri", "experiment_name", "run_name", "run_id", "tags", "description")

    @classmethod
    def packages(cls, settings: Mapping[str, Any]) -> list[str]:
        uri = str(settings.get("tracking_uri") or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite")
        return [cls.key, *(("sqlalchemy", "alembic") if uri.startswith("sqlite") else ())]

    def start(self, config: dict[str, Any]) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param, RunTag

        uri = self._setting("tracking_uri") or _sqlite_uri(self._run_dir / STORE)
        if uri.startswith("sqlite"):
            _create_store(uri)
        self._client = MlflowClient(uri)
        run = self._earlier_run() or self._client.create_run(self._experiment(), run_name=self._name)
        self._id, self._had = run.info.run_id, run.data.metrics
        self._client.update_run(self._id, "RUNNING", self._settings.get("run_name"))
        values = {_key(key): _text(value) for key, value in dotted(config).items()}
        params = [Param(key, value) for key, value in values.items() if key not in run.data.params]
        # A parameter cannot be changed.
        tags = {
            f"resumed.{key}": values.get(key, "null")
            for key, first in run.data.params.items()
            if key.partition(".")[0] in config and (values.get(key) != first or f"resumed.{key}" in run.data.tags)
        }
        tags |= {key: _text(value) for key, value in self._settings.get("tags", {}).items()}
        tags |= {"mlflow.note.content": _text(self._settings["description"])} if "description" in self._settings else {}
        self._client.log_batch(self._id, params=params, tags=[RunTag(*tag) for tag in tags.items()], synchronous=True)

    def state(self) -> dict[str, Any]:
        return {"id": self._id}

    def last_step(self, metric: str) -> int:
        history = self._client.get_metric_history(self._id, _key(metric)) if _key(metric) in self._had else ()
        return max((each.step for each in history), default=0)

    def log(self, rows: Rows) -> None:
        from mlflow.entities import Metric

        now = int(time.time() * 1000)
        metrics = [Metric(_key(name), value, now, step) for step, values in rows for name, value in values.items()]
        self._client.log_batch(self._id, metrics, synchronous=True)

    def finish(self, ending: Ending, summary: Mapping[str, Any]) -> None:
        for name, value in summary.items():
            self._client.set_tag(self._id, name, _text(value))
        self._client.set_terminated(self._id, {"interrupted": "KILLED"}.get(ending, ending.upper()))

    def _setting(self, name: str) -> str | None:
        """MLflow's client reads only some of its environment variables itself."""
        value = self._settings.get(name) or os.environ.get(f"MLFLOW_{name.upper()}")
        return value and str(value)

    def _earlier_run(self) -> Any:
        from mlflow.exceptions import MlflowException

        if named := self._setting("run_id"):
            return self._client.get_run(named)
        if not self._earlier:
            return None
        try:
            if (run := self._client.get_run(self._earlier["id"])).info.lifecycle_stage == "active":
                return run
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
        print(f"log.mlflow: the store no longer has the run {self._earlier['id']}, so a new one gets all the steps.")
        return None

    def _experiment(self) -> str:
        from mlflow.exceptions import MlflowException

        if "experiment_name" not in self._settings and (number := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return number
        name = self._setting("experiment_name") or "pipetrain"
        if found := self._client.get_experiment_by_name(name):
            return found.experiment_id
        try:
            return self._client.create_experiment(name)
        except MlflowException:
            if found := self._client.get_experiment_by_name(name):  # another job of a sweep was first
                return found.experiment_id
            raise


def _sqlite_uri(path: Path) -> str:
    from sqlalchemy import URL

    return URL.create("sqlite", database=str(path)).render_as_string()


def _create_store(uri: str) -> None:
    """Whole or not at all. MLflow builds a new one in many steps, which another job or a kill would break into."""
    from mlflow import MlflowClient
    from sqlalchemy import make_url

    path = Path(make_url(uri).database or ".")
    if path.exists():
        return
    with suppress(OSError):  # another job was first, or the file system has no links
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial_", dir=path.parent) as folder:
            MlflowClient(_sqlite_uri(new := Path(folder, STORE)))
            os.link(new, path)


def _key(name: str) -> str:
    """MLflow takes only some characters."""
    return re.sub(r"[^\w./ -]", "_", name)


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
