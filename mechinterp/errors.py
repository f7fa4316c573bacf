"""The one exception that means "the input is at fault", and its usual wording."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import ValidationError


class UserError(ValueError):
    """A mistake the user can fix. The command line prints the message and exits with status 2."""


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """An error for a name that is not among `known`, suggesting the nearest one."""
    choices = list(known)
    nearest = get_close_matches(name.lower(), choices, n=1)
    if nearest:
        return UserError(f"Unknown {kind} {name!r}. Did you mean {nearest[0]!r}?")
    shown = ", ".join(choices[:20]) + (", ..." if len(choices) > 20 else "")
    return UserError(f"Unknown {kind} {name!r}. Choose from: {shown}.")


def invalid(error: "ValidationError", known: Iterable[str], table: str = "") -> UserError:
    """The first fault that pydantic found in some settings, in one line."""
    fault = error.errors()[0]
    name = ".".join(str(part) for part in (table, *fault["loc"]) if part and isinstance(part, str))
    if fault["type"] == "extra_forbidden":
        return unknown("setting", str(fault["loc"][-1]), known)
    if fault["type"] == "missing":
        return UserError(f"The setting {name!r} is required.")
    if fault["type"] == "value_error":
        return UserError(str(fault["ctx"]["error"]))
    return UserError(f"Setting {name!r} cannot be {reprlib.repr(fault['input'])}. {fault['msg']}.")


def out_of_memory(name: str) -> UserError:
    return UserError(f"{name} ran out of memory on its GPU. Free some, or lower budget_s or batch_size.")
