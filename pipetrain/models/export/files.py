"""A saved model's small files, such as its config and tokenizer, as bytes by their paths in its folder."""

import base64
import json
import zlib
from collections.abc import Mapping
from pathlib import Path

CONFIG = "config.json"
GENERATION_FILE = "generation_config.json"


def read_files(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in sorted(folder.rglob("*")) if path.is_file()}


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(contents)


def pack(contents: bytes) -> str:
    return base64.b64encode(zlib.compress(contents)).decode()


def unpack(packed: str) -> bytes:
    return zlib.decompress(base64.b64decode(packed))


def with_setting(config: bytes, key: str, value: object) -> bytes:
    """A transformers config with `key` set, also in those configs inside it that have the key."""
    settings = json.loads(
        config, object_hook=lambda part: part | {key: value} if {key, "model_type"} <= {*part} else part
    )
    return as_json(settings | {key: value})


def as_json(settings: Mapping[str, object]) -> bytes:
    return f"{json.dumps(settings, indent=2)}\n".encode()
