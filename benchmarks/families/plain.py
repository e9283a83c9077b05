"""The plain PyTorch loop, which shares no code with pipetrain, and the comparison with it."""

import copy
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from benchmarks.families.cases import Case, NotBuilt, loss_of
from benchmarks.families.inputs import ROWS

TOLERANCE = 1e-3
STEPS, MICROBATCHES = 2, 2  # in a step

Tensors = Mapping[str, torch.Tensor]


class Run(NamedTuple):
    losses: Sequence[float]
    norms: Sequence[float]
    weights: Sequence[Tensors]  # the parameters and buffers after each step


class PlainRun(NamedTuple):
    run: Run
    starts: Sequence[Tensors]  # of each step
    lr: float
    draws: bool  # from torch's generator


class _Denominators(TorchFunctionMode):
    """Notes what each mean cross-entropy divides by."""

    def __init__(self) -> None:
        super().__init__()
        self.found: list[float] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_mean = function in (functional.cross_entropy, functional.nll_loss) and kwargs["reduction"] == "mean"
        if is_mean and not args[1].is_floating_point():
            counted = args[1][args[1] != kwargs["ignore_index"]]
            self.found.append(len(counted) if kwargs["weight"] is None else float(kwargs["weight"][counted].sum()))
        return function(*args, **kwargs)


def train_plain(
    case: Case, microbatches: Sequence[dict], seed: int = 0, scale: float = 1.0, follows: Run | None = None
) -> PlainRun:
    """`seed` is for the model's draws from torch. Another loss `scale` changes only how the loop rounds.

    A later step starts from the weights of the run that it `follows`.
    """
    model = case.model()
    torch.manual_seed(seed)
    state = torch.get_rng_state()
    losses, norms, starts, ends, lr = [], [], [], [], 0.0
    for step in range(STEPS):
        if follows and step:
            model.load_state_dict(follows.weights[step - 1], strict=False)
        starts.append(copy.deepcopy(model.state_dict()))
        pairs = []
        for batch in microbatches[step * MICROBATCHES : (step + 1) * MICROBATCHES]:
            with _Denominators() as denominators:
                loss = loss_of(model(**copy.deepcopy(batch)))
            pairs.append((loss.item(), weight := denominators.found[0] if len(denominators.found) == 1 else ROWS))
            (loss * weight * scale).backward()
        total = sum(weight for _, weight in pairs)
        trained = [parameter for parameter in model.parameters() if parameter.grad is not None]
        for parameter in trained:
            parameter.grad /= total * scale
        losses.append(sum(loss * weight for loss, weight in pairs) / total)
        norms.append(math.hypot(*(float(parameter.grad.double().norm()) for parameter in trained)))
        if not math.isfinite(losses[-1] + norms[-1]):
            raise NotBuilt(f"its loss or gradient is not finite in step {step + 1}")
        lr = lr or 0.1 / 2 ** math.ceil(math.log2(max(1.0, norms[0])))  # so that a steep loss does not diverge
        torch.optim.SGD(trained, lr).step()
        model.zero_grad()
        ends.append(copy.deepcopy(model.state_dict()))
    return PlainRun(Run(losses, norms, ends), starts, lr, not torch.equal(state, torch.get_rng_state()))


def differences(ours: Run, plain: PlainRun, other: Run | None = None) -> list[str]:
    """What differs by more than the tolerance, with the worst update first.

    `other` is the plain loop with other rounding. An update that differs about as much there is only rounding noise,
    like that of a bias that a norm cancels.
    """
    found = []
    for step in range(STEPS):
        for measure, got, wanted in zip(("loss", "gradient norm"), ours, plain.run):
            if not abs(got[step] - wanted[step]) <= TOLERANCE * abs(wanted[step]):
                found.append(f"step {step + 1}'s {measure} is {got[step]:.6g} instead of {wanted[step]:.6g}")
        weights = ours.weights[step], plain.starts[step], plain.run.weights[step], other and other.weights[step]
        found += [f"in step {step + 1}, {text}" for text in _wrong_updates(*weights)]
    return found


def _wrong_updates(ours: Tensors, start: Tensors, expected: Tensors, other: Tensors | None) -> list[str]:
    held = {expected[name].data_ptr() for name in ours.keys() & expected.keys()}  # a tie has one name
    errors = [(math.inf, f"{name} is missing") for name, tensor in expected.items() if tensor.data_ptr() not in held]
    for name in ours.keys() & expected.keys():
        if torch.equal(ours[name], expected[name]):
            continue
        error, update = _distance(ours[name], expected[name]), _distance(start[name], expected[name])
        noise = 2e-7 * float(start[name].double().norm())  # of storing the weight
        noise += 3 * _distance(other[name], expected[name]) if other else 0.0
        if not error <= TOLERANCE * update + noise:
            errors.append((error, f"the update of {name} is off by {error:.3g} of {update:.3g}"))
    return [text for _, text in sorted(errors, reverse=True)]


def _distance(a: torch.Tensor, b: torch.Tensor) -> float:
    return float((a.double() - b.double()).norm())
