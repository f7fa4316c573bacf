"""Steering one row of a batch, frame by frame."""

from collections.abc import Callable, Sequence
from copy import copy
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int
from torch import Tensor

from mechinterp.backbones.protocol import Prompt
from mechinterp.errors import UserError

Frame = list[int]  # a code for each codebook


class Rewind(NamedTuple):
    """Use `frame`, and then have the model forget some frames. It reads those after them again.

    The take keeps every frame. `forget` numbers them as the model remembers them, `frame` being the last.
    """

    frame: Frame
    forget: range


Choice = Frame | Rewind | None  # None is the stop
Chooser = Callable[[Sequence[Frame], Frame | None], Choice]


class GiveUpError(Exception):
    """Ends one take, which keeps the message as its `gave_up`. A repair then turns to its fallback."""


class Controller:
    """Override what you need. Each take gets a shallow copy, so make a take's own state in `start`."""

    heads: Sequence[tuple[int, int]] = ()  # (block, head), for `attend`

    def start(self, text: str, prompt: Prompt) -> None:
        """Before the first frame."""

    def attend(self, frame: int, attention: Float[np.ndarray, "head text"]) -> None:
        """The heads' weights on the text's tokens, at the position that predicts `frame`.

        After a rewind `frame` goes back, since it counts the frames that the model remembers.
        """

    def logits(self, logits: Float[Tensor, " token"]) -> Float[Tensor, " token"]:
        """The first codebook's, before any penalty or temperature."""
        return logits

    def choose(self, made: Sequence[Frame], drawn: Frame | None) -> Choice:
        """Given the take's frames so far and the one just drawn, the frame to use. None is the stop."""
        return drawn


class _Choosing(Controller):
    def __init__(self, choose: Chooser) -> None:
        self.choose = choose  # type: ignore[assignment, method-assign]


def as_controller(given: Controller | Chooser) -> Controller:
    """One for a single take. A plain function stands for `choose`."""
    if isinstance(given, Controller):
        return copy(given)
    if isinstance(given, type) or not callable(given):
        raise UserError(f"A controller is an instance of mi.Controller or a function, not {given!r}.")
    return _Choosing(given)


def opening_with(frames: Int[np.ndarray, "frame *codebook"]) -> Chooser:
    """Use these frames first, whatever is drawn."""
    opening = [np.atleast_1d(frame).tolist() for frame in frames]
    return lambda made, drawn: opening[len(made)] if len(made) < len(opening) else drawn
