"""Reads the user's `mesh.placements`."""

from collections.abc import Mapping
from fnmatch import fnmatchcase

from torch import nn

from pipetrain.models.parameter_globs import refuse_number_range
from pipetrain.utils.errors import RefusedError, suggest


def match_globs(placements: Mapping[str, str], module: nn.Module, tp: int) -> dict[str, int]:
    """The dimension along which to divide each parameter. A tied parameter answers to all its names."""
    parameters = dict(module.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in module.named_parameters()}
    chosen: dict[str, tuple[int | None, str]] = {}
    for glob, placement in placements.items():
        refuse_number_range("mesh.placements", glob)
        names = [name for name in parameters if name == glob or fnmatchcase(name, glob)]
        if not names:
            raise RefusedError(f"mesh.placements: '{glob}' matches no parameter.{suggest(glob, parameters)}")
        for name in names:
            demand = f"'{glob}' gives {name} {placement}"
            dim = _dimension(placement, tuple(parameters[name].shape), tp, demand)
            earlier_dim, earlier = chosen.setdefault(first_names[id(parameters[name])], (dim, demand))
            if earlier_dim != dim:
                raise RefusedError(
                    f"mesh.placements conflict: {earlier}, but {demand}. A tensor has one placement along tp, "
                    "under all its names. Narrow one of the globs."
                )
    return {name: dim for name, (dim, _) in chosen.items() if dim is not None}


def _dimension(placement: str, shape: tuple[int, ...], tp: int, demand: str) -> int | None:
    if placement == "replicate":
        return None
    dim = int(placement.removeprefix("shard:"))
    if not -len(shape) <= dim < len(shape):
        raise RefusedError(f"mesh.placements: {demand}, but its shape {list(shape)} has no dimension {dim}.")
    if shape[dim] % tp or not shape[dim]:
        raise RefusedError(
            f"mesh.placements: {demand}, but dimension {dim} of {list(shape)} cannot be split into mesh.tp={tp} "
            "equal parts. Choose another dimension or degree, or replicate it."
        )
    return dim % len(shape)
