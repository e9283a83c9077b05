"""`data.template`: a prompt and a response written from a record's fields."""

import dataclasses
import functools
import json
import math
import re
from collections.abc import Mapping
from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, UndefinedError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from pipetrain.config.schema import DataConfig, TemplateConfig
from pipetrain.data.io.columns import Columns, MissingColumns
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.data.io.records import as_text
from pipetrain.utils.errors import RefusedError

_REPLACES = {"prompt": ("prompt", "context", "messages"), "response": ("response",)}


class _Environment(ImmutableSandboxedEnvironment):
    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_printed)
        # Jinja's own tojson escapes for HTML. Every node must get the same samples, so nothing is random.
        self.filters |= {"tojson": functools.partial(json.dumps, ensure_ascii=False), "fromjson": json.loads}
        del self.filters["random"], self.globals["lipsum"]

    def getattr(self, obj: Any, attribute: str) -> Any:
        """A field named `items` or `values` wins over the method."""
        return obj[attribute] if isinstance(obj, dict) and attribute in obj else super().getattr(obj, attribute)


def _printed(value: Any) -> Any:
    if isinstance(value, list | dict) or (callable(value) and not isinstance(value, Undefined)):
        raise TypeError(f"it prints a {type(value).__name__} ({str(value)[:60]}). Pick a part, or use join or tojson.")
    return value


class _Template:
    def __init__(self, role: str, text: str) -> None:
        self._key, environment = f"data.template.{role}", _Environment()
        try:
            tree, self._template = environment.parse(text), environment.from_string(text)
        except TemplateSyntaxError as error:
            raise RefusedError(f"{self._key} is not valid Jinja, in its line {error.lineno}: {error.message}") from None
        # A column may be named as one of Jinja's functions is, such as `range`.
        names = meta.find_undeclared_variables(tree)
        names |= {node.name for node in tree.find_all(nodes.Name) if node.name in environment.globals}
        # record["price ($)"] reads a column whose name cannot be a variable's.
        named = []
        for node in tree.find_all((nodes.Getitem, nodes.Getattr)):
            match node:
                case nodes.Getitem(node=nodes.Name(name="record"), arg=nodes.Const(value=str(name))):
                    named.append(name)
                case nodes.Getattr(node=nodes.Name(name="record"), attr=name) if not hasattr(dict, name):
                    named.append(name)
        # Only the fields that are named get read, so record.get(...) or a loop over `record` would miss the others.
        uses = sum(node.name == "record" for node in tree.find_all(nodes.Name))
        self._needs_whole_record = "record" in names and uses > len(named)
        self.fields = names = names | set(named)
        is_request = role == "prompt" and " " in text.strip() and not re.search(r"\{[\w.]+\}", text)
        if not names and not is_request:
            raise RefusedError(f"{self._key} reads no field of a record. Write a field as {{{{ name }}}}.")

    def render(self, fields: dict[str, Any], where: str, columns: list[str]) -> str:
        if self._needs_whole_record and "record" not in fields:
            raise RefusedError(
                f"{where}: {self._key} must name each field that it reads, as in {{{{ name | default('') }}}} or "
                "{{ record['a name'] }}. It cannot use `record` in any other way."
            )
        try:
            return as_text(self._template.render({"record": fields} | fields), f"{where}: {self._key}")
        except UndefinedError as error:
            raise MissingColumns(
                f"{where}: {self._key}: {error}. The record has {[name[:40] for name in columns[:20]]}. For a field "
                "that only some records have, write {{ name | default('') }} or {% if name is defined %}."
            ) from None
        except RefusedError:
            raise
        except Exception as error:
            raise RefusedError(f"{where}: {self._key} fails on this record: {error}") from None


def replaced_roles(template: TemplateConfig) -> set[str]:
    return {other for role, text in vars(template).items() if text is not None for other in _REPLACES[role]}


def with_template(columns: Columns, config: DataConfig) -> Columns:
    """`columns` with the roles that `data.template` writes taken from it."""
    if config.template is None:
        return columns
    given = {role: text for role, text in vars(config.template).items() if text is not None}
    if not given:
        raise RefusedError("data.template has neither a prompt nor a response. Add one, or set it to null.")
    for role in given.keys() - columns.aliases.keys():
        raise RefusedError(f"data.template.{role}: data={config.kind} has no {role}. Give only data.template.prompt.")
    replaced = replaced_roles(config.template)
    if both := sorted(replaced & config.columns.keys()):
        raise RefusedError(f"data.columns.{both[0]}: data.template writes that. Name the column in the template alone.")
    templates = {role: _Template(role, text) for role, text in given.items()}

    def write(fields: Mapping[str, Any], names: list[str], where: str, stats: ReadStats) -> dict[str, str]:
        filled = {name: _without_nulls(value) for name, value in fields.items()}
        if filled != fields or "" in filled.values():
            stats.add("records in which a field of data.template is empty or holds a null", where)
        return {role: template.render(filled, where, names) for role, template in templates.items()}

    return dataclasses.replace(
        columns,
        forms=(tuple(role for role in max(columns.forms, key=len) if role not in replaced),),
        optional=tuple(role for role in columns.optional if role not in replaced),
        fields=tuple(sorted({name for template in templates.values() for name in template.fields})),
        write=write,
    )


def _without_nulls(value: Any) -> Any:
    """Jinja would print None, and a table has an empty cell in its place."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_nulls, value))
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else value
