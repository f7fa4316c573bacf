"""Counting an item's units among the words that were heard."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import regex
from rapidfuzz.distance import LCSseq

from mechinterp.judge.normalise import is_unspaced, paper_words_of, words_of
from mechinterp.stimuli import Item, set_called


class Counts(NamedTuple):
    count: int  # type: ignore[assignment]  # every unit heard, in any order, without bound
    in_order: int  # the longest common subsequence with the requested units
    count_a: int  # the paper's Count A, from the transcript
    count_u: int  # the paper's unbounded recount, from the transcript


def units_among(words: Sequence[str], item: Item) -> list[str]:
    wanted = item.counted_words
    if is_unspaced(item.target):
        longest_first = sorted(wanted, key=len, reverse=True)
        return regex.findall("|".join(map(regex.escape, longest_first)), "".join(words))
    known = set(wanted)
    return [word for word in words if word in known]


def counted_stretch(words: Sequence[str], item: Item) -> slice:
    """The words to count in: all, or at a fixed length the longest run of the target.

    A recogniser that hears a word many times also hears it in the fillers that rhyme with it.
    """
    if not set_called(item.set).fixed_length:
        return slice(None)
    groups = groupby(range(len(words)), words.__getitem__)
    run = max((list(places) for word, places in groups if word == item.target), key=len, default=[])
    return slice(run[0], run[-1] + 1) if run else slice(0)


def ordered_scan(heard: Sequence[str], units: Sequence[str]) -> int:
    found = cursor = 0
    for unit in units:
        if unit in heard[cursor:]:
            cursor = heard.index(unit, cursor) + 1
            found += 1
    return found


def transcript_words(transcript: str, item: Item) -> list[str]:
    """By the paper's normaliser, unless that would destroy the item's own words."""
    plain = all(word.isascii() and word.isalpha() for word in item.counted_words)
    return paper_words_of(transcript) if plain else words_of(transcript)


def count_units(item: Item, transcript: str, by_sound: Sequence[str] | None = None) -> Counts:
    """`by_sound` holds the words found in the audio. Without it, the transcript stands in."""
    written = units_among(transcript_words(transcript, item), item)
    words = words_of(transcript) if by_sound is None else by_sound
    heard = units_among(words[counted_stretch(words, item)], item)
    if len(item.counted_words) == 1:
        return Counts(len(heard), min(len(heard), item.expected), len(written), len(written))
    in_order = LCSseq.similarity(heard, item.units)
    return Counts(len(heard), in_order, ordered_scan(written, item.units), len(written))
