"""Quote a user's text in an error message, briefly."""

from collections.abc import Sequence

_CHARACTERS = 40
_NAMES = 8


def excerpt(value: object) -> str:
    text = str(value)
    return repr(text if len(text) <= _CHARACTERS else f"{text[:_CHARACTERS]}...")


def listing(names: Sequence[str]) -> str:
    rest = f" and {len(names) - _NAMES} more" if len(names) > _NAMES else ""
    return ", ".join(map(excerpt, names[:_NAMES])) + rest
