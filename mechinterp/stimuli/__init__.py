"""Texts and their expected counts. Imports nothing from the rest of the package."""

from collections.abc import Callable, Iterator
from functools import cache

from mechinterp.stimuli import core
from mechinterp.stimuli import further as arms
from mechinterp.stimuli.item import CONTROL, FAMILIES, REPEATED, Item

__all__ = ["CONTROL", "FAMILIES", "REPEATED", "SETS", "VERSION", "Item", "items_of"]

VERSION = 1  # rises whenever an existing item's text or expected count changes

SETS: dict[str, Callable[[], Iterator[Item]]] = {
    "core": core.core_items,
    "never-cycled": arms.never_cycled_items,
    "extension": arms.extension_items,
    "period": arms.period_items,
    "shuffled": arms.shuffled_items,
    "punctuation": arms.punctuation_items,
}


@cache
def items_of(set_name: str) -> tuple[Item, ...]:
    return tuple(SETS[set_name]())
