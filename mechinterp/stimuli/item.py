"""One text to be spoken, with what counting it should give."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

REPEATED = "word_rep"
CONTROL = "control_word"
FAMILIES = (REPEATED, CONTROL, "sentence_rep", "twisters", "numbers")


@dataclass(frozen=True)
class Item:
    id: str
    family: str
    template: str
    text: str
    k: int
    target: str
    expected: int
    units: tuple[str, ...]  # the words to be counted, in order; empty for tongue twisters
    set: str = "core"  # given by the registry
    variant: str = ""  # the rotation, order or punctuation within its set
    period: int = 1  # distinct units before the list cycles; k when it never does

    @property
    def counted_words(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.units)) or (self.target,)


@dataclass(frozen=True)
class StimulusSet:
    """Sets never pool. The defaults suit one of repeated items with their controls."""

    items: Callable[[], Iterable[Item]]
    main: bool = True  # its word arms have a gap of their own, and get conditions and likelihoods
    paired: bool = True  # one item of each arm in a cell: they are captured, and left out together
    extends_core: bool = False  # it carries on the core's counts, with controls that never cycle
    language: str | None = None  # for a judge that would otherwise detect it
    fixed_budget: int = 2048  # frames, under the paper's method
    fixed_length: bool = (
        False  # k varies and the length does not: it is captured, and duration tells no count
    )


@dataclass(frozen=True)
class Carrier:
    """A sentence with a slot for k words."""

    template: str
    prefix: str
    target: str
    suffix: str
    pool: tuple[str, ...]

    def item(self, item_id: str, units: Sequence[str], variant: str = "", block: str | None = None) -> Item:
        """Fill the slot with `units`, or with `block` if they are written some other way."""
        distinct = len(set(units))
        parts = (self.prefix, block or " ".join(units), self.suffix)
        return Item(
            id=item_id,
            family=REPEATED if distinct == 1 else CONTROL,
            template=self.template,
            text=" ".join(part for part in parts if part),
            k=len(units),
            target=self.target,
            expected=len(units),
            units=tuple(units),
            variant=variant,
            period=distinct,
        )

    def item_id(self, kind: str, k: int, digits: int = 2) -> str:
        return f"{kind}_{self.target}_{self.template}_k{k:0{digits}d}"


def cycle(block: Sequence[str], k: int) -> list[str]:
    return [block[i % len(block)] for i in range(k)]
