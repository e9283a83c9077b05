"""What a model may need to know about its data before it is built."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DataInfo:
    vocab_size: int | None = None
    pad_token_id: int | None = None
    class_names: tuple[str, ...] | None = None
    end_token_ids: tuple[int, ...] = ()  # what the model is trained to write when it is done
    target_names: tuple[str, ...] | None = None  # of the numbers that a regression predicts
