"""The state of a model in eager stages, as checkpoints and replicas see it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import cached_property

import torch

from pipetrain.checkpoint.reader import STATE_BYTES, STATE_JSON, Checkpoint
from pipetrain.eager.carried_state import CarriedState
from pipetrain.eager.draws import Draws, Streams
from pipetrain.eager.effects import Effects
from pipetrain.eager.state import ModelState
from pipetrain.ir.eager import EagerSpec
from pipetrain.ir.program import Statistic
from pipetrain.ir.shard import Shard, Shards
from pipetrain.models.python_state.saving import as_tensors
from pipetrain.objectives.objective import Objective
from pipetrain.runtime.param_store import ParamStore
from pipetrain.runtime.statistics import SharedBuffers
from pipetrain.utils.formatting import some
from pipetrain.utils.run_folder import notice


class EagerState:
    """For one rank. With several replicas it becomes the store's `sharing`."""

    def __init__(
        self,
        store: ParamStore,
        objective: Objective,
        spec: EagerSpec,
        seed: int,
        streams: Streams | None,
        former: Iterable[int],
    ) -> None:
        self._store, self._objective, self._spec, world = store, objective, spec, store.world
        self._last = len(store.plan.stages) - 1
        self._stages = [at for at, stage in enumerate(store.plan.stages) if stage.pp_rank == world.coordinate["pp"]]
        self._draws = {stage: Draws(seed, world.device, streams) for stage in self._stages}
        self._buffers = dict(objective.module.named_buffers())
        self._former, self.effects = former, Effects()
        self._carried: CarriedState | None = None
        self._lost: list[str] = []
        if store.replicas:
            store.sharing = self

    @cached_property
    def model(self) -> ModelState:
        specs = self._store.specs.buffers
        placed = {id(tensor) for name, tensor in self._buffers.items() if len(specs[name].stages) <= self._last}
        return ModelState(self._objective, self._spec, self._stages, placed, self._former, self._draws, self.effects)

    @contextmanager
    def for_call(self, stage: int, step: int, microbatch: int, *, training: bool) -> Iterator[None]:
        with self.model.for_call(stage, step, microbatch, training=training):
            yield
        if training and self._store.replicas:
            self._shared[stage].note(stage, microbatch, self._updates())

    def for_backward(
        self, stage: int, microbatch: int, last_values: Sequence[torch.Tensor]
    ) -> AbstractContextManager[None]:
        return self.model.for_backward(stage, microbatch, last_values, self._store.world.device)

    def _updates(self) -> Mapping[str, Statistic]:
        decays = self.effects.decays
        return {
            name: Statistic(1.0 if counter else decays.get(id(self._buffers[name]), 1.0), counter)
            for name, counter in self._spec.state.statistics.items()
        }

    @cached_property
    def _shared(self) -> dict[int, SharedBuffers]:
        """Any buffer may begin to change, so all are shared, as under DDP."""
        assert self._store.replicas
        shared, statistics = {}, self._updates()
        for stage in self._stages:
            specs = {
                name: replace(spec, stages=(stage,), statistic=statistics.get(name))
                for name, spec in self._store.specs.buffers.items()
                if stage in spec.stages and self._buffers[name].numel()
            }
            tensors = {name: tensor for name, tensor in self.model.buffers_of(stage).items() if name in specs}
            shared[stage] = SharedBuffers(tensors, specs, self._store.replicas)
        return shared

    def begin(self) -> None:
        if self._last in self._stages and not self._carried:
            self.model.enter(self._last)
            self._carried = CarriedState(self.model.built, self.model.labels, self._spec.state.harmless)
        for buffers in self._shared.values():
            buffers.begin()

    def share(self, microbatches: int) -> None:
        for buffers in self._shared.values():
            buffers.share(microbatches)
        if self._carried:
            self.model.enter(self._last)
            self._carried.check(self._store.world.mesh.size())

    def shards(self) -> Shards:
        """For a checkpoint. The last stage of replica 0 has the true state."""
        if self._last not in self._stages or self._store.world.coordinate["dp"]:
            return []
        *parts, lost = self.model.save()
        if lost and lost != self._lost:
            notice(
                f"Warning: checkpoints lack the model's {some(lost)}, so a resume would not restore it. Only numbers, "
                "text, containers, arrays, tensors, generators and objects made of these can be saved."
            )
        self._lost = lost
        return list(zip((STATE_JSON, STATE_BYTES), map(Shard.whole, as_tensors(parts))))

    def load(self, checkpoint: Checkpoint) -> bool:
        """After the buffers. Returns whether the checkpoint has state from before any evaluation of its step."""
        if STATE_JSON not in checkpoint.tensors:
            return False
        text, data = (checkpoint.read(key).numpy().tobytes() for key in (STATE_JSON, STATE_BYTES))
        was_training, missed = self.model.load(text, data, self._store.world.device)
        if missed and self._store.world.rank == 0:
            notice(f"Warning: this model has no place for the checkpoint's {some(missed)}, which is not restored.")
        return was_training
