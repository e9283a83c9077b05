"""Finding which column plays which role."""

import re
import unicodedata
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pipetrain.config.schema import DataConfig
from pipetrain.data.context import SourceContext
from pipetrain.utils.errors import RefusedError, suggest


def plain(name: str) -> str:
    """A column's name without its case, spaces, hyphens and underscores."""
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


def by_role(
    names: Sequence[str], cells: Sequence[Any], roles: Mapping[str, int]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """A row's values by role, and the rest by name."""
    unused = {name: cell for index, (name, cell) in enumerate(zip(names, cells)) if index not in roles.values()}
    return {role: cells[index] for role, index in roles.items()}, unused


@dataclass(frozen=True)
class Columns:
    forms: tuple[tuple[str, ...], ...]  # the sets of roles that make a whole record
    aliases: Mapping[str, tuple[str, ...]]  # for every role, what else its column is commonly called
    optional: tuple[str, ...] = ()
    pairs: tuple[tuple[str, str], ...] = ()  # an alias, and the column that must stand beside it for it to count

    def check(self, config: DataConfig) -> None:
        for role in config.columns:
            if role not in self.aliases:
                raise RefusedError(
                    f"data.columns.{role}: data={config.kind} has the roles {', '.join(self.aliases)}."
                    f"{suggest(role, self.aliases)}"
                )

    def require(self, names: Sequence[str], context: SourceContext, where: str) -> dict[str, int]:
        if (roles := self.match(names, context, where)) is None:
            raise self.not_found(names, context.data, where)
        return roles

    def match(self, names: Sequence[str], context: SourceContext, where: str) -> dict[str, int] | None:
        """Each role's index in `names`, or None if they do not make a whole record."""
        config, present = context.data, set(map(plain, names))
        alone = {alias for alias, partner in self.pairs if plain(partner) not in present}
        for form in self._forms(config):
            found: dict[str, int] = {}
            rivals: dict[int, str] = {}  # columns under another alias of a role that an alias fills
            # The user's choices come first, so that no other role takes their columns.
            for role in sorted(dict.fromkeys((*form, *self.optional)), key=lambda role: role not in config.columns):
                free = {index: name for index, name in enumerate(names) if index not in found.values()}
                if candidates := self._find(role, free, alone, config, where):
                    found[role] = candidates[0]
                    rivals |= dict.fromkeys(candidates[1:], role)
            if all(role in found for role in (*form, *config.columns)):
                for index, role in rivals.items():
                    if context.rules.version > 1 and index not in found.values():  # version 1 took the first alias
                        raise RefusedError(
                            f"{where}: the columns {names[found[role]]!r} and {names[index]!r} could each be the "
                            f"{role}. Say which, as in data.columns.{role}=NAME."
                        )
                return found
        return None

    def knows(self, name: str) -> bool:
        return any(plain(name) == plain(one) for role, others in self.aliases.items() for one in (role, *others))

    def _forms(self, config: DataConfig) -> list[tuple[str, ...]]:
        chosen = [form for form in self.forms if set(config.columns) <= {*form, *self.optional}]
        return sorted(chosen or self.forms, key=config.columns.keys().isdisjoint)

    def _find(
        self, role: str, names: Mapping[int, str], unusable: Collection[str], config: DataConfig, where: str
    ) -> list[int]:
        """The column under the role's own name, or else those under its aliases."""

        def called(wanted: str, spelling: Callable[[str], str] = plain) -> list[int]:
            matches = [index for index, name in names.items() if spelling(name) == spelling(wanted)]
            if len(matches) > 1:
                raise RefusedError(
                    f"{where}: the columns {[names[index] for index in matches]} could each be the {role}. Rename one."
                )
            return matches

        wanted = config.columns.get(role, role)
        own = called(wanted, str) or called(wanted)
        if own or role in config.columns:
            return own
        return [index for alias in self.aliases[role] if alias not in unusable for index in called(alias)]

    def not_found(self, names: Sequence[str], config: DataConfig, where: str) -> "MissingColumns":
        forms = self._forms(config)
        roles = [dict.fromkeys((*form, *config.columns)) for form in forms]
        needs = ", or ".join(" and ".join(repr(config.columns.get(role, role)) for role in form) for form in roles)
        example = ",".join(f"{role}:NAME" for role in forms[-1])
        return MissingColumns(
            f"{where}: data={config.kind} needs the columns {needs}, but found {[name[:40] for name in names[:20]]}. "
            f"Add what is missing, or say which is which, as in 'data.columns={{{example}}}'."
        )


class MissingColumns(RefusedError):
    pass
