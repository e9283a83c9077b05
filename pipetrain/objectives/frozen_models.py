"""Builds the frozen models that an objective function names in `frozen_models`, such as a teacher or a reference."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from pipetrain.config.schema import Config, DataConfig, ModelConfig, Target, TrainConfig
from pipetrain.data import Data
from pipetrain.data.info import DataInfo
from pipetrain.data.tokenizers.choice import known_tokenizer
from pipetrain.data.tokenizers.tokenizer import Pretrained
from pipetrain.models import Model, build_model, build_whole
from pipetrain.models.hf.modules import is_peft, locate
from pipetrain.models.lora import starts_as_base
from pipetrain.models.module_tensors import named_tensors
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some

Wanted = Mapping[str, str | Target | None]  # a hub name or folder, a builder, or None for the starting weights


def wanted_by(function: Callable[..., Any]) -> Wanted:
    wanted = getattr(function, "frozen_models", {})
    is_valid = isinstance(wanted, Mapping) and all(
        str(name).isidentifier() and (isinstance(at, str | None) or (isinstance(at, Mapping) and "_target_" in at))
        for name, at in wanted.items()
    )
    if not is_valid:
        raise RefusedError(
            f"The objective's frozen_models is {wanted!r:.100}. It must map each argument's name to a hub name, a "
            "folder, a `_target_`, or None for the starting weights."
        )
    return wanted


def add_frozen_models(model: Model, wanted: Wanted, config: Config, data: Data, *, download: bool) -> Model:
    """A plan needs no `download`, as a hub model's weights have the shapes that its config gives."""
    frozen: dict[str, Model] = {}
    for name, source in wanted.items():
        if taken := [key for key, _ in model.module.named_modules() if f"{key}.".startswith(f"{name}.")]:
            raise RefusedError(f"The objective's {name} has the name of the model's module {taken[0]}. Rename that.")
        if source is None:
            again = build_model(config.model, config.train, data.info)
            module, origins = _starting_copy(model.module, again.module, lambda tensor: tensor.data)
            sources = {key: model.sources[origins[tensor]] for key, tensor in _own(module, origins)}
            frozen[name] = replace(again, module=module, notes=[], sources=sources, files=model.files, is_copy=True)
        else:
            frozen[name] = _other_model(name, source, config, model, data, download)
    notes = [f"The {name}: {note}" for name, each in frozen.items() for note in each.notes]
    return replace(model, frozen=frozen, notes=[*model.notes, *notes]) if frozen else model


def whole_frozen_models(module: nn.Module, wanted: Wanted, config: Config, info: DataInfo) -> dict[str, nn.Module]:
    """Ordinary modules with the same weights, for a plain loop over `module`."""
    return {
        name: _starting_copy(module, build_whole(config.model, config.train, info), Tensor.clone)[0]
        if source is None
        else _freeze(build_whole(_settings(source, config), TrainConfig(seed=config.train.seed), _padding(info)))
        for name, source in wanted.items()
    }


def _starting_copy(
    model: nn.Module, again: Any, take: Callable[[Tensor], Tensor]
) -> tuple[nn.Module, dict[Tensor, str]]:
    """Turns a second build into the model as it starts. Frozen parameters are shared, and new adapters left out.

    The result also has, for each tensor that is not shared, its name in the model.
    """
    names = {tensor: name for name, tensor in named_tensors(model).items()}
    ours = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    origins: dict[Tensor, str] = {}
    for prefix, member in again.named_modules():
        for table in (member._parameters, member._buffers):
            for attribute, tensor in [item for item in table.items() if item[1] is not None]:
                own = ours[f"{prefix}.{attribute}".lstrip(".")]
                if table is member._parameters and not own.requires_grad:
                    table[attribute] = own
                else:
                    tensor.data, origins[tensor] = take(own.detach()), names[own]
    return _freeze(again.unload() if is_peft(model) and starts_as_base(model) else again), origins


def _own(module: nn.Module, origins: Mapping[Tensor, str]) -> Iterator[tuple[str, Tensor]]:
    return ((name, tensor) for name, tensor in named_tensors(module).items() if tensor in origins)


def _freeze(module: nn.Module) -> nn.Module:
    module.requires_grad_(False).eval()
    return module


def _settings(source: str | Target, config: Config) -> ModelConfig:
    if not isinstance(source, str):
        return ModelConfig("custom", dict(source))
    settings = ModelConfig(name=source, task=config.model.task, trust_remote_code=config.model.trust_remote_code)
    if config.model.kind == "hf":
        return settings
    from pipetrain.models.hf.config import with_saved_task

    return with_saved_task(settings)  # a user's model has no model.task


def _padding(info: DataInfo) -> DataInfo:
    """Its vocabulary and classes are its own, and are only compared with the data's."""
    return DataInfo(pad_token_id=info.pad_token_id)


def _other_model(name: str, source: str | Target, config: Config, model: Model, data: Data, download: bool) -> Model:
    try:
        settings = _settings(source, config)
        if settings.name and not download:
            from pipetrain.models.hf.pretrained import has_local_weights

            settings = replace(settings, pretrained=has_local_weights(locate(settings.name)))
        other = build_model(settings, TrainConfig(seed=config.train.seed), _padding(data.info))
        if other.new_weights:
            raise RefusedError(f"its files have no weights for {some(other.new_weights)}, which would stay random.")
        _check_vocabulary(other, settings, config, model)
        _check_classes(other, data.info)
        limits = zip(data.limits, (other.vocab_size, other.max_length))
        data.check_fits(*(min(filter(None, both), default=None) for both in limits))
    except RefusedError as error:
        shown = source if isinstance(source, str) else source["_target_"]
        cause = str(error).replace(f"model.name={shown}", "it")  # which is not the key that names it
        raise RefusedError(f"The objective's {name}, {shown}, cannot be used: {cause}") from error
    _freeze(other.module)
    return other


def _check_vocabulary(other: Model, settings: ModelConfig, config: Config, model: Model) -> None:
    """Both read the same token ids."""
    advice = "Choose one with the model's vocabulary."
    if other.vocab_size and model.vocab_size and other.vocab_size != model.vocab_size:
        raise RefusedError(f"its vocabulary has {other.vocab_size:,} ids, the model's {model.vocab_size:,}. {advice}")
    theirs = known_tokenizer(DataConfig(), settings, other.pretrained[:1])
    ours = theirs and known_tokenizer(config.data, config.model, model.pretrained[:1])
    if isinstance(theirs, Pretrained) and isinstance(ours, Pretrained) and theirs.fingerprint != ours.fingerprint:
        words = ours.words(), theirs.words()
        for number in sorted(words[0].keys() & words[1].keys()):
            if (own := words[0][number]) and (their := words[1][number]) and own != their:
                raise RefusedError(f"in its vocabulary token {number} is {their!r}, in the model's {own!r}. {advice}")


def _check_classes(other: Model, info: DataInfo) -> None:
    theirs = [str(label) for _, label in sorted((getattr(other.hf_config, "id2label", None) or {}).items())]
    ours, folded = list(info.class_names or ()), [label.casefold() for label in theirs]
    if any(label.casefold() in folded and folded.index(label.casefold()) != at for at, label in enumerate(ours)):
        raise RefusedError(
            f"its classes are {some(theirs)}, in that order, and the data's {some(ours)}. Name the classes alike."
        )
