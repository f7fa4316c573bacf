"""Split: cut each run into pieces of two copies, which a model can count, and say them apart."""

from itertools import pairwise
from typing import TYPE_CHECKING

import regex

from mechinterp.repair import Part, Repair
from mechinterp.repair.repeats import SHOWN_COPIES, reading_of, runs_in
from mechinterp.repair.words import require_text

if TYPE_CHECKING:
    from mechinterp.backbones.protocol import Model

_TRAILING = regex.compile(r"(?r)[\s,;:\p{Pd}]*")


def _pieces(text: str, aloud: bool) -> list[str]:
    """Each with the white space after it. A text without a run has none."""
    reading = reading_of(text, aloud)
    firsts = [
        run.start_of(copy) for run in reading.runs for copy in range(SHOWN_COPIES, run.copies, SHOWN_COPIES)
    ]
    spans, pieces = pairwise([0, *map(reading.cut_before, firsts), len(reading.text)]), []
    for (start, end), (first, stop) in zip(spans, pairwise([0, *firsts, len(reading.words)]), strict=True):
        piece, holds_run = reading.text[start:end], runs_in(reading.words[first:stop])  # an inner one
        pieces += (holds_run and _pieces(piece, aloud)) or [piece]
    return pieces if firsts else []


def split(text: str) -> list[str]:
    """The pieces to give any speech system, one at a time. A text without a run is one piece."""
    require_text(text)
    return [piece.strip() for piece in _pieces(text, aloud=True)] or [text]


def _closed(piece: str) -> Part:
    """A language model copies on past the end of a text that has no full stop."""
    text = piece[: _TRAILING.match(piece).start()]
    return Part(text, gap=piece[len(text) :], closing="." if text[-1].isalnum() else "")


def _parts(model: "Model", text: str) -> list[Part]:
    if model.frame_rate is not None:
        return [Part(piece.strip()) for piece in _pieces(text, aloud=True)]
    return [_closed(piece) for piece in _pieces(text, aloud=False)]


SPLIT = Repair("split", _parts)
