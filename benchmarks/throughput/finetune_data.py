"""Fine-tuning samples as a user would give them: rows of many lengths with masked prompts, and a collate that pads."""

import math
import random
from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from benchmarks.throughput.workloads import Cell, tokens

IGNORED = -100
SIGMA = 0.7  # of the lengths' logarithms
SHORTEST, LONGEST_OVER_MEDIAN = 4, 6
PROMPT_SHARES = (0.3, 0.8)

Row = dict[str, torch.Tensor]


def row(vocabulary: int, median: int, sample: int) -> Row:
    draws = random.Random(sample)
    length = min(max(round(draws.lognormvariate(math.log(median), SIGMA)), SHORTEST), LONGEST_OVER_MEDIAN * median)
    ids, prompt = tokens(vocabulary, length, sample), round(length * draws.uniform(*PROMPT_SHARES))
    labels = ids.masked_fill(torch.arange(length) < prompt, IGNORED)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels}


def dataset(vocabulary: int, sequence: int, samples: int) -> list[Row]:
    return [row(vocabulary, sequence, sample) for sample in range(samples)]


def rows_by_step(cell: Cell, steps: int) -> list[list[Row]]:
    return split(dataset(cell.model["vocab_size"], cell.sequence, steps * cell.samples), cell.samples)


def split(rows: list[Row], size: int) -> list[list[Row]]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def pad(rows: Sequence[Row]) -> Row:
    """On the right, to the longest row."""
    fillers = {"input_ids": 0, "attention_mask": 0, "labels": IGNORED}
    return {key: pad_sequence([row[key] for row in rows], True, filler) for key, filler in fillers.items()}


def length(row: Row) -> int:
    return len(row["input_ids"])


def counted(rows: Sequence[Row]) -> int:
    """The positions that the loss counts. A row's first label is always masked, so shifting loses none."""
    return sum(int((row["labels"] != IGNORED).sum()) for row in rows)
