"""One rendering of one text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from mechinterp.errors import UserError


class Forgetting(NamedTuple):
    """One rewind: with `made` frames made, the model forgot `start` to `stop` of those it remembered."""

    made: int
    start: int
    stop: int


class Piece(NamedTuple):
    """A stretch of a take that the model made in one go, from a prompt of its own."""

    text: str  # as the model was given it
    length: int  # in frames
    forgettings: tuple[Forgetting, ...] = ()
    gap: str = ""  # where the model writes text: what follows it,
    closing: str = ""  # in place of this, which was added for the model's sake

    @classmethod
    def read(cls, stored: Sequence[Any]) -> Self:
        """From its JSON."""
        text, length, forgettings, *joints = stored
        return cls(text, length, tuple(Forgetting(*x) for x in forgettings), *joints)


@dataclass(eq=False)
class Take:
    """`frames` holds the generated tokens, without the prompt or the end token.

    It is [frame] for a model with one codebook and [frame, codebook] otherwise. Lists and tensors
    are converted.
    """

    id: str
    text: str
    frames: Int[np.ndarray, "frame *codebook"]
    seed: int | None = None
    hit_cap: bool = False  # stopped by the budget, not by the model
    edit_cut_short: bool = False  # ended before the last frame that an edit asked for
    unreached: bool = False  # ended before the first frame of all its edits
    redraws: int = 0  # steps at which repetition-aware sampling drew again
    not_finite: bool = False  # its logits became NaN or infinite, so it has no frames
    edits: Sequence[Any] = field(
        default=(), repr=False
    )  # those it was made under, if its vocoder reads states
    repair: str = ""  # the repair that made it; none if its text needed none
    gave_up: str = ""  # why its controller gave up, or why the repair that was asked for gave way to another
    pieces: Sequence[Piece] = field(default=(), repr=False)  # none if the model simply read `text`

    def __post_init__(self) -> None:
        frames = np.asarray(self.frames.cpu() if hasattr(self.frames, "cpu") else self.frames)
        if frames.ndim not in (1, 2) or (frames.size and frames.dtype.kind not in "iu"):
            raise UserError(
                f"Take {self.id!r}: frames must be whole numbers, [frame] or [frame, codebook], "
                f"not {frames.dtype} of shape {frames.shape}."
            )
        self.frames = frames.astype(np.int64)

    def apart(self) -> list["Take"]:
        """A take for each piece, of the text that the model was given. Frames cut off its end stay off."""
        takes, start = [], 0
        for piece in self.pieces:
            frames, start = self.frames[start : start + piece.length], start + piece.length
            cut = len(frames) < piece.length or (self.hit_cap and start >= len(self.frames))
            kept = tuple(x for x in piece.forgettings if x.made <= len(frames))
            own = piece._replace(length=len(frames), forgettings=kept)
            takes.append(replace(self, text=piece.text, frames=frames, hit_cap=cut, pieces=[own]))
            if cut:
                break
        if start < len(self.frames) and self.pieces:
            raise UserError(f"Take {self.id!r} has {len(self.frames)} frames, and its pieces only {start}.")
        return takes or [self]
