"""A condition is how a take is made: with other sampling, with edits, or under a repair."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

from mechinterp.errors import UserError, unknown
from mechinterp.repair import Repair, repair_names, require_known
from mechinterp.stimuli import Item

if TYPE_CHECKING:
    from mechinterp.engine.control import Chooser, Controller
    from mechinterp.engine.hooks import Intervention

    Edits = Intervention | Sequence[Intervention]

_VALUED = {
    "penalty": "repetition_penalty",
    "temperature": "temperature",
    "top-k": "top_k",
    "top-p": "top_p",
    "repetition-aware": "repetition_aware",
    "duration-noise": "duration_noise",
    "rate": "rate",
    "steps": "steps",
    "guidance": "guidance",
}
_KNOCK_OUT = re.compile(r"knock-out=([0-9]+\.[0-9]+(?:\+[0-9]+\.[0-9]+)*)")
_NAME = r"\w(?:[\w .=+-]{0,46}\w)?"  # it becomes part of file names
_FROM_PYTHON = re.compile(rf"({_NAME})#[0-9a-f]{{8}}")


@dataclass(frozen=True, eq=False)
class Condition:
    """`edits` is an edit, a list of them, or a function from (item, seed) to either.

    `repair` is a repair or its name, a controller, or a function from (item, seed) to a controller.
    """

    name: str = ""
    sampling: Mapping[str, Any] = field(default_factory=dict)
    edits: "Edits | Callable[[Item, int], Edits]" = ()
    repair: "str | Repair | Controller | Callable[[Item, int], Controller | Chooser] | None" = None
    oracle_duration: bool = False
    columns: dict[str, Any] = field(default_factory=dict)  # that describe it in an experiment's own table

    def __post_init__(self) -> None:
        if hasattr(self.sampling, "model_dump"):  # an mi.Sampling; `score` must not wait for pydantic
            object.__setattr__(self, "sampling", self.sampling.model_dump(exclude_unset=True))
        if not isinstance(self.sampling, Mapping):
            raise UserError(
                f"The sampling of {self.name!r} must be a dict of settings. Give edits as edits=."
            )
        if isinstance(self.repair, str):
            require_known(self.repair)
        if self.text_repair and self.edits:
            raise UserError(f"A repair changes the text and the frames, so {self.name!r} can take no edits.")
        if not (
            self.repair is None or self.text_repair or callable(self.repair) or hasattr(self.repair, "choose")
        ):
            raise UserError(
                f"The repair of {self.name!r} must be a repair's name, a controller, or a function of "
                "(item, seed) that gives a controller."
            )

    @property
    def text_repair(self) -> str | Repair | None:
        """The repair, unless it is a controller alone, which leaves the text as it is."""
        return self.repair if isinstance(self.repair, str | Repair) else None

    def controller_for(self, item: Item, seed: int) -> "Controller | Chooser | None":
        if isinstance(self.repair, str | Repair):
            return None
        return self.repair(item, seed) if callable(self.repair) else self.repair

    def edits_for(self, item: Item, seed: int) -> "Sequence[Intervention]":
        edits = self.edits(item, seed) if callable(self.edits) else self.edits
        edits = edits if isinstance(edits, Sequence) else [edits]
        if any(getattr(edit, "take", None) is not None for edit in edits):
            raise UserError(
                f"An edit of {self.name!r} names a take. To edit some alone, give a function of (item, seed)."
            )
        return edits


class Request(NamedTuple):
    """One take that is wanted."""

    item: Item
    seed: int
    condition: str = ""  # as the settings write it

    @property
    def id(self) -> str:
        return take_id(self.item.id, self.seed, name_of(self.condition))

    @property
    def plain(self) -> "Request":
        return self._replace(condition="")


def take_id(item_id: str, seed: int, condition: str) -> str:
    return f"{item_id}_s{seed}{'@' * bool(condition)}{condition}"


_FIXED = {
    condition.name: condition
    for condition in (
        Condition(),
        Condition("greedy", {"temperature": 0.0}),
        Condition("repetition-aware", {"repetition_aware": 0.1}),
        Condition("oracle-duration", oracle_duration=True),
    )
}


def name_of(written: str) -> str:
    return written.partition("#")[0]


def is_from_python(written: str) -> bool:
    return _FROM_PYTHON.fullmatch(written) is not None


def as_written(condition: Condition) -> str:
    """Code cannot be stored or compared, so each time that it is given it gets a new mark, and new takes."""
    if not isinstance(condition.name, str) or not re.fullmatch(_NAME, condition.name):
        raise UserError(
            f"A condition's name is up to 48 letters, digits, spaces and .=+-, not {condition.name!r}."
        )
    return f"{condition.name}#{uuid4().hex[:8]}"


def parsed(written: str) -> Condition:
    """From a study file's words, such as "greedy", "penalty=1.3", "repair=split" or "knock-out=3.0+3.2"."""
    name, _, value = written.partition("=")
    if written in _FIXED:
        return _FIXED[written]
    if name in _VALUED and re.fullmatch(r"[0-9]+(\.[0-9]+)?", value):
        return Condition(written, {_VALUED[name]: float(value)})
    if name == "repair":
        return Condition(written, repair=value)
    if _KNOCK_OUT.fullmatch(written):
        from mechinterp.engine.edits import knock_out
        from mechinterp.engine.sites import ALL_FRAMES

        heads = (map(int, head.split(".")) for head in value.split("+"))
        return Condition(written, edits=[knock_out(block, ALL_FRAMES, head) for block, head in heads])
    forms = [*filter(None, _FIXED), *(f"{name}=NUMBER" for name in _VALUED), "knock-out=BLOCK.HEAD"]
    raise unknown("condition", written, [*forms, *(f"repair={name}" for name in repair_names())])
