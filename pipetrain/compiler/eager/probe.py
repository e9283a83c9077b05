"""Calls the model on a few microbatches, to see in which order it uses its weights and what each part costs."""

import hashlib
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch

from pipetrain.compiler.cost.cost_model import CostModel
from pipetrain.compiler.eager.lent_values import LentValues
from pipetrain.compiler.eager.side_effects import StateFindings, StateWatch
from pipetrain.compiler.eager.stand_ins import Kernels, StandIns
from pipetrain.compiler.eager.units import Path, UnitRecorder
from pipetrain.data.seeding import globals_kept
from pipetrain.distributed.exchange import all_gather_json
from pipetrain.distributed.world import World
from pipetrain.eager.draws import Draws
from pipetrain.eager.results import Results, Wanted, WatchedCall
from pipetrain.eager.weight_guess import WeightGuess, fit_guess
from pipetrain.ir.batch import FlatBatch, rebuild
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.models.model import Model
from pipetrain.objectives.objective import Objective
from pipetrain.utils import user_code
from pipetrain.utils.errors import RefusedError

_FEWEST_CALLS, MOST_CALLS = 3, 12  # it takes three to see where the state changes
# After this many ops no further call begins. Bounding work and not time keeps the plan the same in every run.
_OPS_IF_VARIED, _OPS_IF_IN_DOUBT = 25_000, 2_000


class ProbeJob(NamedTuple):
    objective: Objective
    model: Model
    batch: Callable[[int], FlatBatch]  # by the call's number
    training: bool
    evaluates: bool  # beside training
    wanted: Wanted
    device: torch.device
    seed: int
    costs: CostModel
    for_replicas: bool = False  # whether to judge the model's state for mesh.dp above 1
    quantized: Container[str] = ()


class ProbedCall(NamedTuple):
    batch: FlatBatch
    training: bool
    results: Results


class Probed(NamedTuple):
    calls: list[ProbedCall]
    paths: list[Path]
    changed_buffers: frozenset[str]
    state: StateFindings
    guess: WeightGuess


class _Failed(RefusedError):
    """The model's own code has raised an error."""


def probe(job: ProbeJob, world: World | None = None) -> Probed:
    """The model stays as it was. With a `world`, all ranks get what rank 0 has seen."""
    probed = _probe_what_works(job, MOST_CALLS, StandIns(allowed=True))
    if job.training and not any(call.results.loss.requires_grad for call in probed.calls):
        raise RefusedError("The loss depends on no trainable parameter, so there is nothing to train.")
    return _agreed(probed, world) if world and world.mesh.size() > 1 else probed


def _probe_what_works(job: ProbeJob, most_calls: int, stand_ins: StandIns) -> Probed:
    attempt = _Probe(job, stand_ins)
    try:
        return attempt.run(most_calls)
    except _Failed as failure:
        if attempt.optional_call:  # the run reports it if it gets there, with the step
            most_calls, allowed = attempt.optional_call, stand_ins.allowed
        elif stand_ins.allowed and stand_ins.were_used and not isinstance(failure.__cause__, torch.OutOfMemoryError):
            allowed = False  # the made-up values may be the cause
        else:
            raise
    return _probe_what_works(job, most_calls, StandIns(allowed=allowed))


def loss_after(
    objective: Objective, model: Model, calls: Sequence[tuple[FlatBatch, bool]], device: torch.device
) -> torch.Tensor:
    """That of the last call, from the real starting weights. Each batch comes with whether it is trained on."""
    given = True, False, Wanted(False, {}, False), device, 0, CostModel(Hardware("cpu"), Mesh({}))
    job = ProbeJob(objective, model, lambda number: calls[number][0], *given)
    return _Probe(job, StandIns(allowed=False)).follow([training for _, training in calls])


def _agreed(probed: Probed, world: World) -> Probed:
    """Ranks may differ, as a GPU's kernels round in no fixed order and a model may branch on the result."""
    own = probed.paths, sorted(probed.changed_buffers), probed.guess
    if len(set(all_gather_json(hashlib.sha256(repr(own).encode()).hexdigest(), world.control))) == 1:
        return probed
    kind = tuple[list[Path], frozenset[str], WeightGuess] | None
    paths, changed, guess = all_gather_json(None if world.rank else own, world.control, kind)[0]
    return probed._replace(paths=paths, changed_buffers=changed, guess=guess)


class _Probe:
    def __init__(self, job: ProbeJob, stand_ins: StandIns) -> None:
        self._job, self._values = job, LentValues(job.objective, job.model, job.device, stand_ins)
        self._kernels = Kernels(stand_ins, job.costs, self._values.note_write)
        self._watch, self._draws = StateWatch(job.objective), Draws(job.seed, job.device, job.model.streams)
        self.optional_call = 0  # the number of the running call, if a plan can do without it

    def run(self, most_calls: int) -> Probed:
        job, made = self._job, list[tuple[ProbedCall, Path]]()

        def call(number: int) -> tuple[ProbedCall, Path]:
            return self._call(job.batch(number), number, training=job.training)

        with globals_kept(), self._watch.undoing(), self._values.lent():
            while len(made) < most_calls and self._wants_more(made):
                self.optional_call = len(made)
                made.append(call(len(made)))
            self.optional_call = 0
            if job.training and job.evaluates:
                made.append(self._call(job.batch(0), len(made), training=False))
            changed = self._values.changed_buffers()
            state = self._watch.findings((lambda number: call(number)[0].results.loss) if job.for_replicas else None)
        calls, paths = [call for call, _ in made], [path for _, path in made]
        counted = [call for call in calls if call.results.weighing.has_count] or calls
        guess = fit_guess([(call.batch, call.results.weight) for call in counted])
        return Probed(calls, paths, changed, state, guess)

    def follow(self, modes: Sequence[bool]) -> torch.Tensor:
        with globals_kept(), self._watch.undoing(), self._values.lent():
            calls = [self._call(self._job.batch(at), at, training=training)[0] for at, training in enumerate(modes)]
        return calls[-1].results.loss.detach()

    def _wants_more(self, made: Sequence[tuple[ProbedCall, Path]]) -> bool:
        if len(made) < _FEWEST_CALLS:
            return True
        units = [unit for _, path in made for unit in path.units]
        orders = {tuple(name for unit in path.units for name in unit.parameters) for _, path in made}
        varies = len(orders) > 1 or len(set(min(orders))) < len(list(self._job.objective.module.parameters()))
        may_vary = any(path.decides or call.batch.others for call, path in made)
        may_vary |= any(unit.changes_state for unit in units) or len({call.batch.shapes() for call, _ in made}) > 1
        return sum(len(unit.ops) for unit in units) < (_OPS_IF_VARIED if varies else _OPS_IF_IN_DOUBT * may_vary)

    def _call(self, given: FlatBatch, number: int, *, training: bool) -> tuple[ProbedCall, Path]:
        job = self._job
        moved = rebuild(dict(given.batch), lambda _, at: at.to(job.device, copy=True) if torch.is_tensor(at) else at)
        watched = WatchedCall(job.objective, FlatBatch.of(moved, given.samples), job.wanted, training=training)
        recorder = UnitRecorder(job.objective.module, self._values, self._kernels, self._watch, job.quantized)
        self._values.stand_ins.seed(number)
        with self._draws.for_call(0, number), torch.set_grad_enabled(training), _explained(given):
            self._watch.begin_call(training=training)
            path = recorder.run(watched, training=training)
            with self._kernels:
                results = watched.results(given.samples)
            self._watch.end_call(results.loss)
        loss = results.loss.detach().requires_grad_(results.loss.requires_grad)  # without what autograd has saved
        return ProbedCall(given, training, results._replace(loss=loss)), path


@contextmanager
def _explained(batch: FlatBatch) -> Iterator[None]:
    try:
        yield
    except RefusedError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".strip()
        raise _Failed(f"{user_code.failing_line(error)} failed: {cause}\nThe batch has {batch.describe()}.") from error
