"""Texts and their expected counts, in registered sets."""

import re
from dataclasses import replace
from functools import cache

from mechinterp.errors import UserError
from mechinterp.registered import imported, registry
from mechinterp.stimuli.item import CONTROL, FAMILIES, REPEATED, Item, StimulusSet

__all__ = ["CONTROL", "FAMILIES", "REPEATED", "VERSION", "Item", "items_of", "set_called", "set_names"]

VERSION = 1  # rises whenever an existing item's text or expected count changes
CUSTOM = "custom"  # the set of a user's stimulus file
_SETS = {
    "core": "mechinterp.stimuli.core:CORE",
    "never-cycled": "mechinterp.stimuli.further:NEVER_CYCLED",
    "extension": "mechinterp.stimuli.further:EXTENSION",
    "period": "mechinterp.stimuli.further:PERIOD",
    "punctuation": "mechinterp.stimuli.further:PUNCTUATION",
    "fixed-length": "mechinterp.stimuli.fixed_length:FIXED_LENGTH",
    "shuffled": "mechinterp.stimuli.further:SHUFFLED",  # slow to build, so searched last for an id
}


def set_names() -> list[str]:
    return list(registry("stimuli", _SETS))


@cache
def set_called(name: str) -> StimulusSet:
    """A stimulus file's set has the default properties, and so has one whose package is not here."""
    path = _SETS.get(name) or (None if name == CUSTOM else registry("stimuli", _SETS).get(name))
    return imported(name, path) if path else StimulusSet(tuple)


@cache
def items_of(set_name: str) -> tuple[Item, ...]:
    items = tuple(replace(item, set=set_name) for item in set_called(set_name).items())
    for item in items:
        # An id names files, and clips and tables are matched to it in lower case.
        if not re.fullmatch(r"[\w-]+", item.id) or item.id != item.id.lower() or item.family not in FAMILIES:
            raise UserError(
                f"The item {item.id!r} of the set {set_name} needs an id of lower-case letters, digits, "
                f"hyphens and underscores, and a family among {', '.join(FAMILIES)}."
            )
    return items
