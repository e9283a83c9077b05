"""Building the objects that a config names with `_target_`."""

from collections.abc import Mapping
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from pipetrain.utils.errors import RefusedError


def build(key: str, spec: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
    """Call `spec["_target_"]` with the spec's other keys. `key` is where the spec stands in the config.

    With `_partial_` and no `args`, the result is the function itself with those keys bound.
    """
    try:
        call = instantiate(dict(spec), _convert_="all", _partial_=True)
        return call if spec.get("_partial_") and not args else call(*args, **kwargs)
    except RefusedError:
        raise
    except Exception as error:
        cause = error.__cause__ if isinstance(error, InstantiationException) and error.__cause__ else error
        raise RefusedError(f"{key}._target_={spec['_target_']} failed: {type(cause).__name__}: {cause}") from cause
