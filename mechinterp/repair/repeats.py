"""Finding runs: a unit of words, said more times in a row than a model can be trusted to count."""

from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, compress, pairwise
from typing import NamedTuple

import numpy as np
import regex

from mechinterp.repair.words import Word, words_in

_SAFE_COPIES = 3  # a unit that is said more often makes a run
SHOWN_COPIES = 2  # the most that a repair shows a model at once
_LONGEST_UNIT, _CHARACTERS_A_WORD = 12, 3  # in words; in a script without spaces
_OPENING_MARKS = regex.compile(r"(?r)[\p{Ps}\p{Pi}¿¡]*")


class Run(NamedTuple):
    first: int  # its first word's place in the text
    period: int  # the words in a copy
    copies: int  # whole ones

    def start_of(self, copy: int) -> int:
        return self.first + copy * self.period


def _is_mid_number(words: Sequence[Word], place: int) -> bool:
    word, before = words[place], words[place - 1]
    return word.kind == "digit" and before.kind in ("digit", "number") and before.end == word.start


def runs_in(words: Sequence[Word]) -> list[Run]:
    """From left to right, without overlap. Of those that start on one word, the shortest period wins."""
    if max(Counter(word.key for word in words).values(), default=0) <= _SAFE_COPIES:
        return []
    ids: dict[str, int] = {}
    keys = np.array([ids.setdefault(word.key, len(ids)) for word in words], int)
    size = np.cumsum([0, *(1 if word.kind == "character" else _CHARACTERS_A_WORD for word in words)])
    said = np.cumsum([0, *(word.kind != "symbol" for word in words)])
    others = np.cumsum([0, *(word.kind != "digit" for word in words)])
    mid_number = np.array([_is_mid_number(words, place) for place in range(len(words))])
    periods, copies = np.zeros((2, len(words)), int)
    longest = _LONGEST_UNIT * _CHARACTERS_A_WORD
    for period in range(min(longest, len(words) // (_SAFE_COPIES + 1)), 0, -1):
        at = np.arange(len(words) - period)
        breaks = np.where(keys[:-period] == keys[period:], len(at), at)
        count = 1 + (np.minimum.accumulate(breaks[::-1])[::-1] - at) // period
        # Symbols alone, as in a rule of asterisks, may not be said at all.
        fits = (size[at + period] - size[at] <= longest) & (said[at + period] > said[at])
        fits &= ~mid_number[at] | (others[at + period] == others[at])  # only digits alone cut a number
        found = at[fits & (count > _SAFE_COPIES)]
        periods[found], copies[found] = period, count[found]
    runs: list[Run] = []
    for first in np.flatnonzero(periods).tolist():
        if not runs or first >= runs[-1].start_of(runs[-1].copies):
            runs.append(Run(first, int(periods[first]), int(copies[first])))
    return runs


class Reading(NamedTuple):
    text: str
    words: list[Word]
    runs: list[Run]

    def cut_before(self, place: int) -> int:
        """The character at which a word begins, counting the quotes and brackets that open with it."""
        start, end = self.words[place - 1].end, self.words[place].start
        if spaces := [at for at in range(start, end) if self.text[at].isspace()]:
            return spaces[-1] + 1
        return _OPENING_MARKS.match(self.text, start, end).start()


def reading_of(text: str, aloud: bool) -> Reading:
    """To be read `aloud`, the digits of a run get spaces between them: cut short, 7777 would be a number."""
    runs = runs_in(words := words_in(text))
    if not (aloud and any(word.kind == "digit" for word in words)):
        return Reading(text, words, runs)
    cuts_at = (run.start_of(copy) for run in runs for copy in range(1, run.copies))
    strings = np.cumsum([0, *(b.kind != "digit" or a.end < b.start for a, b in pairwise(words))]).tolist()
    spelt = {strings[place] for place in cuts_at if _is_mid_number(words, place)}
    parted = [False, *(a == b in spelt for a, b in pairwise(strings))]  # from the word before
    cuts = [word.start for word in compress(words, parted)]
    spaced = " ".join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))
    moved = [
        x._replace(start=x.start + by, end=x.end + by)
        for x, by in zip(words, accumulate(parted), strict=True)
    ]
    return Reading(spaced, moved, runs)
