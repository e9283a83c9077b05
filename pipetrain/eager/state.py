"""The model's state, of which each stage has its own copy: its Python values, its buffers, its mode and its draws."""

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from pipetrain.eager.backward_state import COPIED_BYTES, BackwardState
from pipetrain.eager.buffers import Buffers
from pipetrain.eager.draws import Draws, Streams, streams_from_json, streams_to_json
from pipetrain.eager.effects import Effects, InnerEffects
from pipetrain.eager.modes import Modes
from pipetrain.eager.ops import storage_of
from pipetrain.ir.eager import EagerSpec
from pipetrain.models.module_tensors import named_tensors
from pipetrain.models.python_state.copies import Copies
from pipetrain.models.python_state.labels import Labels
from pipetrain.models.python_state.moment import Moment, dense, redo, undo
from pipetrain.models.python_state.reachable import PythonState
from pipetrain.models.python_state.saving import SavedState
from pipetrain.objectives.objective import Objective
from pipetrain.utils import torch_private
from pipetrain.utils.errors import RefusedError

_NEW_TENSORS = 256  # more than that are a log


def as_built(objective: Objective, former: Iterable[int] = ()) -> Moment:
    """Without the values of the buffers, or of a stored view of one or of a weight, on its `former` storage or not."""
    python = PythonState.of_model(objective.module, objective.loss, copy_arrays=True)
    python.follow_attributes(objective.module.parameters())
    weights = {*map(storage_of, named_tensors(objective.module).values()), *former}
    return Moment(python, (tensor for tensor in dense(python.tensors) if storage_of(tensor) not in weights))


def cannot_be_kept(labels: Labels, name: str) -> RefusedError:
    return RefusedError(
        f"{labels.place(name)} carries state from one call to the next in {name}, which can be neither copied for "
        "another stage nor saved in a checkpoint. Keep it in numbers, containers or tensors, such as an index into a "
        "list in place of an iterator."
    )


def refuse_new_parameters(module: nn.Module, built: Container[Tensor], labels: Labels) -> None:
    """After a call. Buckets and checkpoints have only the parameters that the model was `built` with."""
    for name, parameter in module.named_parameters():
        if parameter not in built and isinstance(parameter, nn.Parameter):
            raise RefusedError(
                f"{labels.place(name)} sets {name} to a new parameter while the model runs, which would be neither "
                "trained nor saved. Make it when the model is built, or use a buffer or a parametrization."
            )


class ModelState:
    """For the `stages` of one rank. Make it once the buffers have their values, and before any call.

    `placed` has the ids of the buffers that only some stages hold. Of the others, the rank's last stage has the
    memory that checkpoints read.
    """

    def __init__(
        self,
        objective: Objective,
        spec: EagerSpec,
        stages: Sequence[int],
        placed: Container[int],
        former: Iterable[int],
        draws: dict[int, Draws],
        effects: Effects,
    ) -> None:
        self._spec, self._draws, self._effects, self._last = spec, draws, effects, len(spec.runs_ahead) - 1
        self.built, self._buffers = as_built(objective, former), Buffers(objective.module)
        self.labels, self._modes = Labels(self.built.python), Modes(objective, self.built.python)
        self._module, self._parameters = objective.module, set(objective.module.parameters())
        self._is_training = dict.fromkeys(stages, True)
        plain, buffers = [tensor for tensor, _ in self.built.tensors], self._buffers.tensors
        shared = plain + [tensor for tensor in buffers.values() if id(tensor) not in placed]
        self._shared, self._copies = set(map(id, shared)), Copies(self.built, shared, stages[-1], stages[:-1])
        held = plain + [tensor for tensor in buffers.values() if tensor.untyped_storage().nbytes() >= tensor.nbytes]
        self._versions = [(tensor, torch_private.version_if_any(tensor)) for tensor in held]
        self._saved = SavedState(self.built, self.labels)
        self._backward = BackwardState(self.built, self.labels, self._saved, spec.state.backward_reads, shared)
        self._last_values: dict[int, list[Tensor]] = {}  # by microbatch
        self._has_hooks = any(map(torch_private.has_hooks, objective.module.parameters()))
        # By stage and microbatch: what each call left whose backward runs Python. None while nothing has run since.
        self._left: dict[tuple[int, int], Moment | None] = {}
        self._tables = {id(member._buffers) for member in objective.module.modules()}

    @contextmanager
    def for_call(self, stage: int, step: int, microbatch: int, *, training: bool) -> Iterator[None]:
        self._remember()
        self.enter(stage)
        for cache in self.built.python.caches if len(self._draws) > 1 else ():
            cache.cache_clear()  # or a stage would find there what it is about to replay
        inner = (
            InnerEffects(self.built, self.labels, self._shared, self._backward.inner_places)
            if stage != self._last
            else None
        )
        with self._draws[stage].for_call(step, microbatch):
            if training != self._is_training[stage]:
                self._modes.set(training=training)
                self._is_training[stage] = training
            self._effects.begin(inner)
            yield
        self._buffers.store_assigned(self.labels)
        if inner:
            inner.check()
        if stage == self._last:
            refuse_new_parameters(self._module, self._parameters, self.labels)
        if training and (self._effects.has_python_backward or self._has_hooks):
            self._left[stage, microbatch] = None
        if training and 0 < stage == self._last and self._spec.state.backward_reads:
            self._last_values[microbatch] = self._backward.last_values()

    def last_values(self, microbatch: int) -> list[Tensor]:
        """What the last stage sends back with its gradients, for `for_backward` on the earlier ones."""
        return self._last_values.pop(microbatch, [])

    @contextmanager
    def for_backward(
        self, stage: int, microbatch: int, last_values: Sequence[Tensor], device: torch.device
    ) -> Iterator[None]:
        if (stage, microbatch) not in self._left:
            yield
        elif self._last == 0 and len(self._left) == 1 and self._left[stage, microbatch] is None:  # as in a plain loop
            del self._left[stage, microbatch]
            with self._draws[stage].for_backward():
                yield
            self._buffers.store_assigned(self.labels)
        else:
            self._remember()
            self.enter(stage)
            left = self._left.pop((stage, microbatch))
            assert left is not None
            with self._backward.seeing(left, last_values if stage != self._last else (), device):
                yield

    def _remember(self) -> None:
        """What the latest call has left, before anything changes it."""
        for key in [key for key, left in self._left.items() if left is None]:
            python = self.built.python.renewed()
            new = python.tensors[len(self.built.python.tensors) :]
            tensors = [
                tensor
                for tensor, version in self._versions
                if tensor.nbytes <= COPIED_BYTES
                or torch_private.version_if_any(tensor) != version
                or id(tensor) in self._buffers.assigned
            ]
            tensors += [at for at in dense(new[:_NEW_TENSORS]) if at.nbytes <= COPIED_BYTES and not at.requires_grad]
            self._left[key] = Moment(python, dense(tensors))

    def enter(self, stage: int) -> None:
        """Puts a stage's copy into the model."""
        for change in self._copies.switch(stage):
            raise cannot_be_kept(self.labels, self.labels.name(self.built.python, change))

    def buffers_of(self, stage: int) -> dict[str, Tensor]:
        memory = self._copies.memory(stage)
        return {name: memory.get(id(tensor), tensor.data) for name, tensor in self._buffers.tensors.items()}

    @contextmanager
    def with_built_buffers(self) -> Iterator[None]:
        """Within it the model has the buffers that it was built with, and no others."""
        changes = [change for change in self.built.changes() if id(change.holder) in self._tables]
        undo(changes)
        try:
            yield
        finally:
            redo(changes)

    def save(self) -> tuple[bytes, bytes, list[str]]:
        """On the last stage, which has the true state. Also returns the names of what could not be saved."""
        self.enter(self._last)
        streams = self._draws[self._last].streams
        extra = {"training": self._is_training[self._last], "streams": streams and streams_to_json(streams)}
        text, data, lost = self._saved.save(extra, self._spec.state.set_up)
        return text, data, [name for name in lost if name not in self._spec.state.remade]

    def load(self, text: bytes, data: bytes, device: torch.device) -> tuple[bool, list[str]]:
        """Into every stage. Returns whether the last call was for training, and the names of what did not fit."""
        extra: Any = None
        for stage, draws in self._draws.items():
            self.enter(stage)
            extra, missed = self._saved.load(text, data, device)
            self._is_training[stage] = extra["training"]
            streams: Streams | None = extra["streams"] and streams_from_json(extra["streams"])
            draws.streams = draws.streams and (streams or draws.streams)
        return extra["training"], missed
