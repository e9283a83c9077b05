"""Which of a checkpoint's tensors go into a weight file, and under which names."""

from collections.abc import Container, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from torch import Tensor, nn

from pipetrain.models.hf.modules import is_transformers, unsaved_keys
from pipetrain.models.weights import Stored
from pipetrain.utils.run_folder import notice

Tensors = Mapping[str, Stored]  # by the names of `named_parameters()` and `named_buffers()`
T = TypeVar("T")


def within(state: Mapping[str, T], path: str) -> dict[str, T]:
    """The state of the submodule whose keys begin with `path`."""
    return {key.removeprefix(path): value for key, value in state.items() if key.startswith(path)}


@dataclass
class WeightFile:
    """Holds only JSON values, so that a checkpoint can keep it."""

    names: dict[str, str]  # the name in the file -> the tensor's name
    tied: dict[str, str] = field(default_factory=dict)  # a key that is left out -> the one that stands for it
    groups: list[dict[str, str]] = field(default_factory=list)  # converted together: `state_dict` key -> tensor's name
    conversion: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of_state(cls, state: Mapping[str, str], restored: Container[str] | None = None) -> "WeightFile":
        """Under the keys of `state`. Of a tensor's keys it leaves out the `restored`, or else all but the first."""
        aliases: dict[str, list[str]] = {}
        for key, name in state.items():
            aliases.setdefault(name, []).append(key)
        file = cls({})
        for name, keys in aliases.items():
            stored = [key for key in keys if restored is not None and key not in restored] or keys[:1]
            file.names |= dict.fromkeys(stored, name)
            file.tied |= {key: stored[0] for key in keys if key not in stored}
        return file

    @classmethod
    def of(
        cls, module: nn.Module, state: Mapping[str, Tensor], names: Mapping[int, str], *, restores_ties: bool = True
    ) -> "WeightFile":
        """The file for `module`, whose `state_dict` is `state`. `names` has each tensor's name by its id."""
        unsaved = unsaved_keys(module)
        named = {key: names[id(tensor)] for key, tensor in state.items() if key not in unsaved}
        if not is_transformers(module):
            return cls.of_state(named)
        # from_pretrained restores only the ties that its config declares; any other needs a copy under each name.
        plain = cls.of_state(named, getattr(module, "all_tied_weights_keys", {}) if restores_ties else {})
        sources, tied = plain.names, plain.tied

        from pipetrain.models.hf import tensor_conversion

        renamed, groups, results = tensor_conversion.saved_names(module, {key: state[key] for key in sources})
        return cls(
            {name: sources[key] for key, name in renamed.items()},
            {alias: renamed.get(key, key) for alias, key in tied.items()},
            [{key: sources[key] for key in group} for group in groups],
            {**tensor_conversion.describe_conversion(module), "results": results} if groups else {},
        )

    def parts(self, tensors: Tensors) -> list[tuple[list[str], dict[str, Stored]]]:
        """The contents, as lists of tensors' names with what each list becomes in the file."""
        parts = [([name], {key: tensors[name]}) for key, name in self.names.items()]
        groups = [{key: tensors[name] for key, name in group.items()} for group in self.groups]
        made = self._converted(groups) if groups else []
        return parts + [(list(group.values()), each) for group, each in zip(self.groups, made, strict=True)]

    def _converted(self, groups: list[dict[str, Stored]]) -> list[dict[str, Stored]]:
        try:
            from pipetrain.models.hf import tensor_conversion

            convert = tensor_conversion.conversion_from(self.conversion)
            made = [tensor_conversion.converted(group, convert, hold=True) for group in groups]
            if sorted(key for each in made for key in each) == self.conversion["results"]:
                return made
            reason = "it gives other names"
        except Exception as error:  # another version of transformers, or conversions that the builder registered
            reason = f"{type(error).__name__}: {error}"
        notice(
            f"{next(iter(groups[0]))} and its like keep their state_dict names, which from_pretrained also reads, "
            f"because this transformers cannot repeat the model's conversion ({reason})."
        )
        return groups
