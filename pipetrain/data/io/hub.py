"""The Arrow files of a data set of Hugging Face's `datasets`: on the hub, in a copy of its repository, or saved."""

import json
from collections.abc import Collection
from pathlib import Path

from pipetrain.config.data_sources import paths_of
from pipetrain.config.hub_names import HubName, is_hub_name, parse_hub_name
from pipetrain.config.schema import DataConfig
from pipetrain.data.splits import split_named
from pipetrain.utils.errors import RefusedError, refusing, suggest

_BySplit = dict[str, list[Path]]


def open_data_set(key: str, path: str, subset: str | None, split: str | None) -> tuple[_BySplit, str | None] | None:
    """Each split's files and the split that was asked for, or None if `path` is plain files.

    A split and a subset in a hub name win over those given.
    """
    folder = Path(path).expanduser()
    if is_hub_name(path):
        name = parse_hub_name(key, path)
        splits, split = _download(key, path, name._replace(subset=name.subset or subset)), name.split or split
    elif (folder / "dataset_dict.json").is_file():
        if subset:
            raise RefusedError(f"data.subset: {folder} was written by save_to_disk, which has no subsets.")
        with refusing(f"{key}: {folder} cannot be read as a DatasetDict"):
            names = json.loads((folder / "dataset_dict.json").read_bytes())["splits"]
            splits = {name: _listed_files(folder / name) for name in names}
    elif (subset or split) and (folder / "README.md").is_file():
        splits = _download(key, path, HubName(str(folder.absolute()), subset=subset))
    else:
        return None
    if split and split not in splits:
        raise RefusedError(f"{key}: {path} has no split {split!r}, only {', '.join(splits)}.{suggest(split, splits)}")
    return splits, split


def is_among(path: str, data: DataConfig) -> bool:
    """Whether it is a data set that is trained on, in whichever split."""

    def place(name: str) -> str | Path:
        return parse_hub_name("", name).repository if is_hub_name(name) else Path(name).expanduser().resolve()

    return any(place(other) == place(path) for key, other in paths_of(data) if key != "data.eval_path")


def _download(key: str, path: str, name: HubName) -> _BySplit:
    """`datasets` holds a lock while it downloads, so the other ranks wait and then find the files in its cache."""
    try:
        import datasets
    except ImportError:
        raise RefusedError(
            f"{key}: {path} needs the datasets library. Run: pip install 'pipetrain[datasets]'"
        ) from None
    with refusing(f"{key}: {path} cannot be loaded"):
        loaded = datasets.load_dataset(name.repository, name.subset, revision=name.revision, keep_in_memory=False)
    return {str(split): [Path(file["filename"]) for file in files] for split, files in loaded.cache_files.items()}


def saved_files(folder: Path) -> list[Path] | None:
    """Those of one Dataset that `save_to_disk` wrote, or None. A later `map` leaves other Arrow files beside them."""
    if not ((folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()):
        return None
    with refusing(f"{folder} cannot be read as a folder of save_to_disk"):
        return _listed_files(folder)


def _listed_files(folder: Path) -> list[Path]:
    files = [folder / file["filename"] for file in json.loads((folder / "state.json").read_bytes())["_data_files"]]
    if lost := [file for file in files if not file.is_file()]:
        raise RefusedError(f"{lost[0]} is missing, though {folder / 'state.json'} lists it. Copy the whole folder.")
    return files


def training_split(key: str, path: str, splits: Collection[str]) -> str:
    named = [name for name in splits if split_named(name) == "train"]
    if "train" in splits:
        return "train"
    if len(named) == 1 or (len(splits) == 1 and not split_named(*splits)):
        return next(iter(named or splits))
    raise RefusedError(f"{key}: {path} has the splits {', '.join(splits)}. Name the one to train on in data.split.")


def evaluation_split(splits: Collection[str], trained: str = "train") -> str | None:
    """Validation, else test. Of several, the one that is named like the trained split: test_sft for train_sft."""
    for role in ("validation", "test"):
        if named := [name for name in splits if name != trained and split_named(name) == role]:
            alike = [name for name in named if name.partition("_")[2] == trained.partition("_")[2]]
            return (alike or named)[0]
    return None
