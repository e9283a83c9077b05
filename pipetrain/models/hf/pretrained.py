"""The files of a pretrained model, in a folder or on the hub."""

from contextlib import suppress
from functools import partial
from pathlib import Path

from pipetrain.data.model_name import Location
from pipetrain.models.hf.nf4_files import with_nf4_joined
from pipetrain.models.weights import INDEX_SUFFIX, WEIGHTS_FILE, WeightFiles, open_files, shard_names
from pipetrain.utils.errors import RefusedError

PICKLE_FILE = "pytorch_model.bin"


def open_pretrained(key: str, name: str, *, download: bool = True, revision: str | None = None) -> WeightFiles | None:
    """The model's weights, or None if it has none. `key` is the setting that names it."""
    fetch = partial(Location(name, revision).fetch, key, download=download)
    for file in (WEIGHTS_FILE, WEIGHTS_FILE + INDEX_SUFFIX, PICKLE_FILE, PICKLE_FILE + INDEX_SUFFIX):
        if path := fetch(file):
            shards = shard_names(key, path) if file.endswith(INDEX_SUFFIX) else [file]
            paths = [fetch(shard) or path.parent / shard for shard in shards]
            tensors = with_nf4_joined(key, open_files(key, paths, allow_pickle=file.startswith(PICKLE_FILE)))
            commit = None if Path(name).is_dir() else path.parent.name  # as the hub's cache names its folders
            return WeightFiles(key, name, tensors, commit)
    return None


def has_local_weights(name: str, revision: str | None = None) -> bool:
    """Whether a folder or the hub's cache has them, whole."""
    with suppress(RefusedError):
        return open_pretrained(name, name, download=False, revision=revision) is not None
    return False


def base_file(model: Location, file: str) -> Path | None:
    """One of a model's optional files. The hub is asked only for one that is not cached, as ranks may be waiting."""
    for download in (False, True) if model.name else ():
        with suppress(RefusedError):
            if path := model.fetch(model.name, file, download=download):
                return path
    return None
