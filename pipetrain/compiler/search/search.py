"""Bounds every candidate, estimates those that may win, and plans the best few in full.

It counts work and never time, so every rank, and every repeat, makes the same choice.
"""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache
from typing import Generic, NamedTuple, TypeVar

from pipetrain import schedule
from pipetrain.compiler.capture.capture import CapturedStep
from pipetrain.compiler.compile import CompiledStep, GraphStep, check_settings, plan
from pipetrain.compiler.context import PlanContext, PlanSettings
from pipetrain.compiler.passes.norm_statistics import find_statistics
from pipetrain.compiler.search.candidates import Candidates
from pipetrain.compiler.search.trials import Trials, UnitFigures, graph_figures
from pipetrain.config.search import changed
from pipetrain.ir.graph import changed_buffers
from pipetrain.ir.hardware import Hardware
from pipetrain.ir.mesh import Mesh
from pipetrain.ir.nodes import input_name
from pipetrain.ir.search import Candidate, SearchReport, Trial
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some

_RUNNER_UP = 1.15  # times the best step: a candidate whose bound is above this is not estimated
_SHOWN_MESHES = 5  # unless fewer meshes than this have been
_WORTHWHILE = 1.01  # the gain for which another candidate is planned, or a larger microbatch captured
_MARGIN = 0.002  # what each further chunk or level of ZeRO must gain, for overheads that the costs leave out
_NEAR_MISS = 1.1  # times the limit: an estimate up to here may turn out to fit
_SENTENCE_END = r"(?<=\.)\s"
_PLANNED_OPS = 60_000  # over all the full plans, which take time in proportion
_FEWEST_PLANS, _MOST_PLANS = 3, 12

Captured = TypeVar("Captured")
Step = TypeVar("Step", bound=CompiledStep)


class SearchJob(NamedTuple, Generic[Captured]):
    """What a search needs of the trainer."""

    capture: Callable[[int], Captured]  # for a microbatch size
    check: Callable[[Candidate], None]  # refuses what the optimizer or the weights do not allow
    progress: Callable[[], None]
    takes_any: bool = False  # only whether something fits is of interest


class MeshSearch(ABC, Generic[Captured, Step]):
    """`given` has the degrees of the axes that are not among the `open_keys`."""

    def __init__(
        self,
        job: SearchJob[Captured],
        hardware: Hardware,
        given: Mesh,
        settings: PlanSettings,
        open_keys: Collection[str],
    ) -> None:
        self._job, self._hardware, self._settings, self._open = job, hardware, settings, open_keys
        self._candidates, self._capture = Candidates(settings, hardware, given, open_keys), cache(job.capture)
        self._trials: dict[Candidate, Trial] = {}
        self._plans: dict[Candidate, Step] = {}
        self._refusals: dict[str, RefusedError] = {}
        self._pruned = 0

    @abstractmethod
    def _figures(self, captured: Captured, context: PlanContext) -> UnitFigures: ...

    @abstractmethod
    def _planned(self, captured: Captured, context: PlanContext) -> Step: ...

    @abstractmethod
    def _count_ops(self, captured: Captured) -> int: ...

    @abstractmethod
    def _check_replicas(self, captured: Captured) -> None:
        """Refuses a model whose result depends on the number of replicas."""

    def run(self, earlier: Candidate | None = None) -> tuple[Step, Captured]:
        """The fastest plan that fits, or else the nearest miss. An `earlier` choice stands if it is still possible."""
        notes = ["The run keeps the mesh that its search chose before."]
        if not (earlier and self._keeps(earlier)):
            self._estimate_sizes()
            self._plan_the_best()
            notes = [f"Left out of the search: {re.split(_SENTENCE_END, reason)[0]}" for reason in self._refusals]
        if not self._plans:
            raise next(iter(self._refusals.values()), RefusedError(_CONTRADICTION))
        choice = min((self._trials[candidate] for candidate in self._plans), key=_rank)
        # An estimate that is ahead of the choice was not borne out by those like it that were planned. A tensor degree
        # that a bound ruled out at the chosen microbatch size would look worse than it is at a smaller one.
        degrees = {at.tp for at in self._trials if at.microbatch_size == choice.candidate.microbatch_size}
        others = [at for at in self._trials.values() if _rank(at) >= _rank(choice) and at.candidate.tp in degrees]
        others = sorted((at for at in others if at is not choice), key=_rank)
        compiled = self._plans[choice.candidate]
        pruned = self._pruned + len(self._trials) - 1 - len(others)
        report = SearchReport((choice, *others), pruned, tuple(notes), tuple(self._open))
        compiled = replace(compiled, plan=replace(compiled.plan, search=report))
        return compiled, self._capture(choice.candidate.microbatch_size)

    def _keeps(self, earlier: Candidate) -> bool:
        size, candidates = earlier.microbatch_size, self._candidates
        is_candidate = size in candidates.microbatch_sizes() and earlier.tp in candidates.tensor_degrees()
        is_candidate = is_candidate and earlier in candidates.of(size, earlier.tp)
        return is_candidate and self._allows(earlier) and self._plan(Trial(earlier, 0.0, 0.0, True, {}))

    def _best_seconds(self) -> float:
        return min((trial.step_seconds for trial in self._trials.values() if trial.fits), default=math.inf)

    def _estimate_sizes(self) -> None:
        """From the smallest microbatch on, until one needs too much memory or gains nothing."""
        sizes = self._candidates.microbatch_sizes()
        for size in sizes:
            before = min((trial for trial in self._trials.values() if trial.fits), key=_rank, default=None)
            try:
                self._capture(size)
            except RefusedError as error:
                if len(sizes) == 1 or (size > 1 and not self._trials):
                    raise
                self._refusals[f"Microbatches of {size}, which the model does not take."] = error  # as batch norm
                continue
            self._estimate_size(size)
            fits = [trial.fits for trial in self._trials.values() if trial.candidate.microbatch_size == size]
            if self._job.takes_any or (fits and not any(fits)):
                return
            # A size that the replicas cannot share evenly says nothing of the larger ones.
            is_even = before and self._settings.train.batch_size % (size * before.candidate.dp) == 0
            if before and is_even and self._best_seconds() * _WORTHWHILE >= before.step_seconds:
                return

    def _estimate_size(self, size: int) -> None:
        train, ranks, work = self._settings.train, self._hardware.devices, 0.0
        for tp in self._candidates.tensor_degrees():
            candidates = list(filter(self._allows, self._candidates.of(size, tp)))
            # Dividing the ops further only adds to their sum.
            if not candidates or work * train.batch_size / size / ranks > self._best_seconds():
                self._pruned += len(candidates)
                continue
            self._job.progress()
            finest = max(candidates, key=lambda at: (at.pp, -at.zero))
            captured, context = self._capture(size), self._context(finest._replace(zero=0))
            try:
                trials = Trials(self._figures(captured, context), context)
            except RefusedError as error:
                self._refusals.setdefault(str(error), error)
                continue
            self._estimate(trials, candidates)
            work = math.inf if self._job.takes_any else trials.work()

    def _estimate(self, trials: Trials, candidates: list[Candidate]) -> None:
        bounds = {candidate: bound for candidate in candidates if (bound := trials.bound(candidate)) < math.inf}
        self._pruned += len(candidates) - len(bounds)
        limit, seen = self._hardware.memory, set[tuple[int, int]]()
        for candidate in sorted(bounds, key=bounds.__getitem__):
            is_new_mesh = (candidate.pp, candidate.zero) not in seen
            if trials.least_bytes(candidate) > limit:
                is_wanted = is_new_mesh and candidate.schedule == candidates[0].schedule  # as the nearest miss, perhaps
            else:
                meshes = {at.candidate[:3] for at in self._trials.values() if at.fits}
                is_shown = len(meshes) < _SHOWN_MESHES and candidate[:3] not in meshes
                is_wanted = is_shown or bounds[candidate] <= _RUNNER_UP * self._best_seconds()
            if is_wanted:
                seen.add((candidate.pp, candidate.zero))
                self._trials[candidate] = trials.estimate(candidate)
            self._pruned += not is_wanted

    def _plan_the_best(self) -> None:
        if not self._trials:
            return
        ops = self._count_ops(self._capture(next(iter(self._trials)).microbatch_size))
        budget = max(_FEWEST_PLANS, min(_MOST_PLANS, _PLANNED_OPS // ops))
        for count, trial in enumerate(self._contenders()):
            if not self._may_win(trial) or count >= budget * (1 if self._has_fit() else 2):
                break
            self._plan(trial)
        self._plan_near_misses(budget)
        if not self._has_fit():
            self._plan_the_smallest(budget)

    def _has_fit(self) -> bool:
        return any(self._trials[candidate].fits for candidate in self._plans)

    def _may_win(self, trial: Trial) -> bool:
        planned = (self._trials[candidate] for candidate in self._plans)
        ahead = math.inf if self._job.takes_any else trial.step_seconds * _WORTHWHILE
        return not any(other.fits and other.step_seconds < ahead for other in planned)

    def _plan_near_misses(self, budget: int) -> None:
        """From the fastest on. After one of a mesh does not fit, only those of it that need less are tried."""
        limits: dict[object, float] = {}
        for trial in sorted(self._trials.values(), key=lambda at: at.step_seconds):
            limit = limits.get(trial.candidate[:3], _NEAR_MISS * self._hardware.memory)
            if budget and not (trial.fits or trial.is_planned) and trial.peak_bytes < limit and self._may_win(trial):
                budget -= 1
                limits[trial.candidate[:3]] = limit if self._plan(trial) else trial.peak_bytes

    def _plan_the_smallest(self, budget: int) -> None:
        """For the nearest miss. An estimate takes the ranks to be evenly filled, so a plan seldom needs less."""
        smallest: dict[object, Trial] = {}
        for trial in sorted(self._trials.values(), key=lambda at: at.peak_bytes):
            smallest.setdefault(trial.candidate[:3], trial)
        for trial in list(smallest.values())[:budget]:
            if self._has_fit() or any(self._trials[at].peak_bytes <= trial.peak_bytes for at in self._plans):
                return
            self._plan(trial)

    def _contenders(self) -> Iterator[Trial]:
        """Those that fit, from the fastest on. A plan corrects the estimates of its other ZeRO levels."""
        waiting = sorted((trial for trial in self._trials.values() if trial.fits), key=_rank)
        errors: dict[object, float] = {}  # planned over estimated seconds, by what such an error follows from
        while waiting:
            corrected = [
                replace(at, step_seconds=at.step_seconds * errors.get(_family(at.candidate), 1.0)) for at in waiting
            ]
            index = min(range(len(waiting)), key=lambda at: _rank(corrected[at]))
            yield corrected[index]
            estimate = waiting.pop(index)
            planned = self._trials.get(estimate.candidate)
            error = planned.step_seconds / estimate.step_seconds if planned and planned.fits else _NEAR_MISS
            errors[_family(estimate.candidate)] = max(1.0, error)

    def _plan(self, trial: Trial) -> bool:
        """Replaces the estimate by the plan's own figures, and returns whether it fits."""
        self._job.progress()
        candidate = trial.candidate
        captured, context = self._capture(candidate.microbatch_size), self._context(candidate)
        try:
            compiled = self._planned(captured, context)
        except RefusedError as error:
            self._refusals.setdefault(str(error), error)
            self._trials.pop(candidate, None)
            return False
        prediction = schedule.predict(compiled.plan)
        peak = max(prediction.peak_bytes)
        self._plans[candidate] = compiled
        self._trials[candidate] = Trial(
            candidate, prediction.step_seconds, peak, peak <= self._hardware.memory, trial.parts, is_planned=True
        )
        return self._trials[candidate].fits

    def _context(self, candidate: Candidate) -> PlanContext:
        return PlanContext(self._hardware, candidate.mesh, changed(self._settings, candidate.settings))

    def _allows(self, candidate: Candidate) -> bool:
        try:
            self._job.check(candidate)
            check_settings(self._hardware, candidate.mesh, self._settings, candidate.zero)
            if candidate.dp > 1 and "mesh.dp" in self._open:
                self._check_replicas(self._capture(candidate.microbatch_size))
        except RefusedError as error:
            self._refusals.setdefault(str(error), error)
            return False
        return True


class Search(MeshSearch[CapturedStep, GraphStep]):
    """For a model that a graph holds."""

    def _figures(self, captured: CapturedStep, context: PlanContext) -> UnitFigures:
        return graph_figures(captured.graph, captured.largest.batch if captured.largest else None, context)

    def _planned(self, captured: CapturedStep, context: PlanContext) -> GraphStep:
        return plan(captured.graph, context.hardware, context.mesh, context.settings, captured.largest)

    def _count_ops(self, captured: CapturedStep) -> int:
        return len(captured.graph.ops())

    def _check_replicas(self, captured: CapturedStep) -> None:
        graph = captured.graph
        if names := sorted(set(map(input_name, changed_buffers(graph))) - find_statistics(graph).keys()):
            raise RefusedError(f"mesh.dp above 1 would change the result, as the model itself updates {some(names)}.")


_CONTRADICTION = (
    "mesh=search finds no mesh that has all the settings that are fixed, and no more stages than the model can be cut "
    "into. Check mesh.pp, pipeline.split and pipeline.chunks against the number of devices."
)


def _rank(trial: Trial) -> tuple[bool, float]:
    """Lower is better."""
    at = trial.candidate
    extras = at.zero + (at.chunks or 1) + (at.schedule != "1f1b")
    return (False, trial.step_seconds * (1 + _MARGIN * extras)) if trial.fits else (True, trial.peak_bytes)


def _family(candidate: Candidate) -> object:
    return candidate._replace(zero=0)
