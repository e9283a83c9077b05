"""What the ranks do: try one family after another, so that they import everything once."""

import contextlib
import copy
import dataclasses
import functools
import gc
import io
import sys
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from types import FunctionType
from typing import Any
from unittest import mock

import torch
import transformers

from benchmarks.families.cases import Case, NoLoss, describe, find_case
from benchmarks.families.inputs import ROWS
from benchmarks.families.plain import MICROBATCHES, STEPS, PlainRun, Run, differences, train_plain
from benchmarks.families.results import Outcome, Results
from pipetrain.checkpoint.reader import MODEL_PREFIX
from pipetrain.compiler.eager.planning import EagerStep
from pipetrain.config.schema import Config
from pipetrain.distributed.exchange import all_gather_json, gather_tensors
from pipetrain.distributed.world import World
from pipetrain.trainer.engine import TrainEngine
from pipetrain.utils.errors import Interrupted

_OTHER_DIGITS = 1.00002  # a loss scale that makes backward round differently
_CACHE = type(functools.cache(len))
_as_one_process = mock.patch("torch.distributed.is_initialized", lambda: False)  # some losses would reduce over ranks
_case: Case  # the one that the config's targets build
_microbatches: list[dict[str, Any]]


def build_model() -> torch.nn.Module:
    return _case.model()


def load_samples() -> list[int]:
    return list(range(STEPS * MICROBATCHES * ROWS))


def collate(rows: Sequence[int]) -> dict[str, Any]:
    return copy.deepcopy(_microbatches[rows[0] // ROWS])


def _adopt(case: Case, varies_lengths: bool) -> None:
    global _case, _microbatches
    _case = case
    _microbatches = [case.microbatch(at, (at % 3) * 2 * varies_lengths) for at in range(STEPS * MICROBATCHES)]


def try_families(families: Sequence[str], path: Path, varies_lengths: bool, config: Config, world: World) -> None:
    """A fault in pipetrain ends the launch, and the launcher records it. With one rank, only the plain loop runs."""
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    results = Results(path)
    for family in families:
        if signal := max(all_gather_json(world.stop_signal or 0, world.control)):
            raise Interrupted(signal)
        world.activity, began = f"building {family} in plain PyTorch", time.monotonic()
        plain = _prepare(family, varies_lengths, results) if world.rank == 0 else None
        chosen = all_gather_json(plain and (dataclasses.asdict(_case), plain.lr), world.control)[0]
        if chosen is None:
            continue
        _adopt(case := Case(**chosen[0]), varies_lengths)
        if world.mesh.size() == 1:
            results.add(family, Outcome.BUILT, **_facts(case), seconds=time.monotonic() - began)
            continue
        _forget_cached_tensors()
        ours, is_eager = _train(config, world, lr=chosen[1])
        if plain:
            world.activity = f"comparing {family}"
            found = differences(ours, plain) and _beyond_rounding(ours)
            facts = _facts(case) | {"stages": "eager" if is_eager else "graph", "seconds": time.monotonic() - began}
            results.add(family, Outcome.DIFFERS if found else Outcome.EQUAL, "; ".join(found[:3]), **facts)
        gc.collect()


def _facts(case: Case) -> dict[str, Any]:
    return dataclasses.asdict(case) | {"text_only": case.lacks_media}


@_as_one_process
def _prepare(family: str, varies_lengths: bool, results: Results) -> PlainRun | None:
    """Adopts the family's case and runs the plain loop, or records why there is none."""
    try:
        _adopt(find_case(family, []), varies_lengths)
        plain = train_plain(_case, _microbatches)
        # Layer drop may happen to leave two short runs alike.
        other = plain.draws and not _case.drops_layers and train_plain(_case, _microbatches, seed=1).run
        if not (_case.drops_layers or (other and other.losses != plain.run.losses)):
            return plain
        _adopt(dataclasses.replace(_case, seeds_itself=True), varies_lengths)
        return train_plain(_case, _microbatches)
    except Exception as error:
        results.add(family, Outcome.NO_LOSS if isinstance(error, NoLoss) else Outcome.NOT_BUILT, describe(error))
        return None


def _forget_cached_tensors() -> None:
    """Some models keep position tables in a `functools` cache, which the plain loop has filled on one rank only."""
    modules = [module for name, module in list(sys.modules.items()) if ".modeling_" in name]
    classes = [at for module in modules for at in vars(module).values() if isinstance(at, type)]
    found = [at for holder in (*modules, *classes) for at in vars(holder).values()]
    while found:
        if isinstance(item := found.pop(), _CACHE):
            item.cache_clear()
        elif isinstance(item, staticmethod):
            found.append(item.__func__)
        elif isinstance(item, FunctionType) and hasattr(item, "__wrapped__"):
            found += [at for cell in item.__closure__ or () for at in gc.get_referents(cell) if at is not item]


@_as_one_process
def _beyond_rounding(ours: Run) -> list[str]:
    """Each step starts from the same weights, because a near tie in a top-k or a matching magnifies any rounding."""
    rounded = train_plain(_case, _microbatches, scale=_OTHER_DIGITS, follows=ours)
    return differences(ours, train_plain(_case, _microbatches, follows=ours), rounded.run)


def _train(config: Config, world: World, lr: float) -> tuple[Run, bool]:
    steps, weights = [], []
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        engine = TrainEngine(config, world)
        engine.start_afresh()
        for step in range(1, STEPS + 1):
            steps.append(engine.step(step, next(engine.loader), lr))
            shards = engine.store.weight_shards()
            own = {key.removeprefix(MODEL_PREFIX): at.data.view(at.shape).clone() for key, at in shards}
            weights.append(gather_tensors(own, world.control))
    run = Run([step.loss for step in steps], [step.grad_norm for step in steps], weights)
    return run, isinstance(engine.compiled, EagerStep)
