"""From `data.path` and `data.eval_path` to files."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePath

from pipetrain.config.paths import missing
from pipetrain.data.context import SourceContext
from pipetrain.data.io import hub
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.splits import Splits, evaluation_files, is_split_name, sort_files
from pipetrain.utils.errors import RefusedError

_SYSTEM_NAMES = {"__pycache__", "__macosx", "thumbs.db", "desktop.ini"}


def find_files(context: SourceContext, wanted: Callable[[Path], bool], noun: str, stats: ReadStats) -> Splits:
    """The files in the order given, and by name within a folder or glob. A file named outright is always trained on."""
    named = list(_named_for_evaluation(context, wanted, noun, stats))
    if context.only_evaluates:
        return Splits(list({path.resolve(): path for path in named}.values()), [])
    found: dict[Path, tuple[Path, PurePath | None]] = {}
    held: list[Path] = []
    for pattern in context.paths:
        if opened := hub.open_data_set(context.key, pattern, context.data.subset, context.data.split):
            splits, split = opened[0], opened[1] or hub.training_split(context.key, pattern, opened[0])
            other = None if named else hub.evaluation_split(splits, split)
            held += splits[other] if other else []
            names: dict[Path, PurePath | None] = dict.fromkeys(splits[split])
            stats.tell(f"{pattern}: training on the split {split}" + (f", evaluating on {other}" if other else ""))
        else:
            names = _names(context.key, pattern, wanted, noun, stats, is_alone=len(context.paths) == 1)
        for path, name in names.items():
            if path.resolve() in found:
                stats.add("files named more than once, read once", path)
            found.setdefault(path.resolve(), (path, name))
    names, apart = dict(found.values()), [found[real][0] for real in map(Path.resolve, named) if real in found]
    files = Splits(list(names), []) if context.rules.version == 1 else sort_files(names, stats, apart)
    held = [path for path in dict.fromkeys(held) if path.resolve() not in found]  # two splits may both be trained on
    return keep_apart(context, Splits(files.train, files.eval + held), named, stats)


def keep_apart(context: SourceContext, files: Splits, named: list[Path], stats: ReadStats) -> Splits:
    """Sees that no source trains on what one evaluates on. `named` are the files of `data.eval_path`."""
    if _is_evaluated_on_itself(context):
        stats.tell("data.eval_path is data.path, so evaluation is on samples that are trained on")
        files = Splits(files.train, files.train[:])
    elif context.eval_paths:
        apart = {path.resolve(): path for path in named}
        for path in files.train:
            if path.resolve() in apart:
                stats.add("files not trained on because data.eval_path names them too", path)
        for path in files.eval:
            if path.resolve() not in apart:
                stats.add("held-out files left unused because data.eval_path is set", path)
        train = [path for path in files.train if path.resolve() not in apart]
        if not train:
            raise RefusedError(
                f"{context.key}: data.eval_path names all of {context.source} too, so nothing is left to train on. "
                "Name other files in one of them, or remove data.eval_path to hold out data.eval_fraction."
            )
        files = Splits(train, list(apart.values()) if context.reads_eval_path else [])
    if context.key != "data.path":
        _refuse_overlap(context, files)
    return files


def _is_evaluated_on_itself(context: SourceContext) -> bool:
    """Naming the very same files in both keys is a wish, as for a test that the model can overfit."""
    own, held = ({Path(name).expanduser().resolve() for name in names} for names in (context.paths, context.eval_paths))
    return context.key == "data.path" and own == held and all(map(Path.is_file, own))


def _refuse_overlap(context: SourceContext, files: Splits) -> None:
    own = Splits(*([path.resolve() for path in paths] for paths in (files.train, files.eval)))
    for key, other in context.pooled("files", (context.key, own)):
        # The same files in the same order have the same end, which both hold out.
        has_end_held_out = context.data.eval_fraction and not other.eval and other != own
        if shared := set(own.train).intersection(other.train if has_end_held_out else other.eval):
            raise RefusedError(
                f"{context.key} and {key} both have {min(shared)}, so one would train on what the other holds out. "
                "Give each file to one source, or name the evaluation files in data.eval_path."
            )


def _named_for_evaluation(
    context: SourceContext, wanted: Callable[[Path], bool], noun: str, stats: ReadStats
) -> Iterator[Path]:
    """Of a data set or a folder with splits, that for evaluation. `data.subset` holds if it is trained on too."""
    for pattern in context.eval_paths:
        subset = context.data.subset if context.only_evaluates or hub.is_among(pattern, context.data) else None
        split = context.data.split if context.only_evaluates else None
        if opened := hub.open_data_set("data.eval_path", pattern, subset, split):
            splits, split = opened[0], opened[1] or hub.evaluation_split(opened[0])
            if not split and len(splits) > 1:
                raise RefusedError(f"data.eval_path: {pattern} has the splits {', '.join(splits)}. Name one of them.")
            split = split or next(iter(splits))
            stats.tell(f"{pattern}: evaluating on the split {split}")
            yield from splits[split]
        else:
            yield from evaluation_files(_names("data.eval_path", pattern, wanted, noun, stats, is_alone=True), stats)


def _names(
    key: str, pattern: str, wanted: Callable[[Path], bool], noun: str, stats: ReadStats, *, is_alone: bool
) -> dict[Path, PurePath | None]:
    """As `sort_files` takes them."""
    named, paths = Path(pattern).expanduser(), expand(key, pattern, wanted, noun, stats)
    root = next(folder for folder in (named, *named.parents) if folder.exists())
    # `test-*` alone is as plain a wish to train on those files as their names would be.
    is_outright = root.is_file() or (root != named and is_alone and is_split_name(named.stem))
    return {path: None if is_outright else path.relative_to(root) for path in paths}


def expand(key: str, pattern: str, wanted: Callable[[Path], bool], noun: str, stats: ReadStats) -> list[Path]:
    named = Path(pattern).expanduser()
    with reading(named):
        if named.is_file():
            return [named]
        matches = [named] if named.exists() else sorted(map(Path, glob.glob(str(named), recursive=True)))
        if not matches:
            raise missing(key, named)
        files = []
        for path in dict.fromkeys(path for match in matches for path in walk(match)):
            if path.is_file() and wanted(path):
                files.append(path)
            else:
                stats.add(f"files skipped because they are not {noun}", path)
    if not files:
        raise RefusedError(f"{key}: found no {noun} in {pattern}. Name a regular file, or a folder that has some.")
    return files


def walk(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Everything but folders at or under `path`, by name. Links are followed, except in a circle."""
    if not path.is_dir():
        yield path
    elif (real := path.resolve()) not in above:
        for entry in hub.saved_files(path) or visible(path):
            yield from walk(entry, above | {real})


def visible(folder: Path) -> list[Path]:
    names = sorted(os.listdir(folder))
    return [folder / name for name in names if not name.startswith(".") and name.lower() not in _SYSTEM_NAMES]


@contextmanager
def reading(path: Path, *errors: type[Exception]) -> Iterator[None]:
    """Turns an `OSError`, or one of a format's own `errors`, into a refusal."""
    errors += (OSError,)
    try:
        yield
    except errors as error:
        cause = getattr(error, "strerror", None) or error
        raise RefusedError(f"{getattr(error, 'filename', None) or path} cannot be read: {cause}.") from None


def suffix(path: Path) -> str:
    """The lower-case suffix that tells the format, looking through .gz."""
    return Path(path.name.lower().removesuffix(".gz")).suffix
