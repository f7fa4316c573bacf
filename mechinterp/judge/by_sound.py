"""Finding an item's words in CTC posteriors, however the greedy transcript spells them.

One Viterbi pass chooses, stretch by stretch, between the recogniser's own best path and the letters
of one of the item's words, which earn a bonus. Nothing favours any count or any order.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mechinterp.judge.spellings import spellings


@dataclass(frozen=True)
class Alphabet:
    symbols: tuple[str, ...]  # lower case, by output index; "" for special tokens
    blank: int
    delimiter: int

    def spell(self, word: str) -> list[int] | None:
        """The symbols that write `word`, or None if the recogniser lacks one of its letters."""
        index = {symbol: i for i, symbol in enumerate(self.symbols)} | {" ": self.delimiter}
        return [index[letter] for letter in word] if set(word) <= set(index) else None


@dataclass(frozen=True)
class Bonus:
    """How far, in nats, a word may fall below the best path and still be heard.

    Chosen on the development voice and words of benchmarks/known_audio.py.
    """

    per_word: float = 4.0
    per_letter: float = 1.0
    unspaced_penalty: float = 2.0  # for following another of the item's words with no delimiter


BONUS = Bonus()


class Spot(NamedTuple):
    word: str
    first_frame: int
    last_frame: int


class _Path(NamedTuple):
    score: float
    spots: tuple | None  # a linked list, newest first: (spot, earlier spots)


def _better(a: _Path, b: _Path) -> _Path:
    return a if a.score >= b.score else b


class _Chains:
    """Every spelling as a row of CTC states (letter, blank, letter, blank), laid end to end."""

    def __init__(self, words: Iterable[str], alphabet: Alphabet, bonus: Bonus) -> None:
        listed = list(dict.fromkeys(words))
        spelt = [
            (word, letters)
            for word in listed
            for spelling in spellings(word)
            if (spelling == word or spelling not in listed) and (letters := alphabet.spell(spelling))
        ]
        self.words = [word for word, _ in spelt]
        self.symbols = np.array(
            [s for _, letters in spelt for letter in letters for s in (letter, alphabet.blank)], int
        )
        sizes = np.array([2 * len(letters) for _, letters in spelt], int)
        self.last_blank = np.cumsum(sizes) - 1
        self.first = self.last_blank + 1 - sizes
        self.ends = np.stack([self.last_blank, self.last_blank - 1], axis=1).ravel()
        sounded = [len(letters) - letters.count(alphabet.delimiter) for _, letters in spelt]
        self.bonus = bonus.per_word + bonus.per_letter * np.array(sounded)
        self.is_letter = np.arange(len(self.symbols)) % 2 == 0
        # A blank may be skipped only between two different letters.
        can_skip = self.is_letter & (self.symbols != np.roll(self.symbols, 2))
        can_skip[self.first] = False
        self.skip_cost = np.where(can_skip, 0.0, -np.inf)


def spot_words(
    posteriors: Float[np.ndarray, "frame symbol"],
    alphabet: Alphabet,
    words: Iterable[str],
    bonus: Bonus = BONUS,
    spaced: bool = True,
) -> list[Spot]:
    """Each occurrence of any of `words`, in the order spoken.

    An occurrence is a whole word between delimiters, unless the script is not `spaced`.
    """
    chains = _Chains(words, alphabet, bonus)
    if not chains.words:
        return []
    # Cutting one word into two shorter ones must not earn a second bonus.
    joining_cost = bonus.per_word + bonus.unspaced_penalty
    other = np.delete(posteriors, alphabet.delimiter, axis=1).max(1, initial=-np.inf)
    states = np.arange(len(chains.symbols))
    padded = np.full(len(states) + 2, -np.inf)
    score = padded[2:]
    began = np.zeros(len(states), int)  # the frame at which each state's word was entered
    last_letter = np.zeros(len(states), int)
    entries: list[tuple | None] = []  # the spots behind a word entered at each frame
    between = _Path(0.0, None)  # after a delimiter, or at the start of the clip
    garbage = _Path(-np.inf, None)  # inside some other word

    def leaving(candidates: np.ndarray, per_word: int) -> _Path:
        best = int(score[candidates].argmax())
        state = candidates[best]
        spot = Spot(chains.words[best // per_word], int(began[state]), int(last_letter[state]))
        return _Path(float(score[state]), (spot, entries[spot.first_frame] if entries else None))

    for t, frame in enumerate(posteriors):
        finished, adjoining = leaving(chains.ends, 2), leaving(chains.last_blank, 1)
        if not spaced:
            between = _better(_better(between, garbage), adjoining)
        entry = _better(between, _Path(adjoining.score - joining_cost, adjoining.spots))
        entries.append(entry.spots)

        step, skip = padded[1:-1].copy(), padded[:-2] + chains.skip_cost
        step[chains.first] = entry.score + chains.bonus
        moved = np.maximum(step, skip)
        source = states - (moved > score) * (1 + (skip > step))
        entered = chains.first[source[chains.first] != chains.first]
        score[:] = np.maximum(moved, score) + frame[chains.symbols]
        began = began[source]
        began[entered] = t
        last_letter = np.where(chains.is_letter, t, last_letter[source])

        outside = _better(between, garbage)
        closing = _better(outside, finished)
        between = _better(
            _Path(between.score + float(frame[alphabet.blank]), between.spots),
            _Path(closing.score + float(frame[alphabet.delimiter]), closing.spots),
        )
        garbage = _Path(outside.score + float(other[t]), outside.spots)

    link = _better(_better(between, garbage), leaving(chains.ends, 2)).spots
    spots = []
    while link:
        spot, link = link
        spots.append(spot)
    return spots[::-1]
