"""Text to lower-case words. Number words stay apart: "six six six" never becomes "666"."""

import unicodedata
from collections.abc import Iterable
from functools import cache
from typing import Any

import regex
from rapidfuzz.distance import Levenshtein

_WORD = regex.compile(r"[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[\p{L}\p{M}\p{N}]+(?:'[\p{L}\p{M}]+)*")
_PAPER_WORD = regex.compile(r"[a-z0-9,]+")
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]")
_PUNCTUATION = regex.compile(r"[\p{P}$+<=>^`|~]")
_MAX_CARDINAL_DIGITS = 12


@cache
def _inflect() -> Any:
    import inflect  # slow to import, and most transcripts hold no digits

    return inflect.engine()


@cache
def _spelt_out(digits: str) -> list[str]:
    numbers = digits if len(digits) > _MAX_CARDINAL_DIGITS else [digits]
    spelt = " ".join(_inflect().number_to_words(int(number), andword="") for number in numbers)
    return regex.findall("[a-z]+", spelt)


def _expanded(tokens: Iterable[str]) -> list[str]:
    words = []
    for token in tokens:
        token = token.replace(",", "")
        if token.isascii() and token.isdigit():
            words += _spelt_out(token)
        elif token:
            words.append(token)
    return words


def words_of(text: str) -> list[str]:
    """Words in any script. An apostrophe inside a word stays."""
    text = unicodedata.normalize("NFC", text).lower().replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    return _expanded(_WORD.findall(text))


def paper_words_of(text: str) -> list[str]:
    """The paper's rule, which keeps only a to z and digits."""
    return _expanded(_PAPER_WORD.findall(text.lower()))


def is_unspaced(word: str) -> bool:
    """True for scripts that put no space between words."""
    return _UNSPACED.search(word) is not None


def word_error_rate(heard: str, reference: str) -> float:
    wanted = words_of(reference)
    return Levenshtein.distance(words_of(heard), wanted) / max(len(wanted), 1)


def benchmark_error_rate(heard: str, reference: str) -> float:
    """As Seed-TTS and F5-TTS score: lower case, with punctuation deleted and numbers left as they are."""
    written, wanted = (_PUNCTUATION.sub("", text).lower().split() for text in (heard, reference))
    return Levenshtein.distance(written, wanted) / max(len(wanted), 1)
