"""Cutting a Llama or a GPT-2 by hand, as both pipeline peers need."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import nn


class Parts(NamedTuple):
    table: nn.Embedding
    positions: list[nn.Module]  # GPT-2's position table, as a layer
    blocks: list[nn.Module]  # each tensor -> tensor
    norm: nn.Module
    head: nn.Linear

    @property
    def tied(self) -> bool:
        return self.table.weight is self.head.weight


class AddPositions(nn.Module):
    def __init__(self, table: nn.Embedding) -> None:
        super().__init__()
        self.table = table

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden + self.table.weight[: hidden.shape[1]]


class RotaryBlock(nn.Module):
    """Given no mask, attention is causal. The angles are the same for every microbatch, and are worked out once."""

    def __init__(self, block: nn.Module, angles: tuple[torch.Tensor, torch.Tensor]) -> None:
        super().__init__()
        self.block, self.angles = block, angles

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.block(hidden, position_embeddings=self.angles)


def take_apart(model: Any, sequence: int) -> Parts:
    body = model.base_model
    if model.config.model_type == "gpt2":
        return Parts(body.wte, [AddPositions(body.wpe)], list(body.h), body.ln_f, model.lm_head)
    angles = body.rotary_emb(torch.empty(0), torch.arange(sequence)[None])
    return Parts(body.embed_tokens, [], [RotaryBlock(block, angles) for block in body.layers], body.norm, model.lm_head)


def balanced_edges(parts: Parts, owners: Sequence[int]) -> list[int]:
    """The block at which each stage begins, and the end: matmul work is evened out by rank, then by stage."""
    count = len(parts.blocks)
    head = parts.head.weight.numel() / sum(weight.numel() for weight in parts.blocks[0].parameters())

    def imbalance(edges: list[int]) -> tuple[float, float]:
        work: list[float] = [end - start for start, end in itertools.pairwise(edges)]
        work[-1] += head
        by_rank = [sum(stage for stage, owner in zip(work, owners) if owner == rank) for rank in set(owners)]
        return max(by_rank), sum(stage**2 for stage in work)

    return min(([0, *cuts, count] for cuts in itertools.combinations(range(count + 1), len(owners) - 1)), key=imbalance)


class Stage(nn.Sequential):
    bf16 = False

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            return super().forward(value)


def cut(parts: Parts, owners: Sequence[int], bf16: bool) -> list[Stage]:
    layers = [parts.blocks[start:end] for start, end in itertools.pairwise(balanced_edges(parts, owners))]
    layers[0] = [parts.table, *parts.positions, *layers[0]]
    layers[-1] = [*layers[-1], parts.norm, parts.head]
    stages = [Stage(*stage) for stage in layers]
    for stage in stages:
        stage.bf16 = bf16
    return stages
