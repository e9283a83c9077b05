"""Names an optimizer's state for checkpoints, in the same way whatever the engine and the mesh."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from pipetrain.checkpoint.reader import EVALUATION_PREFIX, Checkpoint
from pipetrain.config.record import differences
from pipetrain.config.typed import leaves
from pipetrain.ir.shard import Shard, Shards
from pipetrain.optim.nested import Path, UnsavableError, decode, encode, tensors_by_path
from pipetrain.optim.settings import OptimizerSettings
from pipetrain.optim.updater import State, Updater, has_eval_mode
from pipetrain.runtime.param_store import ParamStore
from pipetrain.utils.errors import RefusedError, RunError

_PREFIX = "optimizer/"
_STRUCTURE = ":json"  # a parameter's whole state as UTF-8 bytes, with the keys of its tensors in their places
_STATE = (0, "own", "state")
_GROUPS = "train.groups"
_UNDO = "Undo it, or export the checkpoint and name its weights in train.init_from, with another run folder."
_FORMAT_1_NUMBERS = {"int": int, "float": float, "bool": bool}


class StateShard(NamedTuple):
    """What one rank updates of a parameter."""

    updater: Updater
    start: int
    saves: bool


StateShards = Mapping[str, StateShard]  # by parameter


def describe(path: Path) -> str:
    """The name of a value in a `State`. What is in the outer optimizer's `state` goes by its own key."""
    place, *keys = path
    return "/".join(map(str, keys if place == _STATE and keys else [".".join(map(str, place)), *keys]))


def unsavable(config: OptimizerSettings, error: UnsavableError) -> str:
    return (
        f"{config.name} keeps a {error} in its state, at {describe(error.path)!r}. A checkpoint "
        "holds dense tensors, numbers, text and None, in lists, tuples and dicts, so the run could not be saved."
    )


class OptimizerState:
    """`make_sample` gives a group's optimizer after a step on small tensors, which shows what state it keeps."""

    def __init__(
        self, config: OptimizerSettings, store: ParamStore, pieces: StateShards, make_sample: Callable[[int], Updater]
    ) -> None:
        self._config, self._store, self._pieces, self._make_sample = config, store, pieces, make_sample
        self._updaters = list(dict.fromkeys(piece.updater for piece in pieces.values()))
        follows: dict[Path, bool] = {}
        for sample in map(make_sample, range(len(config.groups))):
            for name, state in sample.state().items():
                for path, tensor in tensors_by_path(state):
                    follows[path] = follows.get(path, False) or tensor.shape == sample.weights[name].shape
        # Such as a step count, which has the shape of a scalar parameter only by chance.
        self._fixed = {path for path in follows if not follows[path]}

    def shards(self) -> Shards:
        shards = []
        for updater in self._updaters:
            names = [name for name in updater.parameters if self._pieces[name].saves]
            if names and has_eval_mode(updater.optimizer):
                with updater.evaluating():
                    for name in names:
                        shard = self._shard(name, updater.weights[name].to("cpu", copy=True))
                        shards.append((EVALUATION_PREFIX + self._store.whole_name(name), shard))
            states = updater.state()
            for name in filter(states.get, names):
                shards += self._shards_of(name, states[name]).items()
        return shards

    def _key(self, name: str, entry: str) -> str:
        return f"{_PREFIX}{self._store.whole_name(name)}/{entry}"

    def _shard(self, name: str, tensor: torch.Tensor) -> Shard:
        return self._store.shard(name, tensor.contiguous(), self._pieces[name].start)

    def _shards_of(self, name: str, state: State) -> dict[str, Shard]:
        weights, shards = self._pieces[name].updater.weights[name], {}
        # The parameter's first piece saves what all its pieces have alike, such as the step count.
        is_first = not (self._pieces[name].start or any(self._shard(name, weights).offsets))
        keys: set[str] = set()

        def keep(path: Path, tensor: torch.Tensor) -> dict[str, Any]:
            key, elementwise = describe(path), tensor.shape == weights.shape and path not in self._fixed
            while key in keys:  # as 1 and "1" would
                key += "'"
            keys.add(key)
            if elementwise:
                shards[key] = self._shard(name, tensor)
            elif is_first:
                shards[key] = Shard.whole(tensor.contiguous())
            # A matmul rounds otherwise when its operand lies otherwise in memory.
            order = None if tensor.is_contiguous() else tensor.dim_order()
            return {"key": key, "elementwise": elementwise, "order": order}

        try:
            structure = json.dumps(encode(state, keep)).encode()
        except UnsavableError as error:
            raise RunError(unsavable(self._config, error)) from None
        if is_first:
            shards[_STRUCTURE] = Shard.whole(torch.frombuffer(bytearray(structure), dtype=torch.uint8))
        return {self._key(name, key): shard for key, shard in shards.items()}

    def load(self, checkpoint: Checkpoint, settings: Mapping[str, Any]) -> None:
        entries: dict[str, list[str]] = {}
        for key in checkpoint.tensors:
            name, _, entry = key.removeprefix(_PREFIX).rpartition("/")
            if key.startswith(_PREFIX):
                entries.setdefault(name, []).append(entry)
        states = {
            name: self._read(checkpoint, name) if _STRUCTURE in found else self._read_format_1(checkpoint, name, found)
            for name in self._pieces
            if (found := entries.get(self._store.whole_name(name)))
        }
        self._check_regrouping(checkpoint, settings, states)
        for group in range(len(self._config.groups)):
            own = {name: state for name, state in states.items() if self._config.group_of(name) == group}
            self._check_complete(checkpoint, settings, own, group)
        for name, state in states.items():
            self._pieces[name].updater.restore({name: state})

    def _read(self, checkpoint: Checkpoint, name: str) -> State:
        structure = json.loads(checkpoint.read(self._key(name, _STRUCTURE)).numpy().tobytes())
        return decode(structure, lambda stored: self._read_tensor(checkpoint, name, **stored))

    def _read_format_1(self, checkpoint: Checkpoint, name: str, entries: list[str]) -> State:
        """It has a tensor for each entry: `@key` for one of the group's, and `key:int` for a Python number."""
        state: State = {}
        for entry in entries:
            (key, _, kind), stored = entry.partition(":"), checkpoint.tensors[self._key(name, entry)]
            is_shared = key.startswith("@")
            is_fixed = kind or is_shared or (_STATE, key) in self._fixed
            elementwise = not is_fixed and stored.shape == self._store.param_specs[name].shape
            tensor = self._read_tensor(checkpoint, name, entry, elementwise)
            value = _FORMAT_1_NUMBERS[kind](tensor) if kind else tensor
            if is_shared:
                state[0, "group", key[1:]] = value
            else:
                state.setdefault(_STATE, {})[key] = value
        return state

    def _read_tensor(
        self, checkpoint: Checkpoint, name: str, key: str, elementwise: bool, order: list[int] | None = None
    ) -> torch.Tensor:
        updater, stored = self._pieces[name].updater, self._key(name, key)
        if elementwise:
            tensor = torch.zeros_like(updater.weights[name], dtype=checkpoint.tensors[stored].dtype)
            checkpoint.load([(stored, self._shard(name, tensor))])
        else:
            defaults = getattr(updater.optimizer, "defaults", {})
            on_device = key != "step" or defaults.get("fused") or defaults.get("capturable")
            tensor = checkpoint.read(stored).to(updater.weights[name].device if on_device else "cpu")
        if order and len(order) == tensor.dim():
            return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)
        return tensor

    def _check_regrouping(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], states: Mapping[str, State]
    ) -> None:
        before, now = (
            [glob for glob in leaves(each.get(_GROUPS, [])) if "match" in glob[0]]
            for each in (checkpoint.index.settings, settings)
        )
        kept = {key for state in states.values() for _, kind, key in state if kind in ("group", "rate")}
        if kept and before != now:
            raise RefusedError(
                f"{_GROUPS}: {self._config.name} keeps {', '.join(sorted(kept))} for each group, and {checkpoint.path} "
                f"has other groups. {_UNDO}"
            )

    def _check_complete(
        self, checkpoint: Checkpoint, settings: Mapping[str, Any], states: Mapping[str, State], group: int
    ) -> None:
        """New settings may need state that the old ones did not. Some optimizers then make it, and some fail."""
        keys = [key for key, _, _ in differences(checkpoint.index.settings, settings)]
        changed = [key for key in keys if key.startswith(("optim.", _GROUPS)) and key not in ("optim.kind", "optim.lr")]
        sample = self._make_sample(group)
        samples = sample.state()
        needed = set.intersection(*map(_entries, samples.values()))
        missing = {entry for state in states.values() for entry in needed - _entries(state) if state.get(entry[0])}
        if not (changed and missing):
            return
        for state in samples.values():
            for place, key in missing:
                del state[place][key]
        try:
            sample.step({name: torch.ones_like(at) for name, at in sample.weights.items()}, 1.0, 1.0)
        except Exception as error:
            raise RefusedError(
                f"{', '.join(changed)}: after this change {self._config.name} needs the state "
                f"{', '.join(sorted(map(describe, missing)))}, which {checkpoint.path} lacks. {_UNDO}"
            ) from error


def _entries(state: State) -> set[Path]:
    return {(place, key) for place, own in state.items() if place[1] == "own" and isinstance(own, dict) for key in own}
