"""Which files and samples are trained on, and which are held out."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

import numpy as np

from pipetrain.data.dataset import Dataset, Subset
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.utils.errors import RefusedError
from pipetrain.utils.formatting import some

_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "eval", "evaluation", "dev", "devel"), "validation"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}
_FILLERS = {"", "of", "set", "data", "dataset", "split", "part", "shard"}
_DATA_SUFFIXES = {"", ".txt", ".raw", ".tokens", ".bin", ".npy", ".csv", ".tsv", ".tab"}
_DATA_SUFFIXES |= {".json", ".jsonl", ".ndjson", ".parquet", ".pq", ".arrow", ".feather"}
_DATA_SUFFIXES |= {".conll", ".conllu", ".iob", ".iob2", ".bio"}
_SCRIPT_SUFFIXES = {".py", ".ipynb", ".sh"}
_ABOUT_THE_DATA = re.compile(r"readme.*|licen[cs]e(-\w+)?|citation|dataset_(infos?|dict)|sample_?submission.*")


@dataclass(frozen=True)
class Splits:
    train: list[Path]
    eval: list[Path]

    @property
    def all(self) -> list[Path]:
        return self.train + self.eval

    @property
    def parts(self) -> list[list[Path]]:
        """The training files, then the evaluation files if there are any."""
        return [self.train, self.eval] if self.eval else [self.train]


def _words(name: str) -> list[str]:
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return [re.sub(r"(?<=.)(set|data)$", "", word) for word in re.findall(r"[^\W\d_]+", apart)]


def split_named(name: str) -> str | None:
    """train, validation or test, if that is a word of the name. The last counts: train_data/test_1 is a test file."""
    return next((_SPLITS[word] for word in reversed(_words(name)) if word in _SPLITS), None)


def is_split_name(name: str) -> bool:
    """Whether it names a split and nothing else, as test-00001-of-00004 does and test_of_time does not."""
    return split_named(name) is not None and not _rest(name)


def split_of_folder(name: PurePath) -> str | None:
    """The split that the nearest folder with a split's name gives to a file."""
    return next((split_named(part) for part in reversed(name.parent.parts) if is_split_name(part)), None)


def _rest(name: str) -> tuple[str, ...]:
    return tuple(word for word in _words(name) if word not in _SPLITS and word not in _FILLERS)


def sort_files(names: Mapping[Path, PurePath | None], stats: ReadStats, apart: Collection[Path] = ()) -> Splits:
    """`names` has each file's path below the folder or glob that found it, or None if the user named it outright.

    Files that are set `apart` for evaluation need no split in their names.
    """
    outright = [path for path, name in names.items() if name is None]
    stems = _data_stems({path: name for path, name in names.items() if name and not _is_about_the_data(name)})
    marks = _marks(stems)
    if not marks:
        return Splits(list(names), [])
    trained, held = _trained_and_held(marks)
    unnamed = [path for path in stems if path not in marks and path not in apart]
    if trained and held and unnamed:
        raise RefusedError(
            f"data.path has files to train on and files to hold out, such as {trained[0]} and {held[0]}, "
            f"but also {some(list(map(str, unnamed)))}, which may be either. Move those away, put 'train' in their "
            "names, or leave them out with globs, as in 'data.path=[DIR/train*,DIR/test*]'."
        )
    if trained and not unnamed:
        wanted = {*outright, *trained}
    else:
        wanted = {path for path in names if marks.get(path, "train") == "train" and not _is_about_the_data(path)}
    if not wanted:
        raise RefusedError(
            f"data.path has only files that are named as held out: {some(list(map(str, marks)))}. To train on them "
            "all the same, name each file in data.path."
        )
    for path in names.keys() - {*wanted, *held, *apart}:
        stats.add("test files left unused" if path in marks else "files skipped because they are in no split", path)
    return Splits([path for path in names if path in wanted], held)


def evaluation_files(names: Mapping[Path, PurePath | None], stats: ReadStats) -> list[Path]:
    """Those of a folder or glob in `data.eval_path`: all, unless some are named for training."""
    files = {path: name for path, name in names.items() if not (name and _is_about_the_data(name))}
    trained, held = _trained_and_held(_marks(_data_stems({path: name for path, name in files.items() if name})))
    held = held if trained and held else list(files)
    for path in sorted(names.keys() - set(held)):
        stats.add("files of data.eval_path left unused because of their names", path)
    return held


def _trained_and_held(marks: Mapping[Path, str]) -> tuple[list[Path], list[Path]]:
    by_split = {split: [path for path in marks if marks[path] == split] for split in ("train", "validation", "test")}
    return by_split["train"], by_split["validation"] or by_split["test"]


def _is_about_the_data(path: PurePath) -> bool:
    return bool(_ABOUT_THE_DATA.fullmatch(path.stem.lower()))


def _data_stems(names: Mapping[Path, PurePath]) -> dict[Path, str]:
    """The names without their suffixes, of the files that a data set can be made of, as train.py is not."""
    names = {path: name.with_suffix("") if name.suffix.lower() == ".gz" else name for path, name in names.items()}
    splits_of: dict[str, set[str | None]] = {}
    for name in names.values():
        splits_of.setdefault(name.suffix.lower(), set()).add(split_named(str(name)))
    # Any other kind of file is data if it comes only in splits, as train.de and test.de do.
    in_splits = {suffix for suffix, found in splits_of.items() if found > {"train"} and None not in found}
    suffixes = _DATA_SUFFIXES | (in_splits - _SCRIPT_SUFFIXES)
    has_train_folder = "train" in map(split_of_folder, names.values())
    stems = {}
    for path, name in names.items():
        if is_split_name(name.suffix):  # such as cooking.valid
            stems[path] = str(name)
        elif name.suffix.lower() in suffixes or (has_train_folder and split_of_folder(name)):
            stems[path] = str(name.with_suffix(""))
    return stems


def _marks(stems: Mapping[Path, str]) -> dict[Path, str]:
    """Each file's split. A book may be called The Test, so the word counts only where the folder bears it out."""
    named = {path: split for path, stem in stems.items() if (split := split_named(stem))}
    splits_of: dict[tuple[str, ...], set[str | None]] = {}
    for path, stem in stems.items():
        splits_of.setdefault(_rest(stem), set()).add(named.get(path))
    folders = {path: split for path, stem in stems.items() if (split := split_of_folder(PurePath(stem)))}
    for path in folders if len(set(folders.values())) > 1 else ():  # test/night_train.txt is a test file
        if len(splits_of[_rest(stems[path])]) == 1 and not is_split_name(PurePath(stems[path]).name):
            named[path] = folders[path]
    sure = {
        path: split
        for path, split in named.items()
        if len(splits_of[_rest(stems[path])]) > 1 or any(map(is_split_name, PurePath(stems[path]).parts))
    }
    is_data_set = "train" in sure.values() or (len(named) == len(stems) and "train" in named.values())
    return named if is_data_set else sure


def held_out(count: int, fraction: float) -> int:
    """How many of `count` samples are for evaluation: at least one if any was asked for, and never all."""
    return min(max(round(count * fraction), 1), count - 1) if fraction > 0 else 0


def describe_split(trained: int, held: int) -> str:
    return f"{trained:,} samples to train on, {held:,} held out for evaluation"


def is_split_note(note: str) -> bool:
    return bool(re.match(r"[\d,]+ samples to train on, ", note))


def hold_out(
    parts: Sequence[Dataset],
    fraction: float,
    notes: list[str],
    *,
    classes: np.ndarray | None = None,
    records: np.ndarray | None = None,
) -> tuple[Dataset, Dataset | None]:
    """The samples of the evaluation files if there are any. Otherwise the end of the samples, or of each class.

    `parts` are the samples of `Splits.parts`. `records` numbers each sample's record, whose samples stay together.
    """
    train, count = parts[0], len(parts[0])
    if len(parts) > 1 and len(parts[1]):
        notes.append(f"{count:,} samples to train on, {len(parts[1]):,} in the evaluation files")
        return train, parts[1]
    kept: range | np.ndarray
    held: range | np.ndarray
    if classes is None:
        whole = count if records is None else int(records[-1]) + 1
        cut = whole - held_out(whole, fraction)
        cut = cut if records is None else int(np.searchsorted(records, cut))
        kept, held = range(cut), range(cut, count)
    else:
        order, is_held, sizes = np.argsort(classes, kind="stable"), np.zeros(count, bool), np.bincount(classes)
        for end, size in zip(np.cumsum(sizes).tolist(), sizes.tolist()):
            is_held[order[end - held_out(size, fraction) : end]] = True
        kept, held = np.flatnonzero(~is_held), np.flatnonzero(is_held)
    notes.append(describe_split(len(kept), len(held)))
    return Subset(train, kept), Subset(train, held) if len(held) else None
