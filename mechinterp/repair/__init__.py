"""Repairs: ways to have a model say a text that it would miscount. They know no model family."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from mechinterp.errors import UserError, unknown
from mechinterp.registered import imported, registry

if TYPE_CHECKING:
    from mechinterp.backbones.protocol import Model
    from mechinterp.engine.control import Controller

BUILT_IN = {
    "treadmill": "mechinterp.repair.treadmill:TREADMILL",
    "split": "mechinterp.repair.split:SPLIT",
}


class Part(NamedTuple):
    """One thing for the model to say. The parts of a text are said apart, and joined."""

    text: str
    controller: "Controller | None" = None
    # Where the model writes text: what follows this part, and what is added to it for the model alone.
    gap: str = " "
    closing: str = ""


@dataclass(frozen=True)
class Repair:
    """docs/repair.md describes each field."""

    name: str
    parts: Callable[["Model", str], Sequence[Part]]  # none for a text that needs no repair
    check: Callable[["Model"], object] = lambda model: None  # raises if the model cannot take it
    fallback: "str | Repair | None" = None  # for the takes that it gives up


def repair_names() -> list[str]:
    return list(registry("repairs", BUILT_IN))


def require_known(name: str) -> None:
    """Without loading the repair, and so torch."""
    if name not in repair_names():
        raise unknown("repair", name, repair_names())


def repair_of(given: str | Repair) -> Repair:
    if isinstance(given, str):
        require_known(given)
        given = imported(given, registry("repairs", BUILT_IN)[given])
    if not isinstance(given, Repair):
        raise UserError(f"A repair is an mi.Repair or one of {', '.join(repair_names())}, not {given!r}.")
    return given
