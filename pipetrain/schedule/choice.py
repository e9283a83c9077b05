"""Turns the user's pipeline settings and the model's costs into a layout, or refuses them."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

from pipetrain.config import limits
from pipetrain.config.schema import PipelineConfig
from pipetrain.config.typed import SettingError
from pipetrain.ir.plan import Cost
from pipetrain.schedule.layout import Layout
from pipetrain.schedule.orders import SCHEDULES
from pipetrain.schedule.search import MAX_CHUNKS, CutRule, Search
from pipetrain.utils.errors import RefusedError, suggest

# Stages times microbatches. Planning takes time and memory in proportion.
MAX_FORWARDS = 2**18
MAX_SEARCHED_FORWARDS = 2**16  # `auto` tries no chunk count that would pass this


class TooManyStages(RefusedError):
    """For the places at which the model can be cut."""


def check_settings(pipeline: PipelineConfig, pp: int | Literal["auto"]) -> None:
    """Refuses what `choose` would refuse for any model."""
    ranks = 1 if pp == "auto" else pp
    chunks = _chunk_options(pipeline, ranks)[0]
    if ranks * chunks > limits.PIPELINE_STAGES:
        problem = f"{ranks * chunks} stages are over the limit of {limits.PIPELINE_STAGES}."
        raise SettingError("pipeline.chunks" if pipeline.chunks else "mesh.pp", problem)
    if pipeline.split != "auto" and pp != "auto" and (pipeline.chunks or pipeline.schedule != "auto"):
        _check_cut_count(len(pipeline.split), pipeline.schedule, ranks, chunks)


def choose(
    units: Sequence[Cost], pipeline: PipelineConfig, ranks: int, microbatches: int, cuts: CutRule = "tuned"
) -> Layout:
    """The layout of `pipeline.schedule` with the shortest simulated step. The same arguments give the same layout.

    `units` are the runs of ops between possible cuts. Given `cuts` must leave no stage empty.
    """
    schedule, options = pipeline.schedule, _chunk_options(pipeline, ranks, cuts)
    if ranks * options[0] * microbatches > MAX_FORWARDS:
        raise RefusedError(
            f"{ranks * options[0]} stages with {microbatches} microbatches are more than can be planned: their "
            f"product may be at most {MAX_FORWARDS}. Use fewer and larger microbatches, or fewer stages."
        )
    if isinstance(cuts, tuple):
        _check_cut_count(len(cuts), schedule, ranks, options[0])
    elif len(units) < ranks * options[0]:
        raise TooManyStages(
            f"The model can be cut into at most {len(units)} stage(s), but {_needs(schedule, ranks, options[0])}. "
            f"Lower mesh.pp{' or use a schedule with one stage per rank' if options[0] > 1 else ''}."
        )
    search = Search(units, ranks, microbatches, cuts)
    if schedule == "auto":
        most = min(len(units), MAX_SEARCHED_FORWARDS // microbatches) // ranks
        return search.best([options[0], *(count for count in options[1:] if count <= most)], pipeline.activation_ratio)
    return search.named(schedule, options[0])


@lru_cache(maxsize=1)  # the terminal and the page both ask
def compare(units: tuple[Cost, ...], ranks: int, microbatches: int, cuts: CutRule) -> tuple[Layout, ...]:
    """Each named schedule that there are enough units for, at its own cuts."""
    search = Search(units, ranks, microbatches, cuts)
    return tuple(search.named(name, at.chunks) for name, at in SCHEDULES.items() if ranks * at.chunks <= len(units))


def _chunk_options(pipeline: PipelineConfig, ranks: int, cuts: CutRule = "tuned") -> list[int]:
    schedule, chunks = pipeline.schedule, pipeline.chunks
    if schedule == "auto":
        if chunks is not None:
            return [chunks]
        if isinstance(cuts, tuple):
            return [max(1, round((len(cuts) + 1) / ranks))]
        return list(range(1, MAX_CHUNKS + 1)) if ranks > 1 else [1]
    if schedule not in SCHEDULES:
        known = [*SCHEDULES, "auto"]
        raise SettingError(
            "pipeline.schedule",
            f"found '{schedule}', but it must be one of {', '.join(known)}.{suggest(schedule, known)}",
        )
    named = SCHEDULES[schedule]
    if chunks not in (None, named.chunks) and not named.any_chunks:
        raise SettingError(
            "pipeline.chunks",
            f"found {chunks}, but pipeline.schedule={schedule} has {named.chunks} stage(s) per rank. "
            "Set pipeline.chunks=null, or use pipeline.schedule=interleaved or auto.",
        )
    return [chunks or named.chunks]


def _check_cut_count(count: int, schedule: str, ranks: int, chunks: int) -> None:
    if count + 1 != ranks * chunks:
        raise SettingError(
            "pipeline.split",
            f"it makes {count + 1} stage(s), but {_needs(schedule, ranks, chunks)}. "
            f"Name {ranks * chunks - 1} module(s), or change mesh.pp or pipeline.chunks.",
        )


def _needs(schedule: str, ranks: int, chunks: int) -> str:
    return f"pipeline.schedule={schedule} on mesh.pp={ranks} with {chunks} stage(s) per rank needs {ranks * chunks}"
