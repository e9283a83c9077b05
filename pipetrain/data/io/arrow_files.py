"""Parquet and Arrow files, read a batch at a time."""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pipetrain.data.context import SourceContext
from pipetrain.data.io.columns import Columns, Row, by_role, used
from pipetrain.data.io.files import reading, suffix
from pipetrain.utils.errors import RefusedError

_PARQUET = (".parquet", ".pq")
SUFFIXES = (*_PARQUET, ".arrow", ".feather")
_FILE_MAGIC = b"ARROW1"  # a stream, which `datasets` writes, has none
_END_OF_STREAM = b"\xff\xff\xff\xff\0\0\0\0"
_BATCH = 1024  # rows


@contextmanager
def _open(path: Path) -> Iterator[tuple[Any, Callable[[list[str]], Iterable[Any]]]]:
    """The schema, and a function from the names of columns to their batches."""
    try:
        import pyarrow
        from pyarrow import ipc, parquet
    except ImportError:
        raise RefusedError(f"{path}: reading it needs pyarrow. Run: pip install 'pipetrain[parquet]'") from None
    with reading(path, json.JSONDecodeError, pyarrow.ArrowException), path.open("rb") as stream:
        if suffix(path) in _PARQUET:
            table = parquet.ParquetFile(stream)
            yield table.schema_arrow, lambda names: table.iter_batches(_BATCH, columns=names)
            return
        is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
        stream.seek(max(stream.seek(0, os.SEEK_END) - len(_END_OF_STREAM), 0))
        if not is_file and stream.read() != _END_OF_STREAM:  # pyarrow accepts a stream that stops between two batches
            raise RefusedError(f"{path} cannot be read: it is cut short, or is not an Arrow file.")
        stream.seek(0)
        reader = ipc.open_file(stream) if is_file else ipc.open_stream(stream)
        batches = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        yield reader.schema, lambda names: (batch.select(names) for batch in batches)


def read_arrow(path: Path, columns: Columns, context: SourceContext) -> Iterator[Row]:
    with _open(path) as (schema, batches):
        names = schema.names
        roles = columns.require(names, context, str(path))
        # A column of images or sound that has no role is left unread.
        small = {column.name for column in schema if re.search("string|^(bool|u?int|float|double)", str(column.type))}
        wanted = [name for index, name in enumerate(names) if name in small or index in used(roles)]
        slices = (batch.slice(start, _BATCH) for batch in batches(wanted) for start in range(0, len(batch), _BATCH))
        kinds = {column.name: column.type for column in schema if context.rules.version > 1}
        for number, row in enumerate((row for batch in slices for row in batch.to_pylist()), 1):
            row |= {name: _as_written(row.get(name), kind) for name, kind in kinds.items()}
            yield by_role(f"{path}, row {number}", names, [row.get(name) for name in names], roles)


def _as_written(value: Any, kind: Any) -> Any:
    """Arrow gives an object the keys of all others in its column, and `datasets` stores mixed values as JSON."""
    if isinstance(value, dict):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_as_written(item, kind.value_type) for item in value]
    is_json = isinstance(value, str) and getattr(kind, "extension_name", None) == "arrow.json"
    return json.loads(value) if is_json else value


def class_names(path: Path, columns: Columns, context: SourceContext, role: str) -> tuple[str, ...]:
    with _open(path) as (schema, _):
        roles = columns.match(schema.names, context, str(path)) or {}
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        for key in (schema.names[roles[role].column], *roles[role].keys):
            feature = feature[key]
        # A list of class numbers has its feature inside it.
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return tuple(map(str, feature["names"]))
    except (LookupError, AttributeError, TypeError, ValueError):
        return ()
