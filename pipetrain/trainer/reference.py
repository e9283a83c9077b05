"""The reference for `pipetrain check`: the whole model in one process, with eager autograd and no planner.

It calls the model once for each microbatch, in order, so that all the model's state moves as in a user's own loop.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from typing import Any, cast

import torch

from pipetrain.codegen.microbatch_weight import Count, Counts
from pipetrain.config.schema import Config
from pipetrain.data import Data
from pipetrain.data.loader import Loader
from pipetrain.eager.draws import Draws
from pipetrain.eager.loss_weight import Denominators
from pipetrain.ir.batch import FlatBatch, rebuild
from pipetrain.models import build_whole
from pipetrain.models.weights import Stored
from pipetrain.objectives.choice import choose_function
from pipetrain.objectives.frozen_models import wanted_by, whole_frozen_models
from pipetrain.objectives.objective import Objective
from pipetrain.optim.optimizer import build_optimizer, parameter_groups
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.optim.updater import Scheduled, has_eval_mode, with_wrapped

Tensors = Mapping[str, torch.Tensor]


class PlainLoop:
    def __init__(
        self,
        config: Config,
        data: Data,
        device: torch.device,
        dequantized: Mapping[str, Stored] = {},
        draws: Draws | None = None,
        expects_count: bool = False,
    ) -> None:
        """With `draws`, the model draws the random numbers that it would in eager stages."""
        self._expects_count = expects_count
        self._config, self._device, self._draws, self._steps = config, device, draws, 0
        model, (function, loss) = build_whole(config.model, config.train, data.info), choose_function(config, device)
        frozen = whole_frozen_models(model, wanted_by(function), config, data.info)
        for module in (model, *frozen.values()):
            module.to(device)
        self._objective = Objective(function, loss, model, frozen, config.amp, device, dropout=False)
        self._model = self._objective.module
        self._forms = {name: (buffer.shape, buffer.dtype) for name, buffer in self._model.named_buffers()}
        self._trained: dict[str, torch.Tensor] = {}  # at O2, the master weights
        self._halves: dict[str, torch.Tensor] = {}  # the parameters that have such
        for name, parameter in self._model.named_parameters():
            whole = dequantized[name].read().to(device) if name in dequantized else parameter.data
            parameter.data = whole.to(self._objective.precision.dtype_of(parameter))
            if parameter.requires_grad and parameter.dtype != whole.dtype:
                self._trained[name], self._halves[name] = whole.requires_grad_(), parameter
            elif parameter.requires_grad:
                self._trained[name] = parameter
        settings = OptimizerSettings.of(config, model)
        shapes = {name: tuple(tensor.shape) for name, tensor in self._trained.items()}
        self._optimizer = build_optimizer(settings, parameter_groups(settings, self._trained, shapes))
        self._members = {tensor: settings.group_of(name) for name, tensor in self._trained.items()}
        # Leaves the weights that an optimizer with modes means for use.
        self.enter_eval_mode = cast(Any, self._optimizer).eval if has_eval_mode(self._optimizer) else None
        # Eager stages have run a microbatch, and changed the buffers, before they know that it weighs nothing.
        self._weighs_late = draws is not None and config.train.loss_weight == "auto"
        self._batches = Loader(data, config.data, config.train)
        torch.manual_seed(config.train.seed)

    def tensors(self) -> dict[str, torch.Tensor]:
        """Without a buffer that the model has added or given another form, which is plain state."""
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        for name, form in list(self._forms.items()):
            if name not in buffers or (buffers[name].shape, buffers[name].dtype) != form:
                del self._forms[name]
        named = (*self._model.named_parameters(), *((at, buffers[at]) for at in self._forms), *self._trained.items())
        return {name: tensor.detach() for name, tensor in named}

    def load(self, tensors: Tensors) -> None:
        for name, tensor in self.tensors().items():
            tensor.copy_(tensors.get(name, tensor))

    def next_gradients(self, scale: float, shares: Mapping[int, float]) -> tuple[float, Tensors]:
        """The next step's loss and gradients.

        Backward starts before the step's total weight is known, from a guess that is divided out again. `shares`,
        by microbatch, only make that guess, so that fp16 and gradient hooks see values of the usual size.
        """
        step, self._steps = next(self._batches), self._steps + 1
        for tensor in self._trained.values():
            tensor.grad = None
        for name, half in self._halves.items():
            half.data.copy_(self._trained[name].detach())
        start = self._buffers()
        loss_sum = total = guess = 0.0
        first: Counts | None = None
        for microbatch in step.microbatches:
            buffers = self._buffers()
            batch = FlatBatch.of(rebuild(microbatch.batch, self._on_device), microbatch.samples)
            with self._draws.for_call(self._steps, microbatch.index) if self._draws else nullcontext():
                loss, counts = self._call(batch)
            weight = counts.weight(first := first or counts)
            if factor := counts.factor(weight):
                guess = guess or factor / shares.get(microbatch.index, microbatch.samples / step.samples)
                with self._draws.for_backward() if self._draws else nullcontext():
                    (loss.float() * (scale * factor / guess)).backward()
                self._move_gradients()
                loss_sum, total = loss_sum + loss.item() * factor, total + weight
            elif not self._weighs_late:
                self.load(buffers)  # it adds nothing
        if not total:
            self.load({} if self._weighs_late else start)
            return math.nan, {}
        divisor = scale * total / guess
        return loss_sum / total, {name: at.grad / divisor for name, at in self._trained.items() if at.grad is not None}

    def _move_gradients(self) -> None:
        """To the master weights, where they add up in fp32."""
        for name, half in self._halves.items():
            if half.grad is not None:
                master = self._trained[name]
                master.grad, half.grad = half.grad.float() + (0 if master.grad is None else master.grad), None

    def _buffers(self) -> Tensors:
        return {name: buffer.clone() for name, buffer in self._model.named_buffers()}

    def _on_device(self, _: Any, leaf: Any) -> Any:
        return leaf.to(self._device, copy=True) if torch.is_tensor(leaf) else leaf

    def _call(self, batch: FlatBatch) -> tuple[torch.Tensor, Counts]:
        if (choice := self._config.train.loss_weight) == "auto":
            with (watch := Denominators(self._model, batch)).watching():
                loss = self._objective(batch.batch)["loss"]
            return loss, watch.weigh(loss, expects_count=self._expects_count).counts
        weight = (
            batch.samples if choice == "samples" else torch.as_tensor(batch.batch[choice], dtype=torch.float64).sum()
        )
        return self._objective(batch.batch)["loss"], Counts(batch.samples, (), (Count(float(weight)),))

    def update(self, gradients: Tensors, factor: float, scheduled: Sequence[Scheduled] = ()) -> None:
        """The schedule multiplies each group's own rate by `factor`, unless a torch scheduler has set the groups."""
        for name, parameter in self._trained.items():
            parameter.grad = gradients[name].clone() if name in gradients else None
        if self._config.train.clip_norm is not None:
            torch.nn.utils.clip_grad_norm_(self._trained.values(), self._config.train.clip_norm)
        groups = {id(group): group for each in with_wrapped(self._optimizer) for group in each.param_groups}
        changes = []
        for group in (group for group in groups.values() if group.get("lr") is not None):
            own, settings = dict(group), {"lr": group["lr"] * factor}
            if scheduled:
                configured, now = scheduled[max((self._members.get(at, 0) for at in group["params"]), default=0)]
                settings = {key: now[key] for key in now if key in group}
                settings["lr"] *= group["lr"] / configured["lr"] if configured["lr"] else 1
            group.update(settings)
            changes.append((group, {key: own[key] for key in settings}, float(settings["lr"])))
        self._optimizer.step()
        for group, own, given in changes:  # a change that the optimizer made to a rate lasts
            group.update(own, lr=own["lr"] * (float(group["lr"]) / given if given else 1))
