"""Finding which column plays which role."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from pipetrain.config.schema import DataConfig
from pipetrain.errors import RefusedError, suggest


def _plain(name: str) -> str:
    return re.sub(r"[\s_\-\ufeff\u200b]+", "", unicodedata.normalize("NFKC", name)).casefold()


@dataclass(frozen=True)
class Columns:
    forms: tuple[tuple[str, ...], ...]  # the sets of roles that make a whole record
    aliases: Mapping[str, tuple[str, ...]]  # for every role, what else its column is commonly called
    optional: tuple[str, ...] = ()

    def check(self, config: DataConfig) -> None:
        for role in config.columns:
            if role not in self.aliases:
                raise RefusedError(
                    f"data.columns.{role}: data={config.kind} has the roles {', '.join(self.aliases)}."
                    f"{suggest(role, self.aliases)}"
                )

    def match(self, names: Sequence[str], config: DataConfig, where: str) -> dict[str, int] | None:
        """Each role's index in `names`, or None if they do not make a whole record."""
        for form in self._forms(config):
            found: dict[str, int] = {}
            # The user's choices come first, so that no other role takes their columns.
            for role in sorted((*form, *self.optional), key=lambda role: role not in config.columns):
                free = {index: name for index, name in enumerate(names) if index not in found.values()}
                if (index := self._find(role, free, config, where)) is not None:
                    found[role] = index
            if all(role in found for role in (*form, *config.columns)):
                return found
        return None

    def knows(self, name: str) -> bool:
        return any(_plain(name) == _plain(one) for role, others in self.aliases.items() for one in (role, *others))

    def _forms(self, config: DataConfig) -> list[tuple[str, ...]]:
        chosen = [form for form in self.forms if set(config.columns) <= {*form, *self.optional}]
        return chosen or list(self.forms)

    def _find(self, role: str, names: Mapping[int, str], config: DataConfig, where: str) -> int | None:
        wanted = config.columns.get(role, role)
        aliases = () if role in config.columns else self.aliases[role]
        for matches in (
            [index for index, name in names.items() if name == wanted],
            *([index for index, name in names.items() if _plain(name) == _plain(one)] for one in (wanted, *aliases)),
        ):
            if len(matches) > 1:
                raise RefusedError(
                    f"{where}: the columns {[names[index] for index in matches]} could each be the {role}. Rename one."
                )
            if matches:
                return matches[0]
        return None

    def not_found(self, names: Sequence[str], config: DataConfig, where: str) -> RefusedError:
        forms = self._forms(config)
        roles = [dict.fromkeys((*form, *config.columns)) for form in forms]
        needs = ", or ".join(" and ".join(repr(config.columns.get(role, role)) for role in form) for form in roles)
        example = ",".join(f"{role}:NAME" for role in forms[0])
        return RefusedError(
            f"{where}: data={config.kind} needs the columns {needs}, but found {[name[:40] for name in names[:20]]}. "
            f"Add what is missing, or say which is which, as in 'data.columns={{{example}}}'."
        )
