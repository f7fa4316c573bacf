"""Characters to a flow model's symbol numbers."""

import unicodedata
from collections.abc import Iterable, Sequence
from typing import Self

import torch
from jaxtyping import Int
from torch import Tensor

from mechinterp.errors import UserError

_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014", "''\"\"--")


class Symbols:
    def __init__(self, symbols: Sequence[str]) -> None:
        self.symbols = list(symbols)
        self._numbers = {symbol: number for number, symbol in enumerate(symbols, 1)}

    @classmethod
    def of(cls, texts: Iterable[str]) -> Self:
        return cls(sorted({" "}.union(*texts)))

    def __len__(self) -> int:
        return len(self.symbols)

    def _nearest(self, symbol: str) -> str:
        """The symbol itself if it is known, or else a plainer form of it that is."""
        bare = "".join(
            c for c in unicodedata.normalize("NFKD", symbol.translate(_PLAIN)) if not unicodedata.combining(c)
        )
        return next(
            (form for form in (symbol, bare, bare.lower()) if set(form) <= self._numbers.keys()), symbol
        )

    def encode(self, text: Sequence[str]) -> Int[Tensor, " text"]:
        """Unknown punctuation reads as a space, as in F5-TTS. An unknown letter would go unsaid."""
        text = [part for symbol in text for part in self._nearest(symbol)]
        if outside := [symbol for symbol in text if symbol not in self._numbers and symbol.isalnum()]:
            raise UserError(
                f"The model never learnt the character {outside[0]!r}, in {''.join(text)[:60]!r}."
            )
        space = self._numbers[" "]
        return torch.tensor([self._numbers.get(symbol, space) for symbol in text], dtype=torch.long)
