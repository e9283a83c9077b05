"""A run's record in Weights & Biases."""

import os
from collections.abc import Mapping
from typing import Any

from pipetrain.report.trackers.tracker import Ending, Rows, Tracker


class WandbTracker(Tracker):
    key = "wandb"
    settings = (
        "project",
        "entity",
        "name",
        "group",
        "job_type",
        "tags",
        "notes",
        "mode",
        "dir",
        "id",
        "config",
        "settings",
    )

    def start(self, config: dict[str, Any]) -> None:
        import wandb

        given = self._settings
        # This process's output, command and code say nothing about the run.
        own = {"console": "off", "disable_code": True} | given.pop("settings", {})
        chosen = wandb.setup().settings  # by the environment, which any argument would override
        defaults: dict[str, Any] = {"dir": os.environ.get("WANDB_DIR", str(self._run_dir))}
        defaults["project"] = chosen.project or "pipetrain"
        defaults |= {"id": self._earlier["id"]} if self._earlier else {"name": chosen.run_name or self._name}
        is_offline = (given.get("mode") or own.get("mode") or chosen.mode) in ("offline", "dryrun")
        arguments: dict[str, Any] = defaults | given | {"config": config | given.get("config", {}), "settings": own}
        self._run = run = wandb.init(**arguments, resume=None if is_offline else "allow", allow_val_change=True)
        run.define_metric("*", step_metric="step")
        self._sent: dict[str, int] = self._earlier.get("sent", {}) if run.id == self._earlier.get("id") else {}
        # Only a server can say what it has. An offline record is known only as far as it was closed properly.
        self._on_server = None if run.offline else run.summary.get("step", 0)
        self._had, self._closed, self._next_row = dict(self._sent), dict(self._sent), run.step

    def state(self) -> dict[str, Any]:
        return {"id": self._run.id, "sent": self._closed}

    def last_step(self, metric: str) -> int:
        if self._on_server is None or self._on_server == max(self._had.values(), default=0):
            return self._had.get(metric, 0)
        return self._on_server

    def log(self, rows: Rows) -> None:
        for step, values in rows:
            # W&B drops what is logged to a row that it has closed. Charts go by `step`, so a later row will do.
            is_late = step < self._next_row
            self._run.log({**values, "step": step}, step=None if is_late else step)
            self._next_row = self._next_row + 1 if is_late else step
            self._sent |= dict.fromkeys(values, step)

    def finish(self, ending: Ending, summary: Mapping[str, Any]) -> None:
        self._run.summary.update(dict(summary))
        self._run.finish(exit_code={"finished": 0, "interrupted": 255, "failed": 1}[ending])
        self._closed = self._sent
