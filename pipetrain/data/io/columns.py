"""Finding which column plays which role."""

import json
import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from pipetrain.config.schema import DataConfig
from pipetrain.data.context import SourceContext
from pipetrain.data.io.read_stats import ReadStats
from pipetrain.utils.errors import RefusedError, suggest

_FIELD = "field "  # before a name in `Columns.fields`, to tell it from a role


def plain(name: str) -> str:
    """A column's name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


class Place(NamedTuple):
    column: int
    keys: tuple[str, ...] = ()  # that lead to a nested field


Roles = dict[str, Place]
Row = tuple[str, dict[str, Any], dict[str, Any]]  # where it is, its values by role, and the rest by name


def used(roles: Roles) -> set[int]:
    return {place.column for place in roles.values()}


def by_role(where: str, names: Sequence[str], cells: Sequence[Any], roles: Roles) -> Row:
    taken = used(roles)
    unused = {name: cell for index, (name, cell) in enumerate(zip(names, cells)) if index not in taken}
    return where, {role: _nested(cells[at], names[at], keys, where) for role, (at, keys) in roles.items()}, unused


def _nested(value: Any, name: str, keys: Sequence[str], where: str) -> Any:
    """An empty column has empty fields. A table holds objects and lists as JSON text."""
    for key in keys:
        if value is None or value == "":
            return None
        with suppress(TypeError, ValueError, RecursionError):
            value = json.loads(value)
        if isinstance(value, list) and re.fullmatch("-?[0-9]+", key) and -len(value) <= int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in value:
            value = value[key]
        else:
            found = f"has {list(value)[:20]}" if isinstance(value, dict) else f"is {str(value)[:60]!r}"
            raise MissingColumns(f"{where}: data.columns names the field {key!r} of {name!r}, but that {found}.")
        name += f".{key}"
    return value


@dataclass(frozen=True)
class Columns:
    forms: tuple[tuple[str, ...], ...]  # the sets of roles that make a whole record
    aliases: Mapping[str, tuple[str, ...]]  # for every role, what else its column is commonly called
    optional: tuple[str, ...] = ()
    pairs: tuple[tuple[str, str], ...] = ()  # an alias, and the column that must stand beside it for it to count
    beside: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # replaces `optional`, by a form's first role
    fields: tuple[str, ...] = ()  # the columns that `write` may read, which then have no optional role
    write: Callable[[Mapping[str, Any], list[str], str, ReadStats], dict[str, str]] | None = None  # gives more roles
    together: tuple[Mapping[str, str], ...] = ()  # names that have these roles if all are there, before any other
    predicted: tuple[str, ...] = ()  # the roles that a record to predict on may lack

    def check(self, config: DataConfig) -> None:
        for role, name in config.columns.items():
            if isinstance(name, list) and not (role == "label" and name and set(name) <= set(self.predicted)):
                raise RefusedError(
                    f"data.columns.{role} must be one column. Only the label of model.task=multi_label or regression "
                    "may be a list of them."
                )
            if role not in self.aliases:
                raise RefusedError(
                    f"data.columns.{role}: data={config.kind} has the roles {', '.join(self.aliases)}."
                    f"{suggest(role, self.aliases)}"
                )

    def require(self, names: Sequence[str], context: SourceContext, where: str) -> Roles:
        if (roles := self.match(names, context, where)) is None:
            raise self.not_found(names, context.data, where)
        return roles

    def match(self, names: Sequence[str], context: SourceContext, where: str) -> Roles | None:
        """Each role's place among the columns `names`, or None if they do not make a whole record."""
        config, present, every = _without_lists(context.data), set(map(plain, names)), dict(enumerate(names))
        if context.rules.version > 1 and (usual := self._side_by_side(config, present)):
            config = replace(config, columns={**config.columns, **usual})
        spared = self.predicted if context.keeps_all else ()
        alone = {alias for alias, partner in self.pairs if plain(partner) not in present}
        fields = {_FIELD + name: Place(at) for name in self.fields for at in _called(name, every, name, where)}
        for form in self._forms(config):
            found: Roles = {}
            rivals: dict[int, str] = {}  # columns under another alias of a role that an alias fills
            # The user's choices come first, so that no other role takes their columns.
            roles = dict.fromkeys((*form, *self._optional(form)))
            for role in sorted(roles, key=lambda role: role not in config.columns):
                taken = used(found) | (set() if role in form or role in config.columns else used(fields))
                free = {index: name for index, name in every.items() if index not in taken}
                if candidates := self._find(role, free, alone, config, where):
                    found[role] = Place(candidates[0])
                    rivals |= dict.fromkeys(candidates[1:], role)
                elif place := _find_nested(str(config.columns.get(role, "")), every, role, where):
                    found[role] = place
            if all(role in found for role in (*form, *config.columns) if role not in spared) and (form or fields):
                for index, role in rivals.items():
                    if context.rules.version > 1 and index not in used(found | fields):  # version 1 took the first
                        raise RefusedError(
                            f"{where}: the columns {names[found[role].column]!r} and {names[index]!r} could each be "
                            f"the {role}. Say which, as in data.columns.{role}=NAME."
                        )
                return found | fields
        return None

    def complete(self, row: Row, stats: ReadStats) -> dict[str, Any]:
        """The row's values by role, with those that `write` makes of its fields."""
        where, values, unused = row
        if self.write is None:
            return values
        fields = {role.removeprefix(_FIELD): values.pop(role) for role in list(values) if role.startswith(_FIELD)}
        return values | self.write(fields, [*fields, *unused], where, stats)

    def knows(self, name: str) -> bool:
        known = (one for role, others in self.aliases.items() for one in (role, *others))
        return plain(name) in map(plain, (*known, *self.fields))

    def _side_by_side(self, config: DataConfig, present: set[str]) -> Mapping[str, str]:
        """The user's choice of a column for one of the roles wins."""
        taken = {plain(str(name)) for name in config.columns.values()}
        for names in self.together:
            if names.keys().isdisjoint(config.columns) and set(map(plain, names.values())) <= present - taken:
                return names
        return {}

    def _optional(self, form: tuple[str, ...]) -> tuple[str, ...]:
        return self.beside.get(form[0], self.optional) if form else self.optional

    def _forms(self, config: DataConfig) -> list[tuple[str, ...]]:
        chosen = [form for form in self.forms if set(config.columns) <= {*form, *self._optional(form)}]
        return sorted(chosen or self.forms, key=config.columns.keys().isdisjoint)

    def _find(
        self, role: str, names: Mapping[int, str], unusable: Collection[str], config: DataConfig, where: str
    ) -> list[int]:
        """The column under the role's own name, or else those under its aliases."""
        own = _called(str(config.columns.get(role, role)), names, role, where)
        if own or role in config.columns:
            return own
        aliases = [alias for alias in self.aliases[role] if alias not in unusable]
        return [index for alias in aliases for index in _called(alias, names, role, where, (plain,))]

    def not_found(self, names: Sequence[str], config: DataConfig, where: str) -> "MissingColumns":
        config = _without_lists(config)
        forms, found = self._forms(config), [name[:40] for name in names[:20]]
        if self.fields and not forms[-1] and not config.columns:
            return MissingColumns(f"{where}: data.template reads {list(self.fields)}, but the columns are {found}.")
        roles = [dict.fromkeys((*form, *config.columns)) for form in forms]
        needs = ", or ".join(" and ".join(repr(config.columns.get(role, role)) for role in form) for form in roles)
        example = ",".join(f"{role}:NAME" for role in max(forms, key=len))
        return MissingColumns(
            f"{where}: data={config.kind} needs the columns {needs}, but found {found}. "
            f"Add what is missing, or say which is which, as in 'data.columns={{{example}}}'."
        )


def _without_lists(config: DataConfig) -> DataConfig:
    """Each column of a list has been made a role under its own name."""
    return replace(config, columns={role: name for role, name in config.columns.items() if isinstance(name, str)})


def _called(
    wanted: str,
    names: Mapping[int, str],
    role: str,
    where: str,
    spellings: Sequence[Callable[[str], str]] = (str, plain),
) -> list[int]:
    """The column with that name in the first of the `spellings` that finds one."""
    for spelling in spellings:
        matches = [index for index, name in names.items() if spelling(name) == spelling(wanted)]
        if len(matches) > 1:
            raise RefusedError(
                f"{where}: the columns {[names[index] for index in matches]} could each be the {role}. Rename one."
            )
        if matches:
            return matches
    return []


def _find_nested(wanted: str, names: Mapping[int, str], role: str, where: str) -> Place | None:
    """Of a name such as translation.en or answers.text[0]."""
    column, *keys = re.sub(r"\[(-?[0-9]+)\]", r".\1", wanted).split(".")
    return Place(found[0], tuple(keys)) if keys and (found := _called(column, names, role, where)) else None


class MissingColumns(RefusedError):
    pass
