"""The one exception that means "the input is at fault", and its usual wording."""

import reprlib
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from pydantic import BaseModel

Valid = TypeVar("Valid", bound="BaseModel")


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


def validated(kind: type[Valid], settings: Any, table: str = "") -> Valid:
    """`settings` as a pydantic model, or the first fault in them in one line. `table` is their own name."""
    from pydantic import ValidationError

    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
    name = ".".join(part for part in (table, *fault["loc"]) if part and isinstance(part, str))
    if fault["type"] == "extra_forbidden":
        inner = (getattr(field.annotation, "model_fields", ()) for field in kind.model_fields.values())
        raise unknown("setting", str(fault["loc"][-1]), chain(kind.model_fields, *inner))
    if fault["type"] == "missing":
        raise UserError(f"The setting {name!r} is required.")
    if fault["type"] == "value_error":
        raise UserError(str(fault["ctx"]["error"]))
    raise UserError(f"Setting {name!r} cannot be {reprlib.repr(fault['input'])}. {fault['msg']}.")


def out_of_memory(name: str) -> UserError:
    return UserError(f"{name} ran out of memory on its GPU. Free some, or lower budget_s or batch_size.")
