"""`objective=distill`: the model's cross-entropy gives way to a blend of it and the KL divergence from a teacher.

Both models compute their loss as they always do, and the cross-entropy's arguments show which logits predict which
labels. So the shift, the mask and any auxiliary loss are the model's own.
"""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipetrain.config.schema import Target
from pipetrain.data.dataset import IGNORED
from pipetrain.models.hf.modules import adapted_base, is_transformers
from pipetrain.objectives.head import Head, HeadFinder
from pipetrain.objectives.model_loss import ModelLoss
from pipetrain.utils.errors import RefusedError

_BLOCKS = 8  # of rows. Each adds to the head's whole gradient, so more of them would cost time.
_FEW_CLASSES = 1024  # their logits are no larger than a hidden state
_OTHER_POSITIONS = (
    "objective.teacher lines its logits up with the labels in another way than the model does, so their positions "
    "cannot be compared. Let both pass their cross-entropy the same positions in the same order."
)


class _Entropy(NamedTuple):
    """One call of a cross-entropy."""

    logits: Tensor  # with the classes last
    head: Head | None
    labels: Tensor  # flat, with `IGNORED` where they do not count

    def without_last_position(self, rows: int, length: int) -> "_Entropy":
        def cut(tensor: Tensor, *width: int) -> Tensor:
            return tensor.reshape(rows, length, *width)[:, :-1].flatten(0, 1)

        logits, labels, head = cut(self.logits, self.logits.shape[-1]), cut(self.labels), self.head
        return _Entropy(logits, head and replace(head, hidden=lambda: cut(head.hidden(), -1)), labels)


class _OneEntropy(HeadFinder):
    """Lets `answer` give the result of a model's cross-entropy. It is passed the call, and a way to make it."""

    def __init__(self, whose: str, answer: Callable[[_Entropy, Callable[[], Tensor]], Tensor]) -> None:
        super().__init__()
        self._whose, self._answer, self.calls = whose, answer, list[_Entropy]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in (functional.cross_entropy, functional.nll_loss):
            # Without a graph the whole logits are computed anyway, so making them again would save nothing.
            if not torch.compiler.is_compiling():
                return function(*args, **kwargs or {})
            return super().__torch_function__(function, types, args, kwargs)
        given = inspect.signature(function).bind(*args, **kwargs or {}).arguments
        logits, labels = given["input"], given["target"]
        is_plain = given.get("weight") is None and not given.get("label_smoothing") and not labels.is_floating_point()
        if self.calls or not is_plain or given.get("reduction", "mean") != "mean" or logits.dim() < 2:
            raise self.refusal("has a second one" if self.calls else "has one with other settings")
        head = self.head_of(logits) if logits.dim() == 2 else None
        labels = labels.flatten().masked_fill(labels.flatten() == given.get("ignore_index", IGNORED), IGNORED)
        self.calls.append(_Entropy(logits.movedim(1, -1), head, labels))
        return self._answer(self.calls[0], lambda: function(*args, **kwargs or {}))

    def refusal(self, found: str) -> RefusedError:
        return RefusedError(
            "objective=distill needs a loss with one mean cross-entropy over class numbers, without class weights or "
            f"label smoothing. That of the {self._whose} {found}. Write an objective of your own for it."
        )


class Distill:
    def __init__(self, own_loss: ModelLoss, teacher: str | Target, temperature: float, alpha: float) -> None:
        self.own_loss, self.frozen_models = own_loss, {"teacher": teacher}
        self.temperature, self.alpha = temperature, alpha
        self.notes: set[str] = set()

    def __call__(self, model: nn.Module, batch: Mapping[str, Any], teacher: nn.Module) -> dict[str, Tensor]:
        # Nothing reads the teacher's loss, and a second cross-entropy would hide the microbatch's weight.
        with _OneEntropy("teacher", lambda entropy, _: entropy.logits.new_zeros(())) as taught:
            self.own_loss.run(teacher, batch)
        if not taught.calls:
            raise RefusedError(
                "objective.teacher computes no cross-entropy, so nothing shows which of its logits predict which "
                "labels. Let it take the labels and compute its loss as the model does."
            )
        terms: dict[str, Tensor] = {}
        kinds = adapted_base(model), adapted_base(teacher)
        is_alike = type(kinds[0]) is type(kinds[1]) or all(map(is_transformers, kinds))

        def answer(own: _Entropy, call: Callable[[], Tensor]) -> Tensor:
            own, theirs = _lined_up(own, taught.calls[0], batch.get("labels"))
            if not is_alike:
                _assert_same_order(own.labels, theirs.labels)
            return self._blend(own, theirs, call, terms)

        with _OneEntropy("model", answer) as learnt:
            results = self.own_loss(model, batch)
        if not learnt.calls:
            raise learnt.refusal("has none")
        return terms | results

    def _blend(self, own: _Entropy, taught: _Entropy, call: Callable[[], Tensor], terms: dict[str, Tensor]) -> Tensor:
        classes, counted = own.logits.shape[-1], own.labels != IGNORED
        if taught.logits.shape[-1] != classes:
            raise RefusedError(
                f"objective.teacher predicts {taught.logits.shape[-1]:,} tokens or classes, and the model {classes:,}. "
                "Choose a teacher with the model's vocabulary."
            )

        def mean(rows: Tensor) -> Tensor:
            return rows.masked_fill(~counted, 0).sum() / counted.sum()

        if classes <= _FEW_CLASSES:
            soft = (_log_probs(each.logits.flatten(0, -2), self.temperature) for each in (own, taught))
            terms.update(kl=mean(_kl(*soft)), cross_entropy=call())
            return self.alpha * self.temperature**2 * terms["kl"] + (1 - self.alpha) * terms["cross_entropy"]
        blended, kl, entropy = self._in_blocks(own, taught)
        terms.update(kl=mean(kl), cross_entropy=mean(entropy))
        # A mean cross-entropy again, as that decides the microbatch's weight.
        return functional.nll_loss(-blended[:, None], torch.where(counted, 0, IGNORED))

    def _in_blocks(self, own: _Entropy, taught: _Entropy) -> list[Tensor]:
        count = own.labels.shape[0]
        blocks = _BLOCKS if count >= 2 * _BLOCKS else 1
        sizes = [*[count // blocks] * (blocks - 1), count - count // blocks * (blocks - 1)]
        heads = self._head(own, "model"), self._head(taught, "teacher")
        parts = [
            _BlendedLoss.apply(heads[0].logits(ours), heads[1].logits(theirs), labels, self.temperature, self.alpha)
            for ours, theirs, labels in zip(*(head.hidden().split(sizes) for head in heads), own.labels.split(sizes))
        ]
        return [torch.cat(rows) for rows in zip(*parts)]

    def _head(self, entropy: _Entropy, whose: str) -> Head:
        if entropy.head is None and torch.compiler.is_compiling():
            self.notes.add(f"The {whose}'s logits are held whole, as they do not come straight from a linear layer.")
        return entropy.head or Head(lambda: entropy.logits.flatten(0, -2), lambda rows: rows)


def _lined_up(own: _Entropy, taught: _Entropy, labels: Any) -> tuple[_Entropy, _Entropy]:
    """To shift the labels, transformers pads them, where other code drops the last position's logits."""
    counts = own.labels.shape[0], taught.labels.shape[0]
    if counts[0] == counts[1]:
        return own, taught
    rows, length = labels.shape if isinstance(labels, Tensor) and labels.dim() == 2 else (0, 0)
    if counts == (rows * length, rows * (length - 1)):
        return own.without_last_position(rows, length), taught
    if counts == (rows * (length - 1), rows * length):
        return own, taught.without_last_position(rows, length)
    raise RefusedError(_OTHER_POSITIONS)


def _assert_same_order(ours: Tensor, theirs: Tensor) -> None:
    """Shapes do not show that one model has the time first. Labels that come shifted may be shifted once more."""

    def agree(first: Tensor, second: Tensor) -> Tensor:
        return ((first == second) | (first == IGNORED) | (second == IGNORED)).all()

    holds = agree(ours, theirs) | agree(ours[1:], theirs[:-1]) | agree(ours[:-1], theirs[1:])
    torch.ops.aten._assert_async.msg(holds, _OTHER_POSITIONS)


class _BlendedLoss(torch.autograd.Function):
    """Each row's loss, KL divergence and cross-entropy. Autograd would store three tensors where this stores one."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, teachers: Tensor, labels: Tensor, temperature: float, alpha: float) -> Any:
        hard, taught = _log_probs(logits, 1), _log_probs(teachers, temperature)
        soft = hard if temperature == 1 else _log_probs(logits, temperature)
        kl, entropy = _kl(soft, taught), functional.nll_loss(hard, labels, reduction="none")
        if ctx.needs_input_grad[0]:
            gradient = alpha * temperature * (soft.exp() - taught.exp()) + (1 - alpha) * hard.exp()
            places = labels.clamp(min=0)[:, None]
            ctx.save_for_backward(gradient.scatter_add(1, places, torch.full_like(places, alpha - 1, dtype=hard.dtype)))
        ctx.mark_non_differentiable(kl, entropy)
        return alpha * temperature**2 * kl + (1 - alpha) * entropy, kl, entropy

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor, *_: Any) -> Any:
        return ctx.saved_tensors[0] * of_loss[:, None], None, None, None, None


def _log_probs(logits: Tensor, temperature: float) -> Tensor:
    return (logits.float() / temperature).log_softmax(1)


def _kl(soft: Tensor, taught: Tensor) -> Tensor:
    """A token that the teacher rules out adds nothing, where 0 times infinity would be NaN."""
    probabilities = taught.exp()
    return (probabilities * (taught - soft).masked_fill(probabilities == 0, 0)).sum(1)
