"""All that a source of data is given."""

import datetime
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pipetrain.config.data_sources import as_list
from pipetrain.config.schema import DataConfig, LossConfig, ModelConfig
from pipetrain.data.model_name import resolve_name, stored_config

VERSION = 4  # the only other is 1, of release 0.1.0


@dataclass(frozen=True)
class DataRules:
    """How files become samples. A checkpoint records this, so that a resumed run keeps its samples."""

    version: int = VERSION
    day: datetime.date = field(default_factory=datetime.date.today)  # for a chat template that prints the date
    old_seq_len: int = 128  # what a run of version 1 cut its samples at


@dataclass(frozen=True)
class SourceContext:
    """The three functions may build the model, so a source calls them only when it needs their answer."""

    data: DataConfig
    model: ModelConfig = field(default_factory=ModelConfig)
    loss: LossConfig = field(default_factory=LossConfig)
    seed: int = 0
    rules: DataRules = field(default_factory=DataRules)
    positions: Callable[[], int | None] = lambda: None  # the longest sequence that the model takes
    pretrained: Callable[[], tuple[str, ...]] = tuple  # where the models inside a `model._target_` were loaded from
    built_config: Callable[[], dict[str, Any]] = dict  # of a transformers model that a `model._target_` returns
    command: Literal["train", "eval", "predict"] = "train"  # the last two read only the evaluation samples
    class_names: tuple[str, ...] | None = None  # of the weights that those two use, if not the named model's
    keeps_all: bool = False  # the files being read are those to predict on, so each record must give one sample
    # The rest is for one of `data.sources`, whose path is in `data.path`.
    key: str = "data.path"
    reads_eval_path: bool = True
    # Given a name and this source's part of what all must have in common, such as classes, it returns everyone's.
    pooled: Callable[[str, Any], list[Any]] = lambda name, own: [own]

    @property
    def paths(self) -> list[str]:
        """The files, folders and globs of `data.path`."""
        return as_list(self.data.path)

    @property
    def eval_paths(self) -> list[str]:
        return as_list(self.data.eval_path or None)

    @property
    def source(self) -> str:
        return ", ".join(self.paths or self.eval_paths)

    @property
    def only_evaluates(self) -> bool:
        """There are no training files, so those of `data.eval_path` take their place."""
        return self.command != "train" and bool(self.eval_paths) and not (self.paths or self.data.sources)

    @property
    def stores_records(self) -> bool:
        """Whether a source should give `Data.eval_record`."""
        return self.command == "predict"

    def of_eval_files(self) -> "SourceContext":
        """What training held out of `data.path` stays as it was, but `predict` takes all of `data.eval_path`."""
        return replace(self, keeps_all=self.command == "predict" and bool(self.eval_paths))

    def readers(self, parts: Sequence[list[Path]]) -> list[tuple["SourceContext", list[Path]]]:
        """Each of `Splits.parts`, after the context to read it in."""
        return [(self.of_eval_files() if at or self.only_evaluates else self, paths) for at, paths in enumerate(parts)]

    @property
    def all_read(self) -> str:
        """For a count that includes the evaluation files."""
        return ", ".join(dict.fromkeys(self.paths + self.eval_paths * self.reads_eval_path))

    @cached_property
    def max_tokens(self) -> int | None:
        """The most tokens in a sample."""
        return self.data.seq_len or self.positions()

    def name_limit(self) -> str:
        return f"data.seq_len={self.max_tokens}" if self.data.seq_len else f"the model's {self.max_tokens} positions"

    def model_settings(self) -> dict[str, Any]:
        """The named model's config.json under `model.config`, or the config of the model that a builder returns."""
        if self.model.kind != "hf":
            return self.built_config()
        return (stored_config(resolve_name(self.model).base) if self.model.name else {}) | self.model.config

    def reading_settings(self) -> list[Any]:
        """Those that decide what text comes out of the files, for a cache key."""
        data = self.data
        return [data.kind, data.encoding, data.columns, repr(data.template), self.rules.version, self.keeps_all]
