"""Brings the replicas' buffers together after a step, so that a checkpoint of one replica holds all the state.

A norm's update is `new = decay * old + addition`, and the addition does not depend on the old value. So each replica
runs its own microbatches, notes what each added, and all then sum the additions, each decayed by the microbatches
that follow it in the step. Any other buffer that changes becomes replica 0's.
"""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch.nn import functional

from pipetrain.distributed.groups import Group
from pipetrain.ir.program import ParamSpec, Statistic


class Sharing(Protocol):
    """What surrounds a training step in a run with several replicas."""

    def begin(self) -> None: ...

    def share(self, microbatches: int) -> None: ...


class SharedBuffers:
    """The changing buffers of one rank, in a run with several replicas."""

    def __init__(self, tensors: Mapping[str, torch.Tensor], specs: Mapping[str, ParamSpec], replicas: Group) -> None:
        self._replicas = replicas
        self._others = [tensor for name, tensor in tensors.items() if not specs[name].statistic]
        by_stage: dict[int, dict[str, tuple[torch.Tensor, Statistic]]] = {}
        for name, tensor in tensors.items():
            if statistic := specs[name].statistic:
                by_stage.setdefault(specs[name].stages[0], {})[name] = tensor, statistic
        self._stages = {stage: _Statistics(members) for stage, members in by_stage.items()}

    def begin(self) -> None:
        for statistics in self._stages.values():
            statistics.begin()

    def note(self, stage: int, index: int, updates: Mapping[str, Statistic]) -> None:
        """After the forward job of the step's microbatch `index`. Evaluation changes no buffer."""
        if stage in self._stages and updates:
            self._stages[stage].note(index, updates)

    def share(self, microbatches: int) -> None:
        """Collective. It follows the last job of a step of at most `microbatches`, when no message is under way."""
        for statistics in self._stages.values():
            statistics.merge(self._replicas, microbatches)
        if self._others:
            parts = [tensor.view(-1).view(torch.uint8) for tensor in self._others]
            flat = torch.cat(parts)
            self._replicas.broadcast(flat)()
            for part, received in zip(parts, flat.split([len(part) for part in parts])):
                part.copy_(received)


class _Statistics:
    """One stage's running statistics and counters, laid end to end."""

    def __init__(self, members: Mapping[str, tuple[torch.Tensor, Statistic]]) -> None:
        self._names = list(members)
        self._tensors = [tensor.view(-1) for tensor, _ in members.values()]
        self._sizes = [len(tensor) for tensor in self._tensors]
        self._device, sizes = self._tensors[0].device, torch.tensor(self._sizes)
        starts = dict(zip(members, (sizes.cumsum(0) - sizes).tolist()))
        counters = torch.tensor([starts.get(statistic.counter or "", -1) for _, statistic in members.values()])
        # For each element: which buffer it is part of, and where its counter is if it is a cumulative average.
        self._owners = torch.repeat_interleave(sizes).to(self._device)
        self._counters = counters.to(self._device)[self._owners]
        self._values: list[torch.Tensor] = []  # at the step's start, and after each microbatch
        self._decays: dict[int, list[float]] = {}  # by the microbatch's index in the step

    def begin(self) -> None:
        self._values, self._decays = [self._read()], {}

    def note(self, index: int, updates: Mapping[str, Statistic]) -> None:
        self._values.append(self._read())
        self._decays[index] = [updates[name].decay if name in updates else 1.0 for name in self._names]

    def merge(self, replicas: Group, microbatches: int) -> None:
        # Summed as differences from 1, so that a microbatch that no replica ran decays nothing.
        decays = torch.zeros(microbatches + 1, len(self._names), dtype=torch.float64)
        for index, row in self._decays.items():
            decays[index] = torch.tensor(row, dtype=torch.float64) - 1
        decays = _sum(decays.to(self._device), replicas) + 1
        from_here_on = decays.flip(0).cumprod(0).flip(0)
        added = torch.zeros_like(self._values[0])
        for index, old, new in zip(self._decays, self._values, self._values[1:]):
            added += (new - decays[index][self._owners] * old) * from_here_on[index + 1][self._owners]
        merged = from_here_on[0][self._owners] * self._values[0] + _sum(added, replicas)
        counts = self._counts(merged)
        merged = torch.where(counts == 0, torch.cat(self._tensors), merged / counts)  # an average of nothing stays
        for tensor, part in zip(self._tensors, merged.split(self._sizes)):
            tensor.copy_(part)

    def _read(self) -> torch.Tensor:
        """A cumulative average is read as its sum, to which microbatches simply add."""
        flat = torch.cat([tensor if tensor.is_floating_point() else tensor.double() for tensor in self._tensors])
        return flat.double() * self._counts(flat)

    def _counts(self, flat: torch.Tensor) -> torch.Tensor:
        return torch.where(self._counters < 0, 1, flat[self._counters])


def _sum(tensor: torch.Tensor, replicas: Group) -> torch.Tensor:
    flat = functional.pad(tensor.flatten(), (0, -tensor.numel() % len(replicas.ranks)))
    replicas.all_reduce(flat)()
    return flat[: tensor.numel()].view_as(tensor)
