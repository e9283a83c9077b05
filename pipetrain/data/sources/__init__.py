"""The sources of data. `data=NAME` loads the module NAME in this folder, which defines:

- `load(context: SourceContext) -> Data`. Every rank calls it, and all must get the same samples.
- optionally `TASKS`, the values of `model.task` that its batches fit. Without it, every task is accepted.
"""

import importlib
import pkgutil
from contextlib import suppress
from types import ModuleType

from pipetrain.config.schema import DataConfig, ModelConfig
from pipetrain.utils.errors import RefusedError


def find_source(data: DataConfig, model: ModelConfig) -> ModuleType:
    """Refuses a source whose batches the model cannot take. A user's own model has no task."""
    source = importlib.import_module(f"{__name__}.{data.kind}")
    tasks = getattr(source, "TASKS", None)
    if tasks and model.kind == "hf" and model.task not in tasks:
        others = "".join(f", or use data={name}" for name in _sources_for(model.task))
        raise RefusedError(
            f"data={data.kind} does not fit model.task={model.task}. Set model.task to {' or '.join(tasks)}{others}."
        )
    return source


def _sources_for(task: str) -> list[str]:
    names = []
    for module in pkgutil.iter_modules(__path__):
        with suppress(RefusedError):  # it needs an extra that is not installed
            if task in getattr(importlib.import_module(f"{__name__}.{module.name}"), "TASKS", ()):
                names.append(module.name)
    return names
