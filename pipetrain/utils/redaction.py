"""Showing `${oc.env:NAME}` in place of the variable's value, in whatever a run prints or quotes."""

import json
import os
import re
import sys
import traceback
import urllib.parse
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from pipetrain.utils.errors import RefusedError, RunError
from pipetrain.utils.streams import filtering

VARIABLE = re.compile(r"oc\.env\s*:\s*[\\'\"]*([\w.-]+)")
_CREDENTIAL_NAME = re.compile(r"token$|secret|passw|passphrase", re.IGNORECASE)
_SUSPECT_NAME = re.compile(r"(^|_)(token|auth\w*|cred\w*|pass|pat|pin)(_|$)|key$", re.IGNORECASE)
_RANDOM = re.compile(r"(?=[a-z]*\d)[a-z\d]{16,}|[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}", re.IGNORECASE)
_LOGIN = re.compile(r"://([^/@\s]+)@")
_NUMBER = re.compile(r"[-+]?[\d.]+(e[-+]?\d+)?", re.IGNORECASE)
_WHOLE_WORD = r"(?<![^\W_]){}(?![^\W_])"

_active: list[Mapping[str, str]] = []


def variables_in(value: Any) -> dict[str, str]:
    """The environment variables that any text in `value` refers to, with their values."""
    return {name: os.environ[name] for name in VARIABLE.findall(str(value)) if name in os.environ}


def is_credential(name: str, value: str) -> bool:
    """Whether the value of this variable or key grants access, rather than saying what to train."""
    if _CREDENTIAL_NAME.search(name):
        return True
    if len(value) < 8 or _NUMBER.fullmatch(value):
        return False
    is_path = value.startswith(("/", "./", "../", "~"))
    return bool(_SUSPECT_NAME.search(name) or _LOGIN.search(value) or (_RANDOM.search(value) and not is_path))


def is_distinctive(name: str, value: str) -> bool:
    """Whether the value can be told from other text. A number or a short word turns up in any output."""
    if is_credential(name, value):
        return len(value.strip()) >= 6
    return len(value.strip()) >= 8 and not (_NUMBER.fullmatch(value) or re.fullmatch(r"[a-z]{,10}", value))


def spellings(name: str, value: str, reference: str) -> dict[str, str]:
    """The ways in which a message may quote the value, each with the reference that is shown in its place."""
    if not is_distinctive(name, value):
        return {}
    quoted = urllib.parse.quote(value, safe="", errors="surrogateescape")
    forms = [value, value.strip(), repr(value)[1:-1], json.dumps(value)[1:-1], quoted]
    forms.append(os.path.normpath(os.path.expanduser(value)))
    if is_credential(name, value):
        forms += [*value.splitlines(), *_RANDOM.findall(value), *_LOGIN.findall(value)]
    return {form: reference for form in forms if len(form.strip()) >= 6}


def hidden_values(variables: Mapping[str, str]) -> dict[str, str]:
    found = (spellings(name, value, f"${{oc.env:{name}}}") for name, value in variables.items())
    return {form: reference for forms in found for form, reference in forms.items()}


def any_of(texts: Mapping[str, str]) -> str:
    """A pattern for the longest of the texts. A short one must not be part of a longer word."""
    longest_first = sorted(texts, key=len, reverse=True)
    patterns = (("{}" if len(text) >= 12 else _WHOLE_WORD).format(re.escape(text)) for text in longest_first)
    return "|".join(patterns) or "(?!)"


def now_hidden() -> dict[str, str]:
    return {form: reference for hidden in _active for form, reference in hidden.items()}


def conceal(text: str, also: Mapping[str, str] | None = None) -> str:
    hidden = {**now_hidden(), **(also or {})}
    return re.sub(any_of(hidden), lambda match: hidden[match[0]], text) if hidden else text


@contextmanager
def concealing(hidden: Mapping[str, str]) -> Iterator[None]:
    """Inside, `conceal` hides these texts, and is applied to the standard streams and to any exception that leaves."""
    if not hidden:
        yield
        return
    _active.append(hidden)
    try:
        with filtering(sys.stdout, conceal), filtering(sys.stderr, conceal):
            yield
    except Exception as error:
        whole = "".join(traceback.format_exception(error))
        if conceal(whole) == whole:
            raise
        from pipetrain.utils.tracebacks import format_traceback, message_of

        kind = RefusedError if isinstance(error, RefusedError) else RunError
        raise kind(conceal(message_of(error) if isinstance(error, kind) else format_traceback(error))) from None
    finally:
        _active.remove(hidden)
