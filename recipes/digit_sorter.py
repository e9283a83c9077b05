"""A model that learns to sort digits, for own_model.yaml. It is plain PyTorch and knows nothing of pipetrain."""

import random

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

PAD = 10
LONGEST = 12


class Sorter(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.digits = nn.Embedding(PAD + 1, width)
        self.positions = nn.Embedding(LONGEST, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 10))

    def forward(self, digits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """The arguments are the batch's keys, and the result is the loss."""
        hidden = self.digits(digits) + self.positions(torch.arange(digits.shape[1], device=digits.device))
        for block in self.blocks:
            hidden = block(hidden, src_key_padding_mask=digits == PAD)
        return functional.cross_entropy(self.head(hidden).flatten(0, 1), labels.flatten())


def make_rows(count: int, seed: int) -> list[list[int]]:
    """Anything with a length and an index is a dataset."""
    draw = random.Random(seed)
    return [draw.choices(range(10), k=draw.randint(4, LONGEST)) for _ in range(count)]


def pad_batch(rows: list[list[int]]) -> dict[str, torch.Tensor]:
    """Each microbatch is padded to its own longest row. Cross-entropy leaves out the label -100."""
    digits = [torch.tensor(row) for row in rows]
    return {
        "digits": pad_sequence(digits, batch_first=True, padding_value=PAD),
        "labels": pad_sequence([row.sort().values for row in digits], batch_first=True, padding_value=-100),
    }
