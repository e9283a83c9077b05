"""How a job differs from the one that wrote a checkpoint, in lines for a message.

Contents decide where the checkpoint has their digests. Format 1 has only the settings.
"""

import filecmp
import json
import os
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from pipetrain.checkpoint import Checkpoint
from pipetrain.checkpoint.saved_model import unused_copies
from pipetrain.config.record import changed_settings, with_defaults
from pipetrain.config.schema import Config
from pipetrain.config.typed import leaves
from pipetrain.data import identity as data_identity
from pipetrain.data.survey import FIRST_PART
from pipetrain.trainer.model_identity import ModelIdentity
from pipetrain.utils.formatting import some
from pipetrain.utils.run_folder import MODEL, digest

Settings = Mapping[str, Any]

_MOST_LINES = 8
_SMALLEST_DATA_FILE = 4096  # bytes. A smaller one may hold a credential, which can be rotated.
_COMPARED_MIB = 256  # of each data file
_THE_MODEL = ("model.", "loss.", "objective.")
_NAME_THE_WEIGHTS = ("model.name", "model.revision", "model.pretrained")
_NOT_THE_SAMPLES = ("data.shuffle", "data.prefetch", "data.eval.")


class Changes:
    """The settings that differ from a checkpoint's."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        self.before, self.now = with_defaults(checkpoint.index.settings, settings), settings
        is_old = checkpoint.state.get("data_version", 1) == 1
        if is_old and "data.seq_len" not in settings:  # the run keeps its length
            self.before.pop("data.seq_len", None)

    def lines(self, *prefixes: str, unless: Callable[[str], bool] = lambda key: False) -> list[str]:
        """Those of the keys that begin with one of `prefixes`."""
        keys = (key for key in sorted({*self.before, *self.now}) if key.startswith(prefixes))
        changes = ((key, changed_settings(_only(key, self.before), _only(key, self.now))) for key in keys)
        return [line for key, lines in changes if lines and not unless(key) for line in lines]

    def is_text(self, key: str) -> bool:
        return all(isinstance(settings.get(key), str | None) for settings in (self.before, self.now))

    def names_same_files(self, key: str) -> bool:
        before, now = (each if isinstance(each, list) else [each] for each in (self.before.get(key), self.now.get(key)))
        return len(before) == len(now) and all(map(_same_files, before, now))


def of_tensors(checkpoint: Checkpoint, shapes: Mapping[str, tuple[int, ...]]) -> list[str]:
    saved = checkpoint.model_shapes()
    unused = unused_copies(saved)
    saved = {name: shape for name, shape in saved.items() if name in shapes or not name.startswith(unused)}
    lines = [
        f"{name}: {saved.get(name, 'absent')} in the checkpoint, {tuple(shapes[name]) if name in shapes else 'absent'} "
        "in the model"
        for name in {**saved, **shapes}
        if name not in shapes or saved.get(name) != tuple(shapes[name])
    ]
    more = len(lines) - _MOST_LINES
    return lines[:_MOST_LINES] + [f"and {more} more tensors"] * (more > 0)


def of_pretrained(before: ModelIdentity, now: ModelIdentity, changes: Changes) -> list[str]:
    if not before:
        return changes.lines("model.name", "model.pretrained", unless=changes.names_same_files)
    differs = before["pretrained"] != now["pretrained"]
    return ["the pretrained weights", *changes.lines(*_NAME_THE_WEIGHTS)] if differs else []


def of_model(before: ModelIdentity, now: ModelIdentity, changes: Changes) -> list[str]:
    start = changes.before.get("train.init_from")
    is_left_out = "train.init_from" not in changes.now and not (start and _path(start).exists())  # because it is gone
    if not before:
        prefixes = _THE_MODEL if is_left_out else (*_THE_MODEL, "train.init_from")
        return changes.lines(*prefixes, unless=lambda key: "trust_remote" in key or changes.names_same_files(key))
    lines = of_pretrained(before, now, changes)
    if "init_from" in before and "init_from" in now and before["init_from"] != now["init_from"] and not is_left_out:
        lines += ["the weights of train.init_from", *changes.lines("train.init_from")]
    if before.get("adapter") != now["adapter"]:
        lines += ["the adapter of model.name", *changes.lines("model.name", "model.revision")]
    lines += ["the adapters' alpha or rank"] if before.get("scales", now["scales"]) != now["scales"] else []
    # Another version of transformers may have other keys.
    keys = [key for key, item in now["config"].items() if before["config"].get(key, item) != item]
    lines += [f"the transformers config, in {some(keys)}"] if keys else []
    lines += ["which parameters are trained", *changes.lines("train.freeze")] * (before["trained"] != now["trained"])
    lines += [f"the weights of the objective's {name}" for name in of_frozen_models(before, now)]
    if before.get("object") and now.get("object") and before["object"] != now["object"]:
        lines.append("the model object's weights. If they start at random, call torch.manual_seed before making it")
    if built_differs(before, now):
        lines.append("the starting weights that model._target_ gives")
    is_comparable = before.get("conditions") == now.get("conditions") and bool(before.get("graph") and now.get("graph"))
    has_other_graph = before.get("graph") != now.get("graph") or not now.get("graph")
    if has_other_graph and (is_comparable or before.get("code") != now.get("code")):
        lines.append("what the model and its loss compute")
    is_alike = is_comparable or (not has_other_graph and before.get("built") == now.get("built") is not None)

    def is_settled(key: str) -> bool:
        """By contents. An argument that is a text may be a path or a token, and counts for what it leads to."""
        if key.startswith("model.config."):
            name = key.removeprefix("model.config.")  # one that the model's code looks up may be in only one config
            return not keys and (name in before["config"]) == (name in now["config"])
        if key in ("objective.teacher", "objective.reference"):
            return not of_frozen_models(before, now)
        if changes.now.get("model.kind") == "hf" and key in (*_NAME_THE_WEIGHTS, "model.lora.targets"):
            return True
        is_argument = changes.is_text(key) and key not in ("model.quantize", "objective.kind")
        return key == "model.trust_remote_code" or (is_alike and is_argument and not lines)

    return lines + changes.lines(*_THE_MODEL, unless=is_settled)


def of_frozen_models(before: ModelIdentity, now: ModelIdentity) -> list[str]:
    """The names of those that are new, or have other weights."""
    return [name for name, weights in now.get("frozen", {}).items() if before.get("frozen", {}).get(name) != weights]


def built_differs(before: ModelIdentity, now: ModelIdentity) -> bool:
    is_known = bool(before.get("built") and now.get("built")) and before["conditions"] == now["conditions"]
    return is_known and before["built"] != now["built"]


def of_data(before: Mapping[str, Any] | None, now: Mapping[str, Any], changes: Changes) -> list[str]:
    def is_harmless(key: str) -> bool:
        return key.startswith(_NOT_THE_SAMPLES) or changes.names_same_files(key)

    # A dataset of the user's own may be too slow, or too random, for any sample to be compared.
    is_unread = before is None or [] in (*before.values(), *now.values())
    settings = changes.lines("data.", unless=is_harmless) if is_unread else []
    return data_identity.differences(before or {}, now) + settings


def data_files(config: Config) -> dict[str, str]:
    """A digest of each file that an argument of data.train names."""
    found = {}
    for key, text in leaves(config.data.train or {}, ("data", "train")):
        with suppress(OSError, ValueError):
            if isinstance(text, str) and (path := _path(text)).is_file():
                with path.open("rb") as file:
                    checksums = [zlib.crc32(file.read(1 << 20)) for _ in range(_COMPARED_MIB)]
                if (size := path.stat().st_size) >= _SMALLEST_DATA_FILE:
                    found[".".join(key)] = digest(size, checksums)
    return found


def of_data_files(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """From two whole identities. A dataset's files stand in for the samples that could not be compared."""
    old, new = before.get("files", {}), now["files"]
    keys = [key for key in new if old.get(key, new[key]) != new[key]]
    if not keys or (_has_every_sample(before["data"]) and _has_every_sample(now["data"])):
        return []
    return [f"the contents of the file of {key}" for key in keys]


def of_copies(first: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return data_identity.differences(first["data"], other["data"]) or of_data_files(first, other)


def _has_every_sample(data: Mapping[str, Any]) -> bool:
    parts, count = len(data["the training samples"]), data["the number of training samples"]
    return parts > 0 and count.isdigit() and FIRST_PART << (parts - 1) >= int(count)


def of_classes(before: Sequence[str], now: Sequence[str]) -> list[str]:
    pairs = ((number, old, new) for number, (old, new) in enumerate(zip(before, now)) if old != new)
    return [f"class {number} was {old!r}, is {new!r}" for number, old, new in pairs][:_MOST_LINES]


def classes_of(checkpoint: Checkpoint) -> list[str] | None:
    """None if they are not known. Format 1 has them only in the model/ of a finished transformers classifier."""
    if identity := checkpoint.state.get("identity"):
        return identity["classes"]
    given = "model.config.id2label", "model.config.num_labels"
    if not any(key.startswith(given) for key in checkpoint.index.settings):
        with suppress(OSError, ValueError, KeyError):
            config = json.loads((_model_folder(checkpoint) / "config.json").read_bytes())
            return [config["id2label"][str(number)] for number in range(len(config["id2label"]))]
    return None


def vocabulary_of(checkpoint: Checkpoint) -> str | None:
    """As `vocabulary_in`. Format 1 has it only in the model/ of a finished run."""
    if identity := checkpoint.state.get("identity"):
        return identity.get("vocabulary")
    return vocabulary_in(_model_folder(checkpoint))


def vocabulary_in(folder: Path) -> str | None:
    """A digest of the tokens, and their ids, of the tokenizer that is saved there."""
    with suppress(OSError, ValueError, KeyError):
        return digest(sorted(json.loads((folder / "tokenizer.json").read_bytes())["model"]["vocab"].items()))
    return None


def _model_folder(checkpoint: Checkpoint) -> Path:
    return checkpoint.path.resolve().parent.parent / MODEL


def _only(key: str, settings: Settings) -> Settings:
    return {key: settings[key]} if key in settings else {}


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _same_files(before: Any, now: Any) -> bool:
    """Whether two settings name the same contents. What is gone is taken to have moved, if it kept its name."""
    if not isinstance(before, str) or not isinstance(now, str):
        return before == now
    old, new = _path(before), _path(now)
    with suppress(OSError, ValueError):
        if old.resolve() == new.resolve():
            return True
        if not old.exists():
            return new.exists() and old.name == new.name
        names = [_files(old), _files(new)]
        return names[0] == names[1] and all(filecmp.cmp(old / name, new / name, shallow=False) for name in names[0])
    return False


def _files(path: Path) -> list[Path]:
    return sorted(file.relative_to(path) for file in (path, *path.rglob("*")) if file.is_file())
