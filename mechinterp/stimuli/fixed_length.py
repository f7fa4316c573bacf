"""Items in which k varies and the number of words does not.

A slot of 32 words holds one run of k copies, among words that never repeat. Every word of it has two
syllables and is drawn afresh for each item, the repeated one too, so neither the time that the slot takes
nor any one word tells k. Each k has its runs centred on the same places.
"""

import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import TypeVar

from mechinterp.stimuli.core import CARRIERS
from mechinterp.stimuli.item import Item, StimulusSet

SLOT_WORDS = 32
_COUNTS = (2, 4, 6, 8, 12, 16)  # even, so that runs of any length can share a centre
_CENTRES = (9, 10, 11, 13, 14, 15, 17, 18, 19, 21, 22, 23)  # the longest run has a word on either side
_VARIANTS = ("a", "b")
_WORDS = """
really truly fairly gently slowly calmly sharply warmly hardly neatly simply proudly firmly quickly sadly
loudly softly kindly briefly gladly deeply bravely closely darkly brightly chiefly coldly early faintly
fondly broadly frankly freely gravely fully harshly highly hugely humbly justly keenly largely lately
mainly mildly mostly nearly nicely oddly plainly poorly promptly purely richly roughly rudely safely
scarcely shortly slightly smoothly sternly stiffly strangely surely sweetly swiftly thickly tightly
vaguely vastly widely wisely clearly
"""
Value = TypeVar("Value")


def _shuffled(values: Sequence[Value], seed: str) -> list[Value]:
    # Only Random.random() is promised to give the same stream in every Python version.
    draw = random.Random(seed).random
    return sorted(values, key=lambda _: draw())


def fixed_length_items() -> Iterator[Item]:
    words, cells = _WORDS.split(), list(product(CARRIERS, _VARIANTS))
    targets = iter(_shuffled(words, "targets"))  # no word is the repeated one twice
    centres = {k: dict(zip(cells, _shuffled(_CENTRES, f"centres {k}"), strict=True)) for k in _COUNTS}
    for template, k, variant in product(CARRIERS, _COUNTS, _VARIANTS):
        carrier = replace(CARRIERS[template], target=next(targets))
        item_id, run = f"{carrier.item_id('fl', k)}_{variant}", [carrier.target] * k
        fillers = [word for word in _shuffled(words, item_id) if word != carrier.target][: SLOT_WORDS - k]
        start = centres[k][template, variant] - k // 2
        yield carrier.item(item_id, run, variant, " ".join([*fillers[:start], *run, *fillers[start:]]))


FIXED_LENGTH = StimulusSet(fixed_length_items, main=False, paired=False, fixed_length=True, language="en")
