"""The objects given to `pipetrain.train`, as `_target_`s. A config names these functions, and a rank supplies them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from pipetrain.config.schema import Target
from pipetrain.utils.errors import RefusedError


@dataclass(frozen=True)
class Supply:
    take: Callable[[str], Any]  # by the name of train's argument
    weights: str | None  # a digest of the model's parameters and buffers


_supply: Supply | None = None


def supply(objects: Supply | None) -> None:
    global _supply
    _supply = objects


def weights() -> str | None:
    return _supply.weights if _supply else None


def target(name: str, **arguments: Any) -> Target:
    return {"_target_": f"{__name__}.{name}", **arguments}


def is_object(spec: Mapping[str, Any] | None) -> bool:
    return str((spec or {}).get("_target_")).startswith(f"{__name__}.")


def model() -> Any:
    return _take("model")


def train_data() -> Any:
    return _take("train_data")


def eval_data() -> Any:
    return _take("eval_data")


def collate() -> Any:
    return _take("collate")


def loss() -> Any:
    return _take("loss")


def callbacks(index: int) -> Any:
    return _take("callbacks")[index]


def _take(name: str) -> Any:
    try:
        if _supply:
            return _supply.take(name)
    except KeyError as error:
        if error.args != (name,):
            raise
    raise RefusedError(
        f"This run was started from Python, with an object as {name}=, and a run folder keeps no objects. "
        f"Call pipetrain.train(config, folder, {name}=...) again. `pipetrain export` needs no objects."
    )
