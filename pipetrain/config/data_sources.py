"""Checking a config against what the modules in data/sources/ declare.

Importing a source loads torch, so its constants are read from its text: a slip is then refused at once.
"""

import ast
import os
from typing import Any

from pipetrain.config.hub_names import is_hub_name, parse_hub_name
from pipetrain.config.schema import DataConfig, ModelConfig
from pipetrain.utils.bundled import PACKAGE
from pipetrain.utils.errors import RefusedError

FOLDER = PACKAGE / "data" / "sources"
_OF_SOME_SOURCES = {"template", "chat_template", "train_on_prompts", "split", "subset"}  # which they list in KEYS


def as_list(paths: str | list[str] | None) -> list[str]:
    return [paths] if isinstance(paths, str) else list(paths or ())


def paths_of(data: DataConfig) -> list[tuple[str, str]]:
    """Every file, folder, glob and hub name, after its key."""
    sources = {f"data.sources.{number}.path": source.path for number, source in enumerate(data.sources or ())}
    by_key = {"data.path": data.path, **sources, "data.eval_path": data.eval_path}
    return [(key, path) for key, paths in by_key.items() for path in as_list(paths) if path]


def check_source(data: DataConfig, model: ModelConfig, command: str = "train") -> None:
    if data.eval and not data.train:
        if command not in ("eval", "predict"):
            raise RefusedError("data.eval: to train, it needs data.train. Files are split by data.eval_fraction.")
        if data.eval_path:
            raise RefusedError("data.eval: data.eval_path is set too. Set one of them to null.")
        return
    has_files = data.path or data.sources
    if command in ("eval", "predict") and _declared(data.kind, "NEEDS_PATH") and not has_files:
        if not data.eval_path:
            raise RefusedError(f"data.eval_path: `pipetrain {command}` needs files. Name them, or set data.eval.")
        if data.tokenizer == "char":
            raise RefusedError(
                "data.tokenizer=char is made from the training files. Name them in data.path too, or name the run's "
                "model folder in data.tokenizer."
            )
    elif _declared(data.kind, "NEEDS_PATH") and not has_files:
        hint = "" if data.kind == "images" else " For `pipetrain plan`, data.seq_len is enough."
        raise RefusedError(f"data.path: data={data.kind} needs files. Set data.path, or data.train._target_.{hint}")
    _check_keys(data)
    _check_files(data)
    tasks = _declared(data.kind, "TASKS")
    if tasks and model.kind == "hf" and model.task not in tasks:  # a user's own model has no task
        fitting = " or ".join(f"data={name}" for name in _names() if model.task in _declared(name, "TASKS"))
        raise RefusedError(
            f"data={data.kind} does not fit model.task={model.task}. Set model.task to {' or '.join(tasks)}, "
            f"or use {fitting}."
        )


def reads(source: str, key: str) -> bool:
    """Whether that key under `data` has an effect."""
    if key in ("sources", "eval_path"):
        return bool(_declared(source, "NEEDS_PATH"))
    return key not in _OF_SOME_SOURCES or key in _declared(source, "KEYS")


def _check_keys(data: DataConfig) -> None:
    given = {f"data.{name}": name for name, value in vars(data).items() if value}
    given |= {f"data.sources.{at}.template": "template" for at, each in enumerate(data.sources or ()) if each.template}
    for key, name in given.items():
        if not reads(data.kind, name):
            readers = [_called(source) for source in _names() if reads(source, name)]
            raise RefusedError(
                f"{key}: {_called(data.kind)} does not read it. Remove it, or use {' or '.join(readers)}."
            )


def _check_files(data: DataConfig) -> None:
    if data.path and data.sources:
        raise RefusedError("data.sources: data.path is set too. Keep one of them.")
    for number, source in enumerate(data.sources or ()):
        if not any(as_list(source.path)):
            raise RefusedError(f"data.sources.{number}.path is empty. Name a file, a folder or a glob.")
    for key, path in paths_of(data):
        if is_hub_name(path) and parse_hub_name(key, path) and not reads(data.kind, "split"):
            raise RefusedError(f"{key}: data={data.kind} reads no hub data sets. Load {path} in data.train._target_.")
    trained = [path for key, path in paths_of(data) if key != "data.eval_path"]
    if (data.split or data.subset) and not any(map(_may_have_splits, trained or as_list(data.eval_path))):
        raise RefusedError(
            f"data.{'split' if data.split else 'subset'} is for a hub data set, a copy of one with its README.md, or "
            f"a saved DatasetDict, but the data is {', '.join(trained) or 'none of them'}. Set it to null."
        )


def _may_have_splits(path: str) -> bool:
    path = os.path.expanduser(path)
    has_index = any(os.path.isfile(os.path.join(path, name)) for name in ("README.md", "dataset_dict.json"))
    return is_hub_name(path) or has_index


def _called(source: str) -> str:
    return "data.train" if source == "custom" else f"data={source}"


def _names() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("[!_]*.py"))


def has_only_shapes(data: DataConfig) -> bool:
    """Whether it gives the samples' length and no samples, which is enough for a plan."""
    return bool(data.seq_len and not paths_of(data) and data.kind != "images" and _declared(data.kind, "NEEDS_PATH"))


def _declared(source: str, constant: str) -> Any:
    """Empty if the source does not set it."""
    for node in ast.parse((FOLDER / f"{source}.py").read_bytes()).body:
        match node:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), value=ast.expr() as value):
                if name == constant:
                    return ast.literal_eval(value)
    return ()
