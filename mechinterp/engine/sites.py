"""Where in a take an edit acts, and where each state of a pass comes from."""

import sys
from collections.abc import Sequence
from numbers import Integral
from typing import Any, NamedTuple, Self

import torch
from jaxtyping import Bool, Int
from torch import Tensor

from mechinterp.backbones.protocol import Prompt
from mechinterp.errors import UserError

NO_END = sys.maxsize
ALL_FRAMES = range(NO_END)


class Sites(NamedTuple):
    """For each state: its take's place in the call, the frame it predicts, and its position in the take.

    A position that predicts no frame has frame -1, and padding has position -1 too.
    """

    takes: Int[Tensor, "*site"]
    frames: Int[Tensor, "*site"]
    positions: Int[Tensor, "*site"]

    @classmethod
    def of_rows(
        cls, takes: Sequence[int], positions: Int[Tensor, "item position"], prompt_lengths: Sequence[int]
    ) -> Self:
        positions = positions.clamp(min=-1)
        frames = (positions + 1 - torch.tensor(prompt_lengths)[:, None]).clamp(min=-1)
        return cls(torch.tensor(takes)[:, None].expand_as(positions), frames, positions)

    def at(self, index: Any) -> "Sites":
        return Sites(*(x[index] for x in self))

    def to(self, device: torch.device) -> "Sites":
        return Sites(*(x.to(device) for x in self))


class Where(NamedTuple):
    """Some of a take's positions: those that predict `frames`, the prompt's, and the text's tokens."""

    frames: range = range(0)
    prompt: bool = False
    characters: range = range(0)  # a token counts if it holds any of them

    def text_positions(self, prompt: Prompt) -> list[int]:
        tokens = zip(prompt.text_positions, prompt.text_spans, strict=True)
        wanted = self.characters
        return [at for at, (start, end) in tokens if wanted and start < wanted.stop and end > wanted.start]

    def holds(self, sites: Sites, text: Sequence[int] = ()) -> Bool[Tensor, "*site"]:
        """`text` is what `text_positions` gives, if all the sites are of one text."""
        held = (sites.frames >= self.frames.start) & (sites.frames < self.frames.stop)
        if self.prompt:
            held |= (sites.positions >= 0) & (sites.frames <= 0)
        return held | torch.isin(sites.positions, torch.tensor(text)) if text else held

    @property
    def first_frame(self) -> int:
        """That it can change."""
        return 0 if self.prompt or self.characters else self.frames.start

    def is_cut_short_by(self, frame_count: int) -> bool:
        return frame_count < self.frames.stop < NO_END


PROMPT, WHOLE_TAKE = Where(prompt=True), Where(ALL_FRAMES, prompt=True)


def characters(start: int = 0, stop: int | None = None) -> Where:
    """The tokens of `text[start:stop]`, for an edit."""
    stop = NO_END if stop is None else stop
    if not (isinstance(start, Integral) and isinstance(stop, Integral) and 0 <= start < stop):
        raise UserError(
            f"Characters are counted from 0 up, start before stop, not from {start!r} to {stop!r}."
        )
    return Where(characters=range(start, stop))


def checked_window(frames: Any) -> range:
    if not isinstance(frames, range) or not frames or frames.start < 0 or frames.step != 1:
        raise UserError(f"An edit needs a run of frames from 0 up, like range(32), not {frames}.")
    return frames


def where_of(given: range | Where) -> Where:
    return given if isinstance(given, Where) else Where(checked_window(given))
