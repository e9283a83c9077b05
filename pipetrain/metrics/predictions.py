"""From the tensors that a microbatch fetches to its samples' lines of predictions.jsonl. See docs/evaluation.md."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from pipetrain.data.info import DataInfo
from pipetrain.ir.fetch import FetchSpec, Problem

Line = dict[str, Any]

OUTPUT = "output."  # before the name of a tensor that the model returned


def prediction_lines(
    spec: FetchSpec, fetched: Mapping[str, Tensor], records: Sequence[Line], info: DataInfo, problem: Problem | None
) -> Iterator[Line]:
    """Each sample's line begins with its record, such as its number and its text.

    `problem` is what the model's logits are known to be, for samples without labels and hence without a loss.
    """
    returned = [name for name in fetched if name.startswith(OUTPUT)]
    for row, record in enumerate(records):
        own = {name: at.reshape(len(records), -1)[row] for name, at in fetched.items() if name not in returned}
        line = dict(record)
        if "classes" in own:
            line |= _by_position(spec, own, line.pop("positions", None), info)
        elif "scores" in own:
            line |= _whole(spec, own["scores"].double(), info)
        elif problem and (logits := fetched.get(f"{OUTPUT}logits")) is not None:
            line |= _whole(replace(spec, problem=problem), logits[row].double(), info)
        for name in returned:
            tensor = fetched[name]  # of a lone sample, it may be squeezed or have its row elsewhere
            part = tensor[row] if tensor.shape[:1] == (len(records),) else tensor
            line.setdefault(name.removeprefix(OUTPUT), part.tolist())
        yield line


def _whole(spec: FetchSpec, scores: Tensor, info: DataInfo) -> Line:
    if spec.problem is Problem.REGRESSION:
        is_named = len(info.target_names or ()) == len(scores) > 1
        return {
            "value": dict(zip(info.target_names or (), scores.tolist())) if is_named else scores.squeeze(0).tolist()
        }
    names = _names(info.class_names or (), len(scores))
    if spec.problem is Problem.MULTICLASS:
        probabilities = scores.softmax(0)
        line: Line = {"label": names[int(probabilities.argmax())]}
    else:
        probabilities = scores if spec.are_probabilities else scores.sigmoid()
        line = {"labels": [name for name, probability in zip(names, probabilities) if probability > 0.5]}
    return line | {"probabilities": dict(zip(names, probabilities.tolist()))}


def _by_position(spec: FetchSpec, own: Mapping[str, Tensor], words: list[int | None] | None, info: DataInfo) -> Line:
    """For the positions of the `words`, where None is one that was cut off, or else for those whose label counts."""
    counted = own["labels"] != spec.ignore_index
    positions = counted.nonzero()[:, 0].tolist() if words is None else words

    def picked(items: list[Any]) -> list[Any]:
        return [None if position is None else items[position] for position in positions]

    classes, probabilities = own["classes"].tolist(), picked(own["best"].double().exp().tolist())
    if info.class_names:
        names = _names(info.class_names, max(classes) + 1)
        return {"labels": picked([names[number] for number in classes]), "probabilities": probabilities}
    loss = -own["of_label"][counted].double().mean().item()
    return {"ids": picked(classes), "probabilities": probabilities, "loss": loss}


def _names(class_names: Sequence[str], count: int) -> list[str | int]:
    """A class without a name goes by its number."""
    return [*class_names, *range(len(class_names), count)]
