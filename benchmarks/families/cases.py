"""Searches for a tiny model of a family, and inputs for it, that train in plain PyTorch."""

import contextlib
import functools
import random
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy
import torch
import transformers
from torch import nn

from benchmarks.families.catalog import arguments, trainable_classes
from benchmarks.families.configs import SIZES, tiny_config
from benchmarks.families.exceptions import INPUTS
from benchmarks.families.inputs import TEXT, Inputs, layouts

_MOST_PARAMETERS = 60_000_000
_SLOTS = (4, 16, 1, 2, 8, 32, 64)
# A complaint that the slots in the text do not fit the image or sound.
_COUNTED = re.compile(r"tokens.*features|features.*tokens|placeholder|shape mismatch|ones in mask", re.DOTALL)
_UNTRAINABLE = re.compile(
    r"(train|loss|fine-?tun).*\bnot\b.*(implemented|supported)|not support.*train|not trainable", re.IGNORECASE
)


class NoLoss(Exception):
    """The family's code computes none."""


class NotBuilt(Exception):
    pass


@dataclass(frozen=True)
class Case:
    family: str
    model_class: str
    task: str
    size: str
    layout: str = TEXT
    slots: int = 0
    seeds_itself: bool = False  # before each call, from the batch

    def model(self) -> nn.Module:
        random.seed(0)
        numpy.random.seed(0)
        torch.manual_seed(0)
        model = getattr(transformers, self.model_class)(tiny_config(self.family, self.size)).float()
        with torch.no_grad():
            for parameter in model.parameters():  # a gate that starts at 0 would hide all that is behind it
                if parameter.is_floating_point():
                    parameter.add_(torch.randn(parameter.shape), alpha=0.02)
        for module in model.modules():
            if isinstance(module, nn.Dropout | nn.Dropout1d | nn.Dropout2d):
                module.p = 0.0
        if self.seeds_itself:
            model.register_forward_pre_hook(_seed_from_batch, with_kwargs=True)
        return model.train()

    def microbatch(self, number: int, extra_length: int = 0) -> dict[str, Any]:
        config = _config(self.family, self.size)
        inputs = Inputs(getattr(transformers, self.model_class), config, self.task, self.layout, self.slots)
        batch = inputs.microbatch(number, extra_length)
        return batch | INPUTS.get(self.family, lambda _: {})(batch)

    @property
    def drops_layers(self) -> bool:
        rates = re.findall(r'layer_?drop\w*": ([\d.]+)', _config(self.family, self.size).to_json_string(use_diff=False))
        return any(map(float, rates))

    @property
    def lacks_media(self) -> bool:
        return self.layout == TEXT and any(layouts(getattr(transformers, self.model_class)))


_config = functools.lru_cache(maxsize=8)(tiny_config)


def _seed_from_batch(_module: nn.Module, _args: Any, batch: dict[str, Any]) -> None:
    first = next(value for value in batch.values() if isinstance(value, torch.Tensor))
    torch.manual_seed(int(first.flatten()[:16].abs().sum() * 1000))


def loss_of(output: Any) -> torch.Tensor | None:
    return output.get("loss") if isinstance(output, dict) else getattr(output, "loss", None)


def find_case(family: str, errors: list[tuple[Case, Exception]]) -> Case:
    """Text alone is the last resort for a model that takes images or sound. `errors` gets each failed attempt."""
    classes = trainable_classes(family)
    if not classes:
        raise NoLoss("no class computes a loss")
    for name, task in classes.items():
        text_only = None
        for size in SIZES:
            case = Case(family, name, task, size)
            with _noting(errors, case):
                model = _small_model(case)
                for layout in layouts(type(model)):
                    if found := _with_slots(replace(case, layout=layout), model, errors):
                        return found
                if not text_only and {"input_ids", "past_values"} & set(arguments(type(model))):
                    _try(case, model)
                    text_only = case
                    if not case.lacks_media:
                        break
            if errors and _UNTRAINABLE.search(str(errors[-1][1])):
                break
        if text_only:
            return text_only
    if refusals := [error for _, error in errors if _UNTRAINABLE.search(str(error))]:
        raise NoLoss(describe(refusals[0]))
    missing = [error for _, error in errors if isinstance(error, ImportError)]
    raise NotBuilt(describe(missing[0] if missing else errors[0][1]) if errors else "no rule makes its inputs")


def describe(error: BaseException) -> str:
    text = " ".join(str(error).split())[:200]
    if isinstance(error, ImportError) and (library := re.search(r"requires the (\S+) library", text)):
        return f"it needs {library[1]}, which is not installed"
    return text if isinstance(error, NoLoss | NotBuilt) else f"{type(error).__name__}: {text}"


@contextlib.contextmanager
def _noting(errors: list[tuple[Case, Exception]], case: Case) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        errors.append((case, error))


def _small_model(case: Case) -> nn.Module:
    with torch.device("meta"):
        model = getattr(transformers, case.model_class)(tiny_config(case.family, case.size))
    if (count := sum(parameter.numel() for parameter in model.parameters())) > _MOST_PARAMETERS:
        raise NotBuilt(f"the rules leave it with {count:,} parameters")
    return case.model()


def _with_slots(case: Case, model: nn.Module, errors: list[tuple[Case, Exception]]) -> Case | None:
    """The model's complaint about a wrong number of slots usually has the right one."""
    counts = list(_SLOTS) if "input_ids" in case.microbatch(0) else [0]
    tried = set()
    while counts:
        tried.add(slots := counts.pop(0))
        with _noting(errors, case := replace(case, slots=slots)):
            _try(case, model)
            return case
        if not _COUNTED.search(message := str(errors[-1][1])):
            break
        named = [int(number) // rows for number in re.findall(r"\d+", message) for rows in (2, 1)]
        counts = [at for at in dict.fromkeys(named * (len(tried) == 1) + counts) if 0 < at <= 600 and at not in tried]
    return None


def _try(case: Case, model: nn.Module) -> None:
    model.zero_grad()
    if (loss := _seeded_loss(model, case.microbatch(0))) is None:
        raise NotBuilt("it returns no loss for these inputs")
    if loss.numel() != 1:
        raise NotBuilt("its loss is not a scalar")
    loss.backward()
    gradients = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    if not (loss.isfinite() and 0 < torch.nn.utils.get_total_norm(gradients) < torch.inf):
        raise NotBuilt("its loss or gradient is 0 or not finite")
    if case.slots:
        batch = case.microbatch(0)
        media = {name: -at for name, at in batch.items() if isinstance(at, torch.Tensor) and at.is_floating_point()}
        if loss == _seeded_loss(model, batch | media):
            raise NotBuilt("its loss does not depend on the image or sound")


def _seeded_loss(model: nn.Module, batch: dict[str, Any]) -> torch.Tensor | None:
    torch.manual_seed(0)
    return loss_of(model(**batch))
