"""A text as the things that are said one after another: words, numbers, single digits and characters."""

import unicodedata
from collections.abc import Iterator
from typing import NamedTuple

import regex

from mechinterp.errors import UserError

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_LETTER = rf"[[\p{{L}}\p{{N}}\p{{M}}]--{_UNSPACED}]"
_GROUPING = r"[,.'\u2019_\uff0c\u066c]"  # of a number's digits
_SMALL_KANA = "ぁぃぅぇぉゃゅょァィゥェォャュョー"  # each is said with the one before it
_TOKEN = regex.compile(
    rf"""
      (?P<character> [{_UNSPACED}--\p{{N}}--\p{{P}}] [\p{{M}}{_SMALL_KANA}]* | \u3007 )
    | (?P<stamp> (?<! \d[-/.:] )  # a date, a time or an address, which is never cut
        (?: \d{{1,4}} [-/] \d\d? [-/] \d{{1,4}} | \d\d? (?: :\d\d ){{1,2}}
          | \d{{1,3}} (?: \.\d{{1,3}} ){{3}} )
        (?! [-/.:]?\d ) )
    | (?P<number>
        (?!0) \d{{1,3}}
        (?: (?P<mark>{_GROUPING}) \d{{3}} (?: (?P=mark) \d{{3}} )+  # 1.000.000
          | (?: ,\d\d ){{0,6}} [,\uff0c\u066c]\d{{3}}  # 10,000, and 1,00,000 as in India
          | (?= (?: \p{{Zs}}\d{{3}} ){{0,6}} \p{{Zs}}0 ) (?: \p{{Zs}}\d{{3}} )+  # 1 000 000, not 999 999 999
        ) (?!\d)
        | \d++ (?!{_LETTER}) )
      (?: (?<! \d\.\d+ ) (?: \. | ,(?=\d{{4}}) ) (?P<decimals>\d++) (?! \.\d ) )?  # not in 1.1.1.1
    | (?P<word> {_LETTER} (?: (?! (?<!\d) \d{{1,3}} (?: {_GROUPING} | \p{{Zs}} ) \d{{3}} ) {_LETTER} )*
        (?: ['\u2019] {_LETTER}+ )* )  # which ends before the number in USD1,000
    | (?P<symbol> [\p{{S}}&%@\#*/] | (?<! {_LETTER} ) - (?=\d) )
    """,
    regex.VERBOSE | regex.VERSION1,
)


class Word(NamedTuple):
    key: str  # the same whatever its case
    start: int
    end: int
    kind: str  # word, number, stamp, digit, character, or symbol: a mark that may be read out


def require_text(text: str) -> None:
    """A command line can pass bytes that are not UTF-8, which arrive as lone surrogates."""
    if not isinstance(text, str) or not text.strip() or text.encode(errors="ignore").decode() != text:
        raise UserError(f"A text must be a string of UTF-8 that is not empty, not {text!r:.60}.")


def _digits(text: str, start: int, end: int) -> Iterator[Word]:
    return (Word(text[at], at, at + 1, "digit") for at in range(start, end))


def words_in(text: str) -> list[Word]:
    """Digits are said singly after a decimal point, or if they open with a zero. Others make one number."""
    words: list[Word] = []
    for match in _TOKEN.finditer(text):
        start, end = match.span()
        if match["decimals"]:  # the first stays with the point, which is said too
            second = match.start("decimals") + 1
            words += [Word(text[start:second], start, second, "number"), *_digits(text, second, end)]
        elif (
            match["number"] and match[0].isdecimal() and not int(match[0][0]) and end - start > 2
        ):  # not 10:00:00
            words += _digits(text, start, end)
        else:
            key = unicodedata.normalize("NFKC", match[0]).casefold().replace("\u2019", "'")
            words.append(Word(key, start, end, str(match.lastgroup)))
    return words
