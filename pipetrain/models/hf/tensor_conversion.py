"""Between a transformers model's `state_dict` and the tensors of its files, by transformers' own conversions.

Most tensors are only renamed. The rest are converted in groups, as when a layer's experts are split or fused.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from pipetrain.models.hf.modules import without_hub_kernels
from pipetrain.models.weights import Stored

Convert = Callable[[dict[str, Tensor]], dict[str, Tensor]]


def saved_names(module: Any, state: Mapping[str, Tensor]) -> tuple[dict[str, str], list[list[str]], list[str]]:
    """As `save_pretrained` has it: the plain keys with their names, the groups of other keys, and their results."""
    outlines = {key: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for key, tensor in state.items()}
    saved = loading.revert_weight_conversion(module, outlines)
    converters = [each.reverse_transform() for each in _converters(_used(module))[::-1]]
    groups: dict[str, list[str]] = {}
    plain: dict[int, str] = {}
    for key, outline in outlines.items():
        group, pattern = loading.apply_converters(key, converters)
        if pattern is None:
            plain[id(outline)] = key
        else:
            groups.setdefault(group, []).append(key)
    renamed = {plain[id(tensor)]: name for name, tensor in saved.items() if id(tensor) in plain}
    # Two keys that transformers would save under one name must not cost one of them.
    renamed = {key: renamed.get(key, key) for key in plain.values()}
    return renamed, list(groups.values()), sorted(name for name, tensor in saved.items() if id(tensor) not in plain)


def describe_conversion(module: Any) -> dict[str, Any]:
    """What `conversion_from` needs, as JSON."""
    stock = next(kind for kind in type(module).__mro__ if kind.__module__.startswith("transformers."))
    config = {**module.config.to_diff_dict(), "model_type": module.config.model_type}
    return {"class": stock.__name__, "config": config, "used": [_patterns(each) for each in _used(module)]}


def conversion_from(description: Mapping[str, Any]) -> Convert:
    """The conversion that `save_pretrained` makes."""
    return partial(loading.revert_weight_conversion, outline_from(description))


def outline_from(description: Mapping[str, Any]) -> Any:
    """The described model on the meta device. Only transformers' own classes are looked up."""
    kind = getattr(transformers, description["class"])
    if not issubclass(kind, transformers.PreTrainedModel):
        raise TypeError(f"{description['class']} is not a transformers model")
    settings = copy.deepcopy(description["config"])
    config = transformers.CONFIG_MAPPING[settings["model_type"]].from_dict(settings)
    with torch.device("meta"), torch.random.fork_rng(devices=[]), without_hub_kernels():
        module = kind._from_config(config, attn_implementation="eager", experts_implementation="eager")
    known = get_model_conversion_mapping(module)
    module._weight_conversions = [each for each in known if _patterns(each) in description["used"]]
    return module


def own_names(module: Any, stored: Mapping[str, Stored]) -> dict[str, Stored]:
    """The tensors of a file under the model's `state_dict` keys, as `from_pretrained` would convert them."""
    conversions, state = get_model_conversion_mapping(module), module.state_dict(keep_vars=True)
    renamings = [each for each in conversions if isinstance(each, loading.WeightRenaming)]
    converters = _converters(conversions)
    result: dict[str, Stored] = {}
    groups: dict[str, dict[str, str]] = {}
    for name in sorted(stored, key=loading.dot_natural_key):
        key, pattern = loading.rename_source_key(name, renamings, converters, module.base_model_prefix, state)
        if key not in state or key in result:
            result[name] = stored[name]
        elif pattern is None:
            result[key] = stored[name]
        else:
            groups.setdefault(key, {})[name] = pattern

    def convert(key: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        patterns = groups[key]
        converter = copy.deepcopy(next(each for each in converters if {*patterns.values()} <= {*each.source_patterns}))
        for name, tensor in tensors.items():
            converter.add_tensor(key, name, patterns[name], tensor)
        made = converter.convert(key, model=module, config=module.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}

    for key, names in groups.items():
        result |= converted({name: stored[name] for name in names}, partial(convert, key), hold=False)
    return result


def converted(group: Mapping[str, Stored], convert: Convert, *, hold: bool) -> dict[str, Stored]:
    """What a group becomes. With `hold`, it is converted once, and each result stays in memory until it is read."""
    waiting: dict[str, Tensor] = {}

    def read(name: str) -> Tensor:
        made = waiting if name in waiting else convert({key: each.read() for key, each in group.items()})
        if hold and made is not waiting:
            waiting.update(made)
        return (waiting.pop(name) if hold else made[name]).contiguous()

    outlines = convert({key: each.outline() for key, each in group.items()})
    return {name: Stored(tuple(each.shape), each.dtype, partial(read, name)) for name, each in outlines.items()}


def _used(module: Any) -> list[Any]:
    """A loaded model remembers the conversions that its files needed. Any other is saved with its family's."""
    if (used := getattr(module, "_weight_conversions", None)) is not None:
        return used
    known = get_model_conversion_mapping(module, add_legacy=False)
    return [each for each in known if not isinstance(each, loading.PrefixChange)]


def _converters(conversions: list[Any]) -> list[Any]:
    return [each for each in conversions if isinstance(each, loading.WeightConverter)]


def _patterns(conversion: Any) -> list[list[str]]:
    return [list(conversion.source_patterns), list(conversion.target_patterns)]
