"""What a judge makes of a clip, and what it must offer to do so."""

from typing import NamedTuple, Protocol

import numpy as np
from jaxtyping import Float

from mechinterp.method import DEFAULT, Method
from mechinterp.stimuli import Item


class Word(NamedTuple):
    word: str
    start_s: float = np.nan
    end_s: float = np.nan


class Hearing(NamedTuple):
    transcript: str
    words: list[Word] | None = None  # the item's, if they were found by sound
    duration_s: float = np.nan
    rms: float = np.nan
    spectral_flatness: float = np.nan
    # In a run, digests of the take and the clip that were heard. The first counting rule kept neither.
    take: str | None = None
    clip: str | None = None


class Judge(Protocol):
    name: str
    revision: str
    sample_rate: int

    def check(self, item: Item) -> None:
        """Raise if this judge could never write one of the item's units."""

    def hear(
        self, audio: Float[np.ndarray, " sample"], item: Item, method: Method = DEFAULT
    ) -> tuple[str, list[Word] | None]:
        """The transcript, and the words found by sound if this judge can do that."""

    def transcript(self, audio: Float[np.ndarray, " sample"]) -> str:
        """What is said in English speech, with no item in mind."""
