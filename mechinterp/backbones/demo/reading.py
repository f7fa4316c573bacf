"""Speech codes back to words, in time linear in their number."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rapidfuzz.distance import LCSseq, Levenshtein

from mechinterp.backbones.demo.codec import CODES, SILENCE

_OPENING = 3  # codes by which whole renditions are looked up; none is shorter
_CLUE_SIZES = 1, 2  # codes by which damaged renditions are looked up
_MAX_PLACES = 24  # a clue found in more places than this says little, and costs much
_SLACK = 2  # codes by which a damaged word may start or end out of place


class _Rendition(NamedTuple):
    word: str
    codes: str


class _Match(NamedTuple):
    word: str
    start: int
    edits: int


def _as_text(codes: Iterable[int]) -> str:
    """A character for each code that makes a sound, since strings slice, hash and compare fastest."""
    return "".join([chr(code) for code in codes if SILENCE < code < CODES])


class WordReader:
    """Takes whole renditions as they come, and cuts what lies between them by the fewest edits."""

    def __init__(self, renditions: dict[str, list[list[int]]]) -> None:
        known = [_Rendition(word, _as_text(codes)) for word, each in renditions.items() for codes in each]
        self._by_opening: dict[str, list[_Rendition]] = defaultdict(list)
        places = defaultdict(list)
        for rendition in sorted(known, key=lambda each: -len(each.codes)):
            self._by_opening[rendition.codes[:_OPENING]].append(rendition)
            for offset, clue in _clues(rendition.codes):
                places[clue].append((rendition, offset))
        self._places = {clue: each for clue, each in places.items() if len(each) <= _MAX_PLACES}

    def words(self, codes: Iterable[int]) -> list[str]:
        speech, words = _as_text(codes), []
        at = read_to = 0
        while at < len(speech):
            for word, whole in self._by_opening.get(speech[at : at + _OPENING], ()):
                if speech.startswith(whole, at):
                    words += [*self._damaged_words(speech[read_to:at]), word]
                    at = read_to = at + len(whole)
                    break
            else:
                at += 1
        return words + self._damaged_words(speech[read_to:])

    def _damaged_words(self, speech: str) -> list[str]:
        """A code that belongs to no word costs one edit."""
        matches = self._matches_by_end(speech)
        costs = [0]
        last: list[_Match | None] = [None]
        for end in range(1, len(speech) + 1):
            cost, best = costs[-1] + 1, None
            for match in matches.get(end, ()):
                if (total := costs[match.start] + match.edits) < cost:
                    cost, best = total, match
            costs.append(cost)
            last.append(best)
        words, end = [], len(speech)
        while end:
            if best := last[end]:
                words.append(best.word)
            end = best.start if best else end - 1
        return words[::-1]

    def _matches_by_end(self, speech: str) -> dict[int, list[_Match]]:
        guesses = dict.fromkeys(  # not a set, whose order would settle ties differently in each process
            (rendition, at - offset)
            for at, clue in _clues(speech)
            for rendition, offset in self._places.get(clue, ())
        )
        starts = dict.fromkeys(
            (rendition, start)
            for rendition, guess in guesses
            if _is_near(rendition.codes, speech, guess)
            for start in range(max(guess - _SLACK, 0), max(guess + _SLACK, 0) + 1)
        )
        matches = defaultdict(list)
        for (word, codes), start in starts:
            for end in range(start + len(codes) // 2 + 1, min(start + len(codes) + _SLACK, len(speech)) + 1):
                matches[end].append(_Match(word, start, Levenshtein.distance(speech[start:end], codes)))
        return matches


def _clues(codes: str) -> Iterator[tuple[int, str]]:
    return ((at, codes[at : at + size]) for size in _CLUE_SIZES for at in range(len(codes) - size + 1))


def _is_near(codes: str, speech: str, start: int) -> bool:
    """Whether more than half of the codes are there, in order. Fewer are a false start."""
    nearby = speech[max(start - _SLACK, 0) : start + len(codes) + _SLACK]
    return LCSseq.similarity(nearby, codes) > len(codes) / 2
