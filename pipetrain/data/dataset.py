"""What every source of data gives to the trainer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from pipetrain.data.info import DataInfo
from pipetrain.data.streams.stream import Stream
from pipetrain.utils.errors import RefusedError

Batch = dict[str, Any]
IGNORED = -100  # the label that cross-entropy leaves out


class Dataset(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Subset:
    dataset: Dataset
    indices: range | np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[int(self.indices[index])]


@dataclass(frozen=True)
class Extent:
    """The most that some tokens ask of a model."""

    source: str
    max_id: int
    longest: int


@dataclass(eq=False)
class Data:
    train: Dataset  # or a `Stream`, as `eval` may be, which has no length and no index
    eval: Dataset | None
    collate: Callable[[list[Any]], Any]
    notes: list[str] = field(default_factory=list)
    info: DataInfo = field(default_factory=DataInfo)
    extent: Extent | None = None  # None when the tokens are not known in advance
    save: Callable[[Path], None] | None = None
    thread_safe: bool = False  # loading and collating draw no random numbers, so a thread can do them
    digest: str | None = None  # of the training samples; None when only loading them would tell
    longest: tuple[int, ...] = ()  # the training samples that make the largest microbatch, where sizes differ
    unusual: tuple[int, ...] = ()  # the training samples of a microbatch that no graph has held
    may_group: bool = False  # planning has shown that grouping by length cannot change the result
    # For `predict`: what an evaluation sample was made of, by its index, in JSON values.
    eval_record: Callable[[int], dict[str, Any]] | None = None
    limits: tuple[int | None, int | None] = (None, None)

    @property
    def has_eval(self) -> bool:
        return isinstance(self.eval, Stream) or (self.eval is not None and len(self.eval) > 0)

    def check_fits(self, vocab_size: int | None, max_length: int | None) -> None:
        """Refuse tokens that the model cannot take: now if they are known, else as they are loaded."""
        self.limits = (vocab_size, max_length)
        if self.extent is not None:
            self.check_extent(self.extent)

    def check_extent(self, extent: Extent) -> None:
        vocab_size, max_length = self.limits
        if vocab_size is not None and extent.max_id >= vocab_size:
            raise RefusedError(
                f"Token id {extent.max_id} in {extent.source} is beyond the model's vocabulary of {vocab_size}. "
                "Use the model's own tokenizer, or a model with a larger vocab_size."
            )
        if max_length is not None and extent.longest > max_length:
            advice = f"Set data.seq_len={max_length} or less." if self.extent else "Shorten the samples."
            raise RefusedError(
                f"A sequence of {extent.longest} tokens from {extent.source} is longer than the {max_length} "
                f"positions that the model allows. {advice}"
            )

    def save_tokenizer(self, folder: Path | str) -> None:
        """Write the tokenizer or image processor, if there is one, where transformers finds it."""
        if self.save is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            self.save(Path(folder))
