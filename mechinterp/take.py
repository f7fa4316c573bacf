"""One rendering of one text."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Int

from mechinterp.errors import UserError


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

    def __post_init__(self) -> None:
        frames = np.asarray(self.frames.cpu() if hasattr(self.frames, "cpu") else self.frames)
        if frames.ndim not in (1, 2) or (frames.size and frames.dtype.kind not in "iu"):
            raise UserError(
                f"Take {self.id!r}: frames must be whole numbers, [frame] or [frame, codebook], "
                f"not {frames.dtype} of shape {frames.shape}."
            )
        self.frames = frames.astype(np.int64)
